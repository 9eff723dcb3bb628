"""The shape of a model, in terms that do not depend on the file it came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mixture:
    """Layers with many feed-forward networks, of which a router chooses a few for each token.

    The router's logits become scores, by softmax or by sigmoid. Experts are chosen by score, plus a bias if there is
    one, from the best groups only. A group ranks by its best expert or, with a bias, by its best two. A chosen
    expert's weight is its score without the bias, normalized if so asked, times `scale`.
    """

    layers: tuple[int, ...]  # the others are dense
    experts: int  # in each of those layers
    used: int  # by each token
    feed_forward: int  # of one expert
    shared_feed_forward: int = 0  # of the experts that every token uses, side by side
    sigmoid: bool = False
    biased: bool = False
    groups: int = 1
    groups_used: int = 1
    normalized: bool = False  # a token's weights are divided by their sum
    scale: float = 1.0


@dataclass(frozen=True)
class Latent:
    """Attention whose heads all derive their keys and values from one short vector for each token.

    The cache is one KV head: its value is that vector, and its key is the rotated part that all heads' keys share.
    So the model's `kv_heads` is 1, and its `head_size` is the size of that part.
    """

    rank: int  # the vector's size
    query_rank: int  # queries pass through a vector of their own, unless this is 0
    key_size: int  # the part of a head's key that is not rotated
    value_size: int
    score_scale: float


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    # The longest context in which full attention gives the model's own results.
    max_context: int
    norm_epsilon: float
    # Radians per position for each of a head's head_size / 2 rotated pairs, with any scaling applied.
    rope_frequencies: tuple[float, ...]
    # Multiplies every cosine and sine (YaRN's attention factor).
    rope_magnitude: float
    # True: a pair is elements 2i and 2i+1, as in GGUF's llama. False: i and i + head_size / 2.
    rope_pairs_neighbours: bool
    attention_bias: bool  # on q, k and v
    qk_norm: bool
    tied_head: bool  # no output.weight: the head is token_embd.weight
    mixture: Mixture | None = None
    latent: Latent | None = None

    @property
    def value_size(self) -> int:
        """Of one KV head's values in the cache. Its keys have `head_size`."""
        return self.latent.rank if self.latent else self.head_size

    def is_sparse(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers
