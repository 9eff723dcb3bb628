"""The CPU back end: layers are recorded once and replayed natively, without the GIL."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Attention, KvBackend
from edge_rag.runtime.backends.cpu.experts import Experts, expert_scratch_bytes
from edge_rag.runtime.backends.cpu.head import HEAD_BATCH, Head
from edge_rag.runtime.backends.cpu.kv_cache import CpuKvCache
from edge_rag.runtime.backends.cpu.layer import CpuLayer
from edge_rag.runtime.backends.cpu.recorder import Recorder
from edge_rag.runtime.backends.engine import BATCH
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.weights.layout import group_of, is_expert
from edge_rag.runtime.weights.memory import allocate_rows
from edge_rag.runtime.weights.pager import Pager
from edge_rag.runtime.weights.rows import TensorRows

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Steps:
    layers: tuple[_engine.Step, ...]
    routed: tuple[Rows, ...]  # see Recorder


def scratch_bytes(config: ModelConfig, pass_tokens: int) -> int:
    """An upper bound on the buffers for passes of up to `pass_tokens`."""
    row = 6 * config.width + 3 * (config.heads + config.kv_heads) * config.head_size + 2 * config.feed_forward
    if latent := config.latent:  # each head's product gathers its input, which makes the third of `rank`
        row += 2 * (latent.rank + latent.query_rank)
        row += config.heads * (3 * latent.rank + latent.key_size + latent.value_size)
    if mixture := config.mixture:
        row += config.width + mixture.experts + 2 * mixture.shared_feed_forward
    logits = 2 * HEAD_BATCH * config.vocabulary  # the head's buffer, and the copy that a caller gets
    floats = min(BATCH, pass_tokens) * row + pass_tokens * (config.width + 8 * config.head_size) + logits
    return 4 * floats + expert_scratch_bytes(config, pass_tokens)


class _Exposing(Recorder):
    """Keeps hold of the buffers in which a layer leaves its attention's input and its queries."""

    def norm(self, x: Rows, weight: str) -> Rows:
        normed = super().norm(x, weight)
        if weight == architecture.ATTENTION_NORM:
            self.attention_input = normed
        return normed

    def attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        self.queries = queries
        return super().attend(queries, keys, values)


