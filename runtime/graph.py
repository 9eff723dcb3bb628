"""A model as data: for each layer, a flat list of operations, with the weights that they name.

A family builds it (see `families`), and all else is derived from it: the tensors that a checkpoint must have, the sizes
of buffers and caches, and what a back end runs. Weights go by their GGUF names, less their layer's prefix.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Shape = tuple[int, ...]
Rows = TypeVar("Rows")
# What a gate x makes of a value u: SiLU(x) u, GELU(x) u in the form with tanh, sigmoid(x) u, or gpt-oss's
# x sigmoid(1.702 x) (u + 1), once x is at most 7 and u is from -7 to 7.
Activation = Literal["silu", "gelu", "sigmoid", "clamped"]

EMBEDDING = "token_embd.weight"
LAYER_EMBEDDING = "per_layer_token_embd.weight"  # read a row at a time, and never packed
ROUTER = "ffn_gate_inp.weight"
EXPERT_MATRICES = ("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight")
EXPERT_BIASES = ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")
PLAIN_OPERATIONS = frozenset({"norm", "linear", "gated_linear", "bias", "add", "scale", "attend"})
# What every back end has. Each lists any others in its own OPERATIONS.
COMMON_OPERATIONS = PLAIN_OPERATIONS | {
    *("head_linear", "attend_mla", "add_experts", "attend with partial rope"),
    *("attend with window", "attend_shared", "attend_shared with window", "embedded"),
    *("gated_linear with gelu", "gate with gelu", "experts with gelu", "experts with scales"),
    "operations after experts",
}


def layer_group(layer: int) -> str:
    """With a dot, the prefix of its tensors' names."""
    return f"blk.{layer}"


def expert_group(layer: int, expert: int) -> str:
    return f"blk.{layer}.exp.{expert}"


@dataclass(frozen=True)
class Value:
    """A row of floats for each token. Number 0 is the residual stream, which is a layer's input and its result."""

    number: int
    width: int


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. It turns the first `size` elements of a head."""

    frequencies: tuple[float, ...]  # radians per position for each of a head's pairs, with any scaling applied
    magnitude: float  # multiplies every cosine and sine (YaRN's attention factor)
    neighbours: bool  # a pair is elements 2i and 2i+1, as in GGUF's llama, and not i and i + size / 2
    # With (b, n), the magnitude at a position p is further multiplied by 1 + b ln(1 + p // n).
    growth: tuple[float, int] | None = None

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)

    def rotations(self, start: int, count: int) -> Floats:
        """For each position, the cosines of a head's pairs and then their sines."""
        positions = np.arange(start, start + count)[:, None]
        angles = positions * np.array(self.frequencies)
        grown = 1 + self.growth[0] * np.log1p(positions // self.growth[1]) if self.growth else 1
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * (self.magnitude * grown), np.float32)


@dataclass(frozen=True)
class KvRows:
    """A kind of state: a layer keeps a key and a value of each of its KV heads, for every token."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class DeltaState:
    """Another: a matrix of keys by values for each value head, and the inputs of the last `taps` - 1 tokens."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    tiled: bool  # value head i has key head i % key_heads, as in GGUF, and not that of its group of neighbours

    @property
    def mixed_width(self) -> int:
        """Of the queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Moe:
    """A mixture of experts: many feed-forward networks, of which a router chooses a few for each token.

    The router's logits become scores, by softmax or by sigmoid. Experts are chosen by score, plus a bias if there is
    one, from the best groups only. A group ranks by its best expert or, with a bias, by its best two. A chosen
    expert's weight is its score without the bias, normalized if so asked, times `scale`.
    """

    experts: int
    used: int  # by each token
    feed_forward: int  # of one expert
    sigmoid: bool = False
    groups: int = 1
    groups_used: int = 1
    normalized: bool = False  # a token's weights are divided by their sum
    scale: float = 1.0
    scaled: bool = False  # the router's vector is no bias: it has a further factor on each expert's weight
    activation: Activation = "silu"
    biases: bool = False  # on each expert's three products


@dataclass(frozen=True)
class Op:
    """An operation. One whose output is its first input works in place.

    Give a new attribute a default. Where it has another value, a back end must claim it by name, or refuses the model.
    """

    name: ClassVar[str]  # of the method that runs it: see `execute`
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weights: tuple[str, ...]

    def needs(self) -> Iterator[str]:
        yield self.name
        for field in fields(self):
            if field.default not in (MISSING, getattr(self, field.name)):
                yield f"{self.name} with {field.name}"


@dataclass(frozen=True)
class Norm(Op):
    """RMS norm of each run of the weight's length: a whole row, or each head."""

    name = "norm"
    epsilon: float


