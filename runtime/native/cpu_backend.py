"""The CPU back end: layers are recorded once and replayed natively, without the GIL."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.native import architecture
from edge_rag.runtime.native.engine import BATCH
from edge_rag.runtime.native.head import HEAD_BATCH, Head
from edge_rag.runtime.native.kv_cache import CpuKvCache
from edge_rag.runtime.native.memory import allocate_rows
from edge_rag.runtime.native.pager import Pager
from edge_rag.runtime.native.recorder import Recorder
from edge_rag.runtime.native.rows import TensorRows

Rows = NDArray[np.float32]
Steps = tuple[_engine.Step, ...]  # one for each layer


def scratch_bytes(config: ModelConfig, pass_tokens: int) -> int:
    """An upper bound on the buffers for passes of up to `pass_tokens`."""
    row = 6 * config.width + 3 * (config.heads + config.kv_heads) * config.head_size + 2 * config.feed_forward
    logits = 2 * HEAD_BATCH * config.vocabulary  # the head's buffer, and the copy that a caller gets
    return 4 * (min(BATCH, pass_tokens) * row + pass_tokens * (config.width + 8 * config.head_size) + logits)


class CpuBackend:
    def __init__(
        self,
        config: ModelConfig,
        weights: Pager,
        embedding: TensorRows,
        head: Head,
        cache: CpuKvCache,
        machine: _engine.Machine,
        kernels: str,
    ) -> None:
        self.config = config
        self.weights = weights
        self.embedding = embedding
        self.head = head
        self.cache = cache
        self.machine = machine
        self.kernels = kernels
        self.streams = weights.streams
        # A layer leaves its result in its input buffer, where the next one finds it.
        self.hidden = allocate_rows(BATCH, config.width)
        self.rotations = allocate_rows(BATCH, config.head_size)
        first_layer = architecture.layer_prefix(0)
        self.outputs = {name.removeprefix(first_layer): tensor.shape[0] for name, tensor in weights.layout.items()}
        self._layers: Steps = ()
        cache.before_moving = self.drop_steps

        recorder = Recorder(config, self.outputs, self.rotations)
        self._final_states = recorder.norm(self.hidden[:HEAD_BATCH], architecture.FINAL_NORM)
        self._final_norm = (recorder.step(weights, ""),)

    def record(self, recorder: Recorder) -> Steps:
        """The layers as `recorder` records them, on this back end's weights and cache."""
        architecture.layer(recorder, self.config, self.hidden)
        return tuple(
            recorder.step(self.weights, architecture.layer_prefix(index), cache)
            for index, cache in enumerate(self.cache.layers)
        )

    def drop_steps(self) -> None:
        """Let go of the recorded layers, their buffers and the cache's memory. The next pass records them again."""
        self._layers = ()

    def forward(self, tokens: Sequence[int], position: int, logits: Rows, watch: Watch | None = None) -> None:
        self.cache.reserve(position, len(tokens))
        self._layers = self._layers or self.record(Recorder(self.config, self.outputs, self.rotations))
        states = self.embed(tokens)
        self.sweep(self._layers, states, position, len(logits), watch=watch)
        self.read_out(states[len(states) - len(logits) :], logits)

    def embed(self, tokens: Sequence[int]) -> Rows:
        states = np.empty((len(tokens), self.config.width), np.float32)
        self.embedding.read(tokens, states)
        return states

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
        `after_layer` gets the layer and the tokens just run, while the buffers and the layer's weights are still there.
        """
        count, lengths = len(states), self.cache.lengths(position)
        rotations = architecture.rotations(self.config, position + self.cache.shift, count)
        if count <= BATCH and self.weights.all_loaded and not (watch or after_layer):
            return self._run(steps, states, rotations, lengths.ravel(), wanted)

        with closing(self.weights.sweep()) as layers:
            for index in layers:
                first_wanted = count - wanted if index == len(steps) - 1 else 0
                for start in range(0, count, BATCH):
                    if watch:
                        watch((index + start / count) / len(steps))
                    end = min(start + BATCH, count)
                    carried = max(end - max(start, first_wanted), 0)
                    step = steps[index : index + 1]
                    self._run(step, states[start:end], rotations[start:end], lengths[index] + start, carried)
                    if after_layer:
                        after_layer(index, range(start, end))
        return None

    def read_out(self, states: Rows, logits: Rows) -> None:
        """The logits of the last layer's results."""
        for start in range(0, len(states), HEAD_BATCH):
            count = min(HEAD_BATCH, len(states) - start)
            self.hidden[:count] = states[start : start + count]
            self.machine.run(self._final_norm, count, np.empty(0, np.int32), count)
            self.head.logits(self._final_states[:count], logits[start : start + count])

    def close(self) -> None:
        self.cache.close()
        self.weights.close()
        self.embedding.close()
        self.head.close()

    def _run(self, steps: Steps, states: Rows, rotations: Rows, lengths: NDArray[np.int32], wanted: int) -> None:
        count = len(states)
        self.hidden[:count], self.rotations[:count] = states, rotations
        self.machine.run(steps, count, lengths, wanted)
        states[:] = self.hidden[:count]