class CpuBackend(KvBackend):
    device = "cpu"
    cache: CpuKvCache

    def __init__(
        self,
        config: ModelConfig,
        weights: Pager,
        embedding: TensorRows,
        head: Head,
        cache: CpuKvCache,
        machine: _engine.Machine,
        kernels: str,
        experts: Experts | None = None,
    ) -> None:
        self.config = config
        self.weights = weights
        self.embedding = embedding
        self.head = head
        self.cache = cache
        self.machine = machine
        self.kernels = kernels
        self.experts = experts
        self.streams = weights.streams
        # A layer leaves its result in its input buffer, where the next one finds it.
        self.hidden = allocate_rows(BATCH, config.width)
        self.rotations = allocate_rows(BATCH, config.head_size)
        self.outputs = {
            name.removeprefix(f"{group_of(name)}."): tensor.shape[0]
            for name, tensor in weights.layout.items()
            if name.startswith("blk.") and not is_expert(name)
        }
        self._layers: Steps | None = None
        cache.before_moving = self.drop_steps

        recorder = Recorder(config, self.outputs, self.rotations)
        self._final_states = recorder.norm(self.hidden[:HEAD_BATCH], architecture.FINAL_NORM)
        self._final_norm = (recorder.step(weights, ""),)

    def record(self, recorder: Recorder) -> Steps:
        """The layers as `recorder` records them, on this back end's weights and cache."""
        layers, recorded = [], None
        for index, cache in enumerate(self.cache.layers):
            if (sparse := self.config.is_sparse(index)) != recorded:
                recorder.restart()
                architecture.layer(recorder, self.config, self.hidden, recorded := sparse)
            layers.append(recorder.step(self.weights, architecture.layer_prefix(index), cache))
        return Steps(tuple(layers), recorder.routed)

    def drop_steps(self) -> None:
        """Let go of the recorded layers, their buffers and the cache's memory. The next pass records them again."""
        self._layers = None

    def forward(self, tokens: Sequence[int], position: int, logits: Rows, watch: Watch | None = None) -> None:
        self.cache.reserve(position, len(tokens))
        self._layers = self._layers or self.record(Recorder(self.config, self.outputs, self.rotations))
        states = self.embed(tokens)
        self.sweep(self._layers, states, position, len(states if self.observer else logits), watch=watch)
        for start in range(0, len(states), HEAD_BATCH):
            if self.observer:
                self.observer(self._normed(states[start : start + HEAD_BATCH]))
        self.read_out(states[len(states) - len(logits) :], logits)

    def embed(self, tokens: Sequence[int]) -> Rows:
        states = np.empty((len(tokens), self.config.width), np.float32)
        self.embedding.read(tokens, states)
        return states

    def layers(self, position: int, count: int) -> Generator[CpuLayer, None, None]:
        with closing(self.weights.sweep()) as indices:
            for index in indices:
                yield self._layer(index, position, count)

    def rehearse(
        self, tokens: Sequence[int], position: int, see: Callable[[Attention], None], watch: Watch | None = None
    ) -> None:
        """From a record and a batch at a time, so that it takes no more memory or reading than `forward`."""
        self.cache.reserve(position, len(tokens))
        self.drop_steps()  # their buffers make way for ours
        recorder = _Exposing(self.config, self.outputs, self.rotations)

        def after_layer(index: int, batch: range) -> None:
            layer, inputs = self._layer(index, position + batch.start, 1), recorder.attention_input[: len(batch)]
            see(Attention(index, batch, inputs, partial(layer.score, recorder.queries), layer.matrix))

        self.sweep(self.record(recorder), self.embed(tokens), position, 0, watch=watch, after_layer=after_layer)

    def sweep(
        self,
        steps: Steps,
        states: Rows,
        position: int,
        wanted: int,
        *,
        watch: Watch | None = None,
        after_layer: Callable[[int, range], None] | None = None,
    ) -> None:
        """Run `states`, the tokens from `position` on, through the layers. The last `wanted` become their results.

        Each layer takes all the tokens, BATCH at a time, before the next starts, so a streamed one is read once.
        So is an expert: a layer's experts run after its last batch.
        `after_layer` gets the layer and the tokens just run, while the buffers and the layer's weights are still there.
        """
        count, lengths = len(states), self.cache.lengths(position)
        rotations = architecture.rotations(self.config, position + self.cache.shift, count)
        if count <= BATCH and self.weights.all_loaded and not (watch or after_layer or self.experts):
            return self._run(steps.layers, states, rotations, lengths.ravel(), wanted)

        depth, report = len(steps.layers), watch or (lambda share: None)
        routed = [np.empty((count, buffer.shape[1]), np.float32) for buffer in steps.routed]
        with closing(self.weights.sweep()) as layers:
            for index in layers:
                first_wanted = count - wanted if index == depth - 1 else 0
                experts = self.experts if self.config.is_sparse(index) and first_wanted < count else None
                for start in range(0, count, BATCH):
                    report((index + start / count) / depth)
                    end = min(start + BATCH, count)
                    carried = max(end - max(start, first_wanted), 0)
                    step = steps.layers[index : index + 1]
                    self._run(step, states[start:end], rotations[start:end], lengths[index] + start, carried)
                    for rows, buffer in zip(routed, steps.routed, strict=True):
                        rows[start:end] = buffer[: end - start]
                    if after_layer:
                        after_layer(index, range(start, end))
                if experts:
                    carried_states, inputs, logits = (rows[first_wanted:] for rows in (states, *routed))
                    experts.add(index, carried_states, inputs, logits, partial(report, (index + 1) / depth))
        return None

    def read_out(self, states: Rows, logits: Rows) -> None:
        """The logits of the last layer's results."""
        for start in range(0, len(states), HEAD_BATCH):
            self.head.logits(self._normed(states[start : start + HEAD_BATCH]), logits[start : start + HEAD_BATCH])

    def close(self) -> None:
        self.cache.close()
        self.weights.close()
        if self.experts:
            self.experts.close()
        self.embedding.close()
        self.head.close()

    def _layer(self, index: int, position: int, count: int) -> CpuLayer:
        rotations = architecture.rotations(self.config, position + self.cache.shift, count)
        return CpuLayer(index, position, rotations, self.outputs, self.weights, self.cache, self.machine, self.experts)

    def _normed(self, states: Rows) -> Rows:
        self.hidden[: len(states)] = states
        self.machine.run(self._final_norm, len(states), np.empty(0, np.int32), len(states))
        return self._final_states[: len(states)]

    def _run(
        self, steps: tuple[_engine.Step, ...], states: Rows, rotations: Rows, lengths: NDArray[np.int32], wanted: int
    ) -> None:
        count = len(states)
        self.hidden[:count], self.rotations[:count] = states, rotations
        self.machine.run(steps, count, lengths, wanted)
        states[:] = self.hidden[:count]