class Linear(Op):
    """A product with each matrix."""

    name = "linear"


@dataclass(frozen=True)
class GatedLinear(Op):
    """The product with the second matrix, gated by that with the first."""

    name = "gated_linear"
    activation: Activation = "silu"

    def needs(self) -> Iterator[str]:
        yield self.name if self.activation == "silu" else f"{self.name} with {self.activation}"


@dataclass(frozen=True)
class Gate(Op):
    """The first input, gated by the second, which has as many values or one for them all."""

    name = "gate"
    activation: Activation

    def needs(self) -> Iterator[str]:
        yield f"{self.name} with {self.activation}"


@dataclass(frozen=True)
class Embedded(Op):
    """Columns from `first` of a token's embedding, which its row of LAYER_EMBEDDING follows. It has no input."""

    name = "embedded"
    first: int


@dataclass(frozen=True)
class HeadLinear(Op):
    """Multiplies each head's share of a row by that head's share of the matrix's rows."""

    name = "head_linear"
    heads: int


class Bias(Op):
    name = "bias"


class Add(Op):
    name = "add"


@dataclass(frozen=True)
class Scale(Op):
    name = "scale"
    factor: float


@dataclass(frozen=True)
class Attend(Op):
    """Rotates queries and keys, appends keys and values to the layer's cache, and attends to it causally.

    It may overwrite its inputs. A weight has a sink for each head: a score that shares the softmax and has no value.
    """

    name = "attend"
    heads: int
    state: KvRows
    scale: float  # of a query's product with a key
    rope: Rope | None
    window: int = 0  # if set, a token sees only so many, with itself, and the layer keeps little more
    query_rope: Rope | None = None  # where it is not that of the keys

    def needs(self) -> Iterator[str]:
        yield from super().needs()
        if self.weights:
            yield f"{self.name} with sinks"
        if self.rope and self.rope.size < self.state.key_size:
            yield f"{self.name} with partial rope"


@dataclass(frozen=True, kw_only=True)
class AttendShared(Attend):
    """It has only queries, and attends to the rows that an earlier layer keeps."""

    name = "attend_shared"
    source: int


class AttendMla(Attend):
    """Multi-head latent attention (MLA), whose one KV head has the latents as values, and as the rest of each key.

    A fourth input has the queries for the latents. A score is `scale` times the sum of both products.
    """

    name = "attend_mla"


@dataclass(frozen=True)
class DeltaRule(Op):
    """Gated DeltaNet, given queries, keys and values side by side, and a strength and a decay for each value head.

    The first pass through a causal convolution and SiLU. Keys then get a length of 1, and queries of 1 / sqrt(size).
    For each token, a head's state S becomes d S + k b (v - d S'k)', and its output is S'q. Here b is the sigmoid of
    the strength, and d is exp(rate * softplus(decay + bias)). The weights are the convolution's, as [tap][column] with
    the oldest first, the rates and the biases.
    """

    name = "delta_rule"
    state: DeltaState


@dataclass(frozen=True)
class AddExperts(Op):
    """Adds experts' results to its first input, given theirs, the router's logits and any vector of the router's.

    The host may have to read the experts first, so a layer is run up to here, and any ending then follows by itself.
    """

    name = "add_experts"
    moe: Moe

    def needs(self) -> Iterator[str]:
        yield self.name
        moe = self.moe
        used = {"scales": moe.scaled, "biases": moe.biases, moe.activation: moe.activation != "silu"}
        yield from (f"experts with {name}" for name, is_used in used.items() if is_used)


