"""The architecture's operations, as launches of the kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Floats
from edge_rag.runtime.backends.cuda.experts import CardExperts
from edge_rag.runtime.backends.cuda.kernels import attention, products, rowwise, scoring
from edge_rag.runtime.backends.cuda.kernels.cache import LayerCache, rotate_and_append
from edge_rag.runtime.backends.cuda.scratch import Scratch
from edge_rag.runtime.backends.cuda.weights import Group
from edge_rag.runtime.config import ModelConfig

_HEAD_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")


@dataclass(frozen=True)
class Pass:
    """What the layers of one pass share."""

    config: ModelConfig
    scratch: Scratch
    rotations: Tensor
    experts: CardExperts | None


class CardLayer:
    """See `Layer`. Launches are dear beside one token's work, so operations are put off where a later one can do them.

    A product waits to see whether it is only added to the states. Biases, the heads' norms and rotation are all left
    to the kernel that appends to the cache.
    """

    def __init__(self, run: Pass, index: int, cache: LayerCache, weights: Group) -> None:
        self._config, self._scratch, self._run = run.config, run.scratch, run
        self._index, self._cache, self._weights = index, cache, weights
        self._biased = self._normed = False
        self._product: tuple[Tensor, str, Tensor] | None = None  # its input, weight and output
        # Adds the experts that are not on the card. It needs the host, so it cannot be part of a graph.
        self.absent_experts: Callable[[], None] | None = None
        run.scratch.rewind()

    def norm(self, x: Tensor, weight: str) -> Tensor:
        if weight in _HEAD_NORMS:
            self._normed = True
            return x
        return self._norm(x, weight, self._config.norm_epsilon)

    def latent_norm(self, x: Tensor, weight: str) -> Tensor:
        return self._norm(x, weight, architecture.LATENT_EPSILON)

    def linear(self, x: Tensor, *weights: str) -> list[Tensor]:
        matrices = [self._weights.matrix(weight) for weight in weights]
        outputs = [self._output(x, matrix.rows) for matrix in matrices]
        if len(weights) == 1:
            self._product = x, weights[0], outputs[0]
        else:
            products.linear(x, matrices, outputs, self._scratch.workspace)
        return outputs

    def gated_linear(self, x: Tensor, gate: str, up: str) -> Tensor:
        gates, ups = self._weights.matrix(gate), self._weights.matrix(up)
        products.gated_linear(x, gates, ups, output := self._output(x, gates.rows), self._scratch.workspace)
        return output

    def head_linear(self, x: Tensor, weight: str) -> Tensor:
        matrix = self._weights.matrix(weight)
        output = self._output(x, matrix.rows)
        products.head_linear(x, matrix, output, self._config.heads, self._scratch.workspace)
        return output

    def bias(self, x: Tensor, weight: str) -> Tensor:
        self._biased = True
        return x

    def rope(self, x: Tensor) -> Tensor:
        return x

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output = self._output(queries, queries.shape[1])
        self._append(queries, keys, values)
        attention.attend(queries, self._cache, output, self._config.head_size**-0.5, self._scratch.workspace)
        return output

    def attend_latent(self, queries: Tensor, keys: Tensor, latent_queries: Tensor, latents: Tensor) -> Tensor:
        assert self._config.latent
        output, scale = self._output(queries, latent_queries.shape[1]), self._config.latent.score_scale
        self._append(queries, keys, latents)
        attention.attend(queries, self._cache, output, scale, self._scratch.workspace, latent_queries)
        return output

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        if self._product and self._product[2] is other:
            self._multiply(added_to=x)
        else:
            self._multiply()
            rowwise.add(x, other)
        return x

    def add_experts(self, x: Tensor, inputs: Tensor, router_logits: Tensor) -> Tensor:
        assert self._run.experts and self._config.mixture
        self._multiply()
        bias = self._weights.vector(architecture.ROUTER_BIAS) if self._config.mixture.biased else None
        self.absent_experts = self._run.experts.add(self._index, x, inputs, router_logits, bias)
        return x

    def settle(self) -> None:
        """Do whatever was put off."""
        self._multiply()
        if add := self.absent_experts:
            self.absent_experts = None
            add()

    def upload(self, rows: Floats) -> Tensor:
        return self._scratch.upload(rows.astype(np.float32, copy=False))

    def download(self, x: Tensor) -> Floats:
        self.settle()
        return self._scratch.download(x)

    def matrix(self, weight: str, rows: range) -> Floats:
        matrix = self._weights.matrix(weight)
        with self._scratch.borrowed():
            products.unpack(matrix, rows.start, values := self._scratch.array(len(rows), matrix.columns))
            return self.download(values)

    def score(
        self, queries: Tensor, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats
    ) -> None:
        with self._scratch.borrowed():
            on_card, workspace = self.upload(scores), self._scratch.workspace
            scoring.score(queries, self._cache, self.upload(weights), sinks, window_back, own_back, on_card, workspace)
            scores[:] = self.download(on_card)

    def _norm(self, x: Tensor, weight: str, epsilon: float) -> Tensor:
        output = self._output(x, x.shape[1])
        rowwise.norm(x, self._weights.vector(weight), output, epsilon)
        return output

    def _append(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        config, vector = self._config, self._weights.vector
        biases = (vector("attn_q.bias"), vector("attn_k.bias"), vector("attn_v.bias")) if self._biased else None
        norms = (vector(_HEAD_NORMS[0]), vector(_HEAD_NORMS[1])) if self._normed else None
        rotations, neighbours = self._run.rotations, config.rope_pairs_neighbours
        rotate_and_append(queries, keys, values, rotations, neighbours, self._cache, biases, norms, config.norm_epsilon)

    def _output(self, x: Tensor, width: int) -> Tensor:
        """For an operation that is about to be launched, and may need the product that was put off."""
        self._multiply()
        return self._scratch.array(len(x), width)

    def _multiply(self, added_to: Tensor | None = None) -> None:
        if self._product:
            (x, weight, output), self._product = self._product, None
            outputs, add = [output if added_to is None else added_to], added_to is not None
            products.linear(x, [self._weights.matrix(weight)], outputs, self._scratch.workspace, add)
