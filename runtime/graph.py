"""A model as data: for each layer, a flat list of operations, with the weights that they name.

A family builds it (see `families`), and all else is derived from it: the tensors that a checkpoint must have, the sizes
of buffers and caches, and what a back end runs. Weights go by their GGUF names, less their layer's prefix.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Shape = tuple[int, ...]
Rows = TypeVar("Rows")

EMBEDDING = "token_embd.weight"
ROUTER = "ffn_gate_inp.weight"
EXPERT_MATRICES = ("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight")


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
    """A rotary position embedding."""

    frequencies: tuple[float, ...]  # radians per position for each of a head's pairs, with any scaling applied
    magnitude: float  # multiplies every cosine and sine (YaRN's attention factor)
    neighbours: bool  # a pair is elements 2i and 2i+1, as in GGUF's llama, and not i and i + half a head

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)

    def rotations(self, start: int, count: int) -> Floats:
        """For each position, the cosines of a head's pairs and then their sines."""
        angles = np.outer(np.arange(start, start + count), self.frequencies)
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude, np.float32)


@dataclass(frozen=True)
class KvRows:
    """A kind of state: a layer keeps a key and a value of each of its KV heads, for every token."""

    heads: int
    key_size: int
    value_size: int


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


class GatedLinear(Op):
    """SiLU of the product with the first matrix, times that with the second."""

    name = "gated_linear"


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

    It may overwrite its inputs.
    """

    name = "attend"
    heads: int
    state: KvRows
    scale: float  # of a query's product with a key
    rope: Rope | None


class AttendMla(Attend):
    """Multi-head latent attention (MLA), whose one KV head has the latents as values, and as the rest of each key.

    A fourth input has the queries for the latents. A score is `scale` times the sum of both products.
    """

    name = "attend_mla"


@dataclass(frozen=True)
class AddExperts(Op):
    """Adds experts' results to the residual stream, given their input, the router's logits and any bias on its choice.

    It is a layer's last operation, since the host may have to read the experts first.
    """

    name = "add_experts"
    moe: Moe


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


def execute(ops: Iterable[Op], target: object, x: Rows) -> Rows:
    """Call `target`'s method for each operation, with it and its inputs, and return the last one's result.

    `x` is the residual stream. A method gives its output, or a list if there may be several.
    """
    values: dict[int, Any] = {0: x}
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
        return next(op for op in self.ops if isinstance(op, Attend))

    @cached_property
    def experts(self) -> AddExperts | None:
        return op if isinstance(op := self.ops[-1], AddExperts) else None

    @cached_property
    def values(self) -> set[Value]:
        return {value for op in self.ops for value in (*op.inputs, *op.outputs)}


@dataclass(frozen=True)
class Graph:
    family: str
    vocabulary: int
    width: int
    max_context: int  # the longest in which full attention gives the model's own results
    embedding_scale: float
    layers: tuple[Layer, ...]
    final: Layer  # from the last layer's result to the output head's input
    head_weight: str  # which is EMBEDDING if the head is tied

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """In the order in which a token meets them."""
        yield EMBEDDING, (self.vocabulary, self.width)
        for index, layer in enumerate(self.layers):
            yield from ((f"{layer_group(index)}.{name}", shape) for name, shape in layer.weights)
            if layer.experts:
                up = layer.experts.moe.feed_forward, self.width
                for expert in range(layer.experts.moe.experts):
                    names = (f"{expert_group(index, expert)}.{name}" for name in EXPERT_MATRICES)
                    yield from zip(names, (up, up, up[::-1]), strict=True)
        yield from self.final.weights
        if self.head_weight != EMBEDDING:
            yield self.head_weight, (self.vocabulary, self.width)

    def lacking(self, claimed: Collection[str]) -> list[str]:
        """The names of what it needs besides."""
        needs = {name for layer in (*self.layers, self.final) for op in layer.ops for name in op.needs()}
        if len({layer.attention.state for layer in self.layers}) > 1:
            needs.add("KV heads that differ by layer")
        if len({(moe.experts, moe.used, moe.feed_forward) for moe in self.moe_layers.values()}) > 1:
            needs.add("experts that differ by layer")
        return sorted(needs.difference(claimed))

    @property
    def kv(self) -> KvRows:
        """Of every layer."""
        return self.layers[0].attention.state

    @property
    def heads(self) -> int:
        return max(layer.attention.heads for layer in self.layers)

    @property
    def mla(self) -> bool:
        return isinstance(self.layers[0].attention, AttendMla)

    @cached_property
    def moe_layers(self) -> dict[int, Moe]:
        return {index: layer.experts.moe for index, layer in enumerate(self.layers) if layer.experts}

    @property
    def moe(self) -> Moe | None:
        """Its sizes are those of every layer that has experts."""
        return next(iter(self.moe_layers.values()), None)

    @cached_property
    def ropes(self) -> set[Rope]:
        return {layer.attention.rope for layer in self.layers if layer.attention.rope}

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
        if any(isinstance(op, AddExperts) for op in self._ops[:-1]):
            raise ValueError("Experts must end their layer.")
        return Layer(tuple(self._ops), tuple(self._weights))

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

    def norm_heads(self, x: Value, name: str, size: int) -> Value:
        return self.emit(Norm((x,), (x,), (self.weight(name, size),), self._epsilon))

    def linear(self, x: Value, name: str, outputs: int) -> Value:
        return self.linears(x, {name: outputs})[0]

    def linears(self, x: Value, outputs: dict[str, int], bias: bool = False) -> Sequence[Value]:
        """Products that share their input cost less together."""
        values, matrices, biases = tuple(map(self.value, outputs.values())), [], []
        for name, value in zip(outputs, values, strict=True):
            matrices.append(self.weight(name, value.width, x.width))
            if bias:
                biases.append(Bias((value,), (value,), (self.weight(name, value.width, suffix="bias"),)))
        self._ops += [Linear((x,), values, tuple(matrices)), *biases]
        return values

    def gated_linear(self, x: Value, gate: str, up: str, outputs: int) -> Value:
        matrices = self.weight(gate, outputs, x.width), self.weight(up, outputs, x.width)
        return self.emit(GatedLinear((x,), (self.value(outputs),), matrices))

    def head_linear(self, x: Value, name: str, heads: int, size: int) -> Value:
        matrix = self.weight(name, heads * size, x.width // heads)
        return self.emit(HeadLinear((x,), (self.value(heads * size),), (matrix,), heads))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.emit(Scale((x,), (x,), (), factor))

    def add(self, other: Value) -> Value:
        """To the residual stream."""
        return self.emit(Add((self.x, other), (self.x,), ()))