class Site(Protocol):
    """Where a `Host` operation finds itself: in one layer, with some of a pass's tokens."""

    index: int  # of the layer
    tokens: range

    def matrix(self, weight: str, rows: range) -> Floats:
        """Some rows of one of the layer's matrices."""

    def score(self, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats) -> None:
        """After `Attend`: raise scores[head, i] to the most weighted attention that row i of the window gets.

        Where the head's cache had L rows before these tokens, token t's query shares one softmax among three runs of
        rows, and its shares are multiplied by weights[t]: the window, which starts at L - window_back; those of the
        first `sinks` that come before the window; and those from L - own_back to L + t, inclusive.
        """


@dataclass(frozen=True)
class Host(Op):
    """Calls `function` with a `Site` and the inputs as NumPy arrays, for a list of outputs. With none, it is a tap.

    No family has one. Scoring and LoRA put them into copies of the layers.
    """

    name = "host"
    function: Callable[..., list[Floats]]


def execute(ops: Iterable[Op], target: object, x: Rows, values: dict[int, Any] | None = None) -> Rows:
    """Call `target`'s method for each operation, with it and its inputs, and return the last one's result.

    `x` is the residual stream. A method gives its output, or a list if there may be several. `values` keeps all
    the results, by their numbers, for a later call to go on with.
    """
    values = {} if values is None else values
    values[0] = x
    for op in ops:
        results = getattr(target, op.name)(op, *(values[each.number] for each in op.inputs))
        for output, x in zip(op.outputs, results if isinstance(results, list) else [results], strict=True):
            values[output.number] = x
    return x


@dataclass(frozen=True)
class Layer:
    ops: tuple[Op, ...]
    weights: tuple[tuple[str, Shape], ...]  # in the order in which they are packed, without any experts'

    @cached_property
    def attention(self) -> Attend:
        assert isinstance(self.mixer, Attend)
        return self.mixer

    @cached_property
    def mixer(self) -> Attend | DeltaRule:
        """The one operation in which tokens meet."""
        return next(op for op in self.ops if isinstance(op, Attend | DeltaRule))

    @property
    def keeps_all(self) -> bool:
        """Whether it attends to a row for every token."""
        return isinstance(self.mixer, Attend) and not self.mixer.window

    @cached_property
    def experts(self) -> AddExperts | None:
        return next((op for op in self.ops if isinstance(op, AddExperts)), None)

    @cached_property
    def ending(self) -> tuple[Op, ...]:
        """The operations after the experts."""
        return self.ops[self.ops.index(self.experts) + 1 :] if self.experts else ()

    @cached_property
    def opening(self) -> tuple[Op, ...]:
        """All the others."""
        return self.ops[: len(self.ops) - len(self.ending)]

    @cached_property
    def carried(self) -> list[Value]:
        """What the experts and the ending need of the opening, besides the residual stream."""
        made = {value for op in self.opening for value in op.outputs if value.number}
        later = (self.experts, *self.ending) if self.experts else ()
        return list(dict.fromkeys(value for op in later for value in op.inputs if value in made))

    @cached_property
    def summands(self) -> set[Value]:
        return {value for op in self.ops if isinstance(op, Add) for value in op.inputs}

    @cached_property
    def values(self) -> set[Value]:
        return {value for op in self.ops for value in (*op.inputs, *op.outputs)}


