"""Launches are dear beside one token's work, so neighbouring operations are joined where one kernel can do them."""

from dataclasses import dataclass

from edge_rag.runtime.graph import Add, Attend, Bias, Layer, Linear, Norm, Op, Rope, Value


class AddLinear(Op):
    """Adds to its first input a product with its second."""

    name = "add_linear"


@dataclass(frozen=True)
class Append(Op):
    """All that comes between attention's projections and the cache: biases, each head's norm, and rotation."""

    name = "append"
    biases: tuple[str, ...]  # of the queries, keys and values, or of none
    norms: tuple[str, ...]  # of the queries and keys, or of neither
    epsilon: float
    rope: Rope | None


def fused(layer: Layer) -> list[Op]:
    """An `Append` comes before each `Attend`, which then only attends."""
    ops: list[Op] = []
    for place, op in enumerate(layer.ops):
        if isinstance(op, Attend):
            norms, shapes = _in_place(ops, Norm, op.inputs[:2]), dict(layer.weights)
            epsilons = {norm.epsilon for norm in norms if isinstance(norm, Norm)}
            if len(epsilons) != 1 or any(shapes[norm.weights[0]] != (op.state.key_size,) for norm in norms):
                norms = []
            del ops[len(ops) - len(norms) :]
            biases = _in_place(ops, Bias, op.inputs[:3])
            del ops[len(ops) - len(biases) :]
            # A layer that shares another's rows has only queries, whose vectors stand in for the unused others.
            names = (tuple(each.weights[0] for each in (3 * some)[:count]) for some, count in ((biases, 3), (norms, 2)))
            ops.append(
                Append(op.inputs[:3], op.inputs[:1], (), next(names), next(names), max({0.0} | epsilons), op.rope)
            )
        elif isinstance(op, Add) and isinstance(product := ops[-1], Linear) and product.outputs == op.inputs[1:]:
            needed = any(op.inputs[1] in later.inputs for later in layer.ops[place + 1 :])
            if not needed and product.inputs != op.outputs:
                ops[-1] = AddLinear((op.inputs[0], *product.inputs), op.outputs, product.weights)
                continue
        ops.append(op)
    return ops


def _in_place(ops: list[Op], kind: type[Op], values: tuple[Value, ...]) -> list[Op]:
    """The last operations, if they are of one kind and change each of `values` in turn."""
    last = ops[-len(values) :]
    return last if [(type(op), op.inputs, op.outputs) for op in last] == [(kind, (v,), (v,)) for v in values] else []
