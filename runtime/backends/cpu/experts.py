"""Routes tokens and runs their experts, between one layer's recorded step and the next."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import architecture
from edge_rag.runtime.config import Mixture, ModelConfig
from edge_rag.runtime.weights.pager import Pager

Rows = NDArray[np.float32]

ROUND_VISITS = 256  # of tokens to experts, that the kernels compute together
OBJECT_BYTES = 5000  # the Python objects that place and name one expert


def expert_scratch_bytes(config: ModelConfig, pass_tokens: int) -> int:
    """An upper bound on what routing and running experts need, beside the weights and the recorded buffers."""
    if not (mixture := config.mixture):
        return 0
    for_pass = 4 * (config.width + mixture.experts) + 16 * mixture.used
    bookkeeping = OBJECT_BYTES * len(mixture.layers) * mixture.experts
    # A round's inputs are gathered as floats, or as bytes in tiles of up to 16 tokens for each expert.
    gathered = max(config.width, mixture.feed_forward) * (4 * ROUND_VISITS + 24 * min(mixture.experts, ROUND_VISITS))
    results = 4 * ROUND_VISITS * (config.width + mixture.feed_forward)
    return pass_tokens * for_pass + gathered + results + bookkeeping


class Experts:
    """This base class finds them all in place."""

    def __init__(self, mixture: Mixture, weights: Pager, machine: _engine.Machine) -> None:
        self._mixture = mixture
        self._weights = weights
        self._machine = machine
        self._biases: Mapping[int, _engine.Weight] = {
            layer: weights[architecture.layer_prefix(layer) + architecture.ROUTER_BIAS]
            for layer in mixture.layers
            if mixture.biased
        }
        self._in_place: dict[tuple[int, int], _engine.Expert] = {}

    def add(self, layer: int, states: Rows, inputs: Rows, router_logits: Rows, pause: Callable[[], None]) -> None:
        """`architecture`'s add_experts, for a layer whose other weights are in place. `pause` may raise to stop it."""
        routes = self._route(layer, router_logits)
        experts = tuple(self._in_place.get((layer, each)) or self._find(layer, each) for each in routes.experts)
        self._machine.add_experts(routes, 0, experts, inputs, states)

    def close(self) -> None:
        self._biases, self._in_place = {}, {}

    def _route(self, layer: int, logits: Rows) -> _engine.Routes:
        rule, bias = self._mixture, self._biases.get(layer)
        return _engine.route(
            logits, bias, rule.used, rule.groups, rule.groups_used, rule.sigmoid, rule.normalized, rule.scale
        )

    def _find(self, layer: int, index: int) -> _engine.Expert:
        prefix = architecture.expert_prefix(layer, index)
        expert = _engine.expert(*(self._weights[prefix + name] for name in architecture.EXPERT_MATRICES))
        self._in_place[layer, index] = expert
        return expert
