"""Turns a layer's operations into steps, which the kernels replay without the GIL."""

import math
from collections.abc import Iterable, Mapping
from itertools import groupby

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime.graph import AddExperts, Attend, AttendMla, Floats, Host, Norm, Op, Rope, Scale, Value
from edge_rag.runtime.plan import BATCH
from edge_rag.runtime.weights.memory import allocate_rows
from edge_rag.runtime.weights.pager import Pager

Instruction = tuple[Action, list[Floats], float]  # with its buffers and its constant


class Compiler:
    """A value has one buffer of BATCH rows, whichever layer it is in, and so has each rope's table of rotations."""

    def __init__(self, weights: Pager, ropes: Iterable[Rope]) -> None:
        self.rotations: Mapping[Rope, Floats] = {rope: allocate_rows(BATCH, rope.size) for rope in ropes}
        self._weights = weights
        self._buffers: dict[Value, Floats] = {}

    def buffer(self, value: Value) -> Floats:
        if value not in self._buffers:
            self._buffers[value] = allocate_rows(BATCH, value.width)
        return self._buffers[value]

    def compile(self, ops: Iterable[Op], prefix: str, cache: _engine.KvCache | None) -> list[_engine.Step | Host]:
        """`prefix` is that of the weights' names. Experts are left out: they may have yet to be read."""
        program: list[_engine.Step | Host] = []
        for on_host, run in groupby(ops, lambda op: isinstance(op, Host)):
            if on_host:
                program += [op for op in run if isinstance(op, Host)]
                continue
            operations, slots = [], list[str]()
            for op in (op for op in run if not isinstance(op, AddExperts)):
                own = range(len(slots), len(slots) + len(op.weights))
                operations += [_engine.operation(*each[:2], own, each[2]) for each in self._instructions(op)]
                slots += op.weights
            program.append(_engine.step(operations, [self._weights[prefix + name] for name in slots], cache))
        return program

    def _instructions(self, op: Op) -> list[Instruction]:
        """For the operands of each action, see kernels_cpu/engine/step.h."""
        action, buffers = Action[op.name.upper()], [self.buffer(value) for value in (*op.inputs, *op.outputs)]
        if isinstance(op, Attend):
            return [*self._before_attention(op, *buffers[:2]), (action, buffers, op.scale)]
        if isinstance(op, Norm):
            return [(action, buffers, op.epsilon)]
        in_place = op.outputs[0] == op.inputs[0]
        return [(action, buffers[: -1 if in_place else None], op.factor if isinstance(op, Scale) else 0.0)]

    def _before_attention(self, op: Attend, queries: Floats, keys: Floats) -> list[Instruction]:
        instructions: list[Instruction] = []
        if op.rope:
            action = Action.ROPE if op.rope.neighbours else Action.ROPE_HALVES
            instructions += [(action, [rows, self.rotations[op.rope]], 0.0) for rows in (queries, keys)]
        # The kernels that attend and score divide by the root of a head's size. Any other scale goes on the queries.
        if not isinstance(op, AttendMla) and not math.isclose(factor := op.scale * op.state.key_size**0.5, 1):
            instructions.append((Action.SCALE, [queries], factor))
        return instructions