@dataclass(frozen=True)
class Graph:
    family: str
    vocabulary: int
    width: int
    max_context: int  # the longest in which it gives the model's own results
    embedding_scale: float
    layers: tuple[Layer, ...]
    final: Layer  # from the last layer's result to the output head's input
    head_weight: str  # which is EMBEDDING if the head is tied
    logit_cap: float = 0.0  # if set, a logit x becomes cap * tanh(x / cap)
    layer_embedding: int = 0  # the width of LAYER_EMBEDDING, if there is one
    longer: "Graph | None" = None  # with the same weights, for a context beyond `max_context`

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """In the order in which a token meets them."""
        yield EMBEDDING, (self.vocabulary, self.width)
        if self.layer_embedding:
            yield LAYER_EMBEDDING, (self.vocabulary, self.layer_embedding)
        for index, layer in enumerate(self.layers):
            yield from ((f"{layer_group(index)}.{name}", shape) for name, shape in layer.weights)
            if layer.experts:
                up = layer.experts.moe.feed_forward, self.width
                shapes: dict[str, Shape] = dict(zip(EXPERT_MATRICES, (up, up, up[::-1]), strict=True))
                if layer.experts.moe.biases:
                    shapes |= zip(EXPERT_BIASES, (up[:1], up[:1], up[1:]), strict=True)
                for expert in range(layer.experts.moe.experts):
                    yield from ((f"{expert_group(index, expert)}.{name}", shape) for name, shape in shapes.items())
        yield from self.final.weights
        if self.head_weight != EMBEDDING:
            yield self.head_weight, (self.vocabulary, self.width)

    def lacking(self, claimed: Collection[str]) -> list[str]:
        """The names of what it needs besides."""
        needs = {name for layer in (*self.layers, self.final) for op in layer.ops for name in op.needs()}
        kinds = {(op.window, op.state) for op in self.attentions}
        if len(kinds) > len({bool(window) for window, _ in kinds}):
            needs.add("KV heads that differ by layer")
        if not self.full_layers:
            needs.add("a cache in which no layer keeps every token")
        if self.windowed_layers and self.recurrent_layers:
            needs.add("windows beside recurrent states")
        if any(layer.ending for layer in self.layers):
            needs.add("operations after experts")
        if len({(moe.experts, moe.used, moe.feed_forward) for moe in self.moe_layers.values()}) > 1:
            needs.add("experts that differ by layer")
        return sorted(needs.difference(claimed))

    @cached_property
    def attentions(self) -> list[Attend]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attend)]

    @cached_property
    def full_layers(self) -> list[int]:
        """Those that keep a row for every token."""
        return self._keeping(lambda op: isinstance(op, Attend) and not op.window)

    @cached_property
    def windowed_layers(self) -> list[int]:
        return self._keeping(lambda op: isinstance(op, Attend) and op.window > 0)

    @cached_property
    def recurrent_layers(self) -> list[int]:
        return self._keeping(lambda op: isinstance(op, DeltaRule))

    def _keeping(self, chosen: Callable[[Op], bool]) -> list[int]:
        mixers = (layer.mixer for layer in self.layers)
        return [index for index, op in enumerate(mixers) if chosen(op) and not isinstance(op, AttendShared)]

    @cached_property
    def places(self) -> list[int]:
        """For each layer, the place in one of those three lists of the layer whose state it uses."""
        kinds = self.full_layers, self.windowed_layers, self.recurrent_layers
        own = {index: place for kind in kinds for place, index in enumerate(kind)}
        mixers = (layer.mixer for layer in self.layers)
        return [own[op.source if isinstance(op, AttendShared) else index] for index, op in enumerate(mixers)]

    @cached_property
    def remembering(self) -> int:
        """How many layers a token must pass for the sake of later tokens. The others keep nothing."""
        return 1 + max(self.full_layers + self.windowed_layers + self.recurrent_layers)

    @cached_property
    def shares_rows(self) -> bool:
        return any(isinstance(op, AttendShared) for op in self.attentions)

    @property
    def is_plain(self) -> bool:
        """Whether it has only attention over every token, with Llama's operations."""
        return not self.lacking(PLAIN_OPERATIONS)

    @property
    def kv(self) -> KvRows:
        """Of every layer that keeps every token."""
        return self.layers[self.full_layers[0]].attention.state

    def kv_layers(self, windowed: bool) -> tuple[int, KvRows]:
        """How many layers keep rows of a kind, and those rows."""
        layers = self.windowed_layers if windowed else self.full_layers
        return len(layers), self.layers[layers[0]].attention.state if layers else self.kv

    @cached_property
    def window(self) -> int:
        """Of every layer that has one."""
        return max(op.window for op in self.attentions)

    @property
    def delta_states(self) -> list[DeltaState]:
        return [layer.mixer.state for layer in self.layers if isinstance(layer.mixer, DeltaRule)]

    @property
    def heads(self) -> int:
        return max(op.heads for op in self.attentions)

    @property
    def mla(self) -> bool:
        return isinstance(self.attentions[0], AttendMla)

    @property
    def embedded_width(self) -> int:
        """Of what `Embedded` reads."""
        return self.width + self.layer_embedding

    @cached_property
    def moe_layers(self) -> dict[int, Moe]:
        return {index: layer.experts.moe for index, layer in enumerate(self.layers) if layer.experts}

    @property
    def moe(self) -> Moe | None:
        """Its sizes are those of every layer that has experts."""
        return next(iter(self.moe_layers.values()), None)

    @cached_property
    def ropes(self) -> set[Rope]:
        return {rope for op in self.attentions for rope in (op.rope, op.query_rope) if rope}

    @cached_property
    def values(self) -> set[Value]:
        """Layers of different kinds share those on which they agree."""
        return self.final.values.union(*(layer.values for layer in self.layers))

    @cached_property
    def widest_value(self) -> int:
        return max(value.width for value in self.values)

    @cached_property
    def layer_floats(self) -> int:
        """For one token, in all the values of the largest layer."""
        return max(sum(value.width for value in layer.values) for layer in self.layers)


