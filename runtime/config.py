"""The shape of a model, in terms that do not depend on the file it came from."""

from dataclasses import dataclass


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
