"""Guesses a layer's experts before its attention has run, so that the disk can work meanwhile."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.cpu.compiler import Compiler
from edge_rag.runtime.graph import Floats as Rows
from edge_rag.runtime.graph import Graph, Value, layer_group
from edge_rag.runtime.weights.pager import Pager

MOST_TOKENS = 16  # a longer pass uses so many experts that the disk is never idle for long
MEMORY = 0.998  # the weight that a record keeps at each new outcome
DOUBT = 2.0  # wrong guesses with which every record starts


class Guesses:
    """A guess is the layer's own router, applied to the layer's input.

    A wrong guess costs a read, so guesses are first made without reading, and checked. A record is kept for each
    place in the router's order, of how often an absent expert in that place was then used. Only places whose record
    reaches `certainty` are read early.
    """

    certainty = 0.95

    def __init__(
        self,
        graph: Graph,
        weights: Pager,
        machine: _engine.Machine,
        route: Callable[[int, Rows], _engine.Routes],
    ) -> None:
        assert graph.moe
        self._weights = weights
        self._machine = machine
        self._route = route
        compiler, self._routers = Compiler(weights, ()), {}
        self._states = compiler.buffer(Value(0, graph.width))
        for index, layer in enumerate(graph.layers):
            if layer.experts:
                ops = [op for op in layer.ops if op.outputs[0] in layer.experts.inputs[1:]]
                self._routers[index] = cast(
                    tuple[_engine.Step], tuple(compiler.compile(ops, f"{layer_group(index)}.", None))
                )
                self._logits = compiler.buffer(layer.experts.inputs[2])
        self._right = [0.0] * graph.moe.used
        self._made = [DOUBT] * graph.moe.used
        self._open: dict[int, list[tuple[int, int]]] = {}  # for one layer: the absent experts, with their places

    @property
    def records(self) -> list[float]:
        return [right / made for right, made in zip(self._right, self._made, strict=True)]

    def make(self, layer: int, states: Rows, is_held: Callable[[int], bool]) -> tuple[list[int], list[int]]:
        """The likely experts that are in memory, and those worth reading now."""
        # Where layers are streamed too, the router may not be there yet, and the disk has no time to spare.
        if layer not in self._routers or len(states) > MOST_TOKENS or not self._weights.all_loaded:
            return [], []
        count = len(states)
        self._states[:count] = states
        self._machine.run(self._routers[layer], count, np.empty(0, np.int32), count)
        routes, records = self._route(layer, self._logits[:count]), self.records
        absent = [(place, each) for place, each in zip(routes.ranks, routes.experts, strict=True) if not is_held(each)]
        self._open = {layer: absent}
        worth_reading = [expert for place, expert in sorted(absent) if records[place] >= self.certainty]
        return list(filter(is_held, routes.experts)), worth_reading

    def settle(self, layer: int, used: Sequence[int]) -> None:
        for place, expert in self._open.pop(layer, []):
            self._right[place] = self._right[place] * MEMORY + (expert in used)
            self._made[place] = self._made[place] * MEMORY + 1

    def close(self) -> None:
        self._routers = {}