class Builder:
    """Lists one layer's operations. A weight's name is given without its ".weight"."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.x = Value(0, width)
        self._epsilon = epsilon
        self._ops: list[Op] = []
        self._weights: list[tuple[str, Shape]] = []
        self._values = 1

    def layer(self) -> Layer:
        layer = Layer(tuple(self._ops), tuple(self._weights))
        if any(isinstance(op, AddExperts | Attend | DeltaRule | Embedded) for op in layer.ending):
            raise ValueError("What follows experts must need nothing but values and weights.")
        return layer

    def value(self, width: int) -> Value:
        self._values += 1
        return Value(self._values - 1, width)

    def weight(self, name: str, *shape: int, suffix: str = "weight") -> str:
        self._weights.append((f"{name}.{suffix}", shape))
        return self._weights[-1][0]

    def emit(self, op: Op) -> Value:
        """Gives its first output."""
        self._ops.append(op)
        return op.outputs[0]

    def norm(self, x: Value, name: str, epsilon: float | None = None) -> Value:
        return self.emit(Norm((x,), (self.value(x.width),), (self.weight(name, x.width),), epsilon or self._epsilon))

    def norm_heads(self, x: Value, name: str, size: int, in_place: bool = True) -> Value:
        return self.emit(
            Norm((x,), (x if in_place else self.value(x.width),), (self.weight(name, size),), self._epsilon)
        )

    def linear(self, x: Value, name: str, outputs: int, bias: bool = False) -> Value:
        return self.linears(x, {name: outputs}, bias)[0]

    def linears(self, x: Value, outputs: dict[str, int], bias: bool = False) -> Sequence[Value]:
        """Products that share their input cost less together."""
        values, matrices, biases = tuple(map(self.value, outputs.values())), [], []
        for name, value in zip(outputs, values, strict=True):
            matrices.append(self.weight(name, value.width, x.width))
            if bias:
                biases.append(Bias((value,), (value,), (self.weight(name, value.width, suffix="bias"),)))
        self._ops += [Linear((x,), values, tuple(matrices)), *biases]
        return values

    def gated_linear(self, x: Value, gate: str, up: str, outputs: int, activation: Activation = "silu") -> Value:
        matrices = self.weight(gate, outputs, x.width), self.weight(up, outputs, x.width)
        return self.emit(GatedLinear((x,), (self.value(outputs),), matrices, activation))

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        return self.emit(Gate((x, gates), (x,), (), activation))

    def embedded(self, first: int, width: int) -> Value:
        return self.emit(Embedded((), (self.value(width),), (), first))

    def head_linear(self, x: Value, name: str, heads: int, size: int) -> Value:
        matrix = self.weight(name, heads * size, x.width // heads)
        return self.emit(HeadLinear((x,), (self.value(heads * size),), (matrix,), heads))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.emit(Scale((x,), (x,), (), factor))

    def add(self, other: Value, to: Value | None = None) -> Value:
        """By default, to the residual stream."""
        return self.emit(Add((to or self.x, other), (to or self.x,), ()))
