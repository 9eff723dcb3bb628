"""Runs prompts on a loaded model, one at a time: restores their KV, generates, and stores it again."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from edge_rag.errors import EdgeRagError, translated
from edge_rag.loaded import Loaded
from edge_rag.memory import peak_bytes
from edge_rag.progress import ProgressCallback, counter
from edge_rag.recall import Basis, Recall
from edge_rag.runtime.generation import GenerationStats, Generator
from edge_rag.runtime.sampling import Sampling
from edge_rag.streams import Generation, Stats
from edge_rag.turns import Run, Turns


class Runner:
    """Any thread may call any method."""

    def __init__(self, loaded: Loaded, speculate: bool) -> None:
        self._loaded = loaded
        self._speculate = speculate and loaded.may_speculate
        self._lock = threading.RLock()
        self._turns = Turns(self._lock)
        self._generator: Generator | None = Generator(loaded.engine, loaded.tokenizer, loaded.drafter)
        self._running: object = None  # the run whose tokens are in the KV cache

    def reply(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        progress: ProgressCallback | None,
        cancelled: threading.Event,
        basis: Basis,
    ) -> Run:
        run = self._run(tokens, max_tokens, sampling, progress, cancelled, basis)
        return self._turns.take(run, cancelled, self.unstarted)

    def prefill(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, cancelled: threading.Event
    ) -> None:
        """Read the start of a coming prompt, unless the model is wanted for anything else."""
        with self._turns.spare() as is_wanted:
            if not is_wanted:
                return

            def must_stop() -> bool:
                return cancelled.is_set() or is_wanted()

            generator = self._open_generator()
            if self._loaded.recall.restore(tokens, basis, progress, must_stop):
                report = counter(progress, "prefill", "Reading the conversation", "tokens")
                generator.prefill(tokens, report, must_stop)

    @contextmanager
    def cache(self) -> Iterator[Recall]:
        """The KV cache, for work that is not a run."""
        with self._turns.alone():
            yield self._take_cache()

    def unstarted(self) -> Generation:
        """The result of a run that was cancelled before it began."""
        self._open_generator()
        return Generation("", self._stats(GenerationStats(0), 0.0), "cancelled", ())

    def close(self) -> None:
        with self._lock:
            self._loaded.close()
            self._generator = self._running = None

    def _open_generator(self) -> Generator:
        if self._generator is None:
            raise EdgeRagError("The model is closed. Open another Model.")
        return self._generator

    def _take_cache(self) -> Recall:
        """End the run that has the KV cache."""
        self._open_generator().running = self._running = None
        return self._loaded.recall

    def _run(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        progress: ProgressCallback | None,
        cancelled: threading.Event,
        basis: Basis,
    ) -> Run:
        # The lock is never held across a yield: a stream that its reader abandons must not block the next one.
        with self._lock, translated():
            started = time.perf_counter()
            # The last token is always run, for its logits.
            if not self._take_cache().restore(tokens[:-1], basis, progress, cancelled.is_set):
                return self.unstarted()
            recall, store = self._loaded.recall, basis.worth_storing
            pause = (basis.lasting, partial(recall.save, basis.sources)) if store and recall.saves_whole else None
            restoring_s = time.perf_counter() - started
            self._running = run = self._open_generator().generate(
                tokens,
                max_tokens=max_tokens,
                sampling=sampling,
                speculate=self._speculate,
                ask_draft_model=not basis.document,  # it would have to read the pinned document for itself
                progress=counter(progress, "prefill", "Reading the prompt", "tokens"),
                cancelled=cancelled.is_set,
                pause=pause if basis.reply == "dropped" else None,
            )
        while True:
            with self._lock, translated():
                if self._running is not run:
                    raise EdgeRagError("The model was closed or used again before this stream ended. Start another.")
                piece = next(run, None)
                if piece is None and store and run.stop_reason != "cancelled":
                    recall.save(basis.sources, None if basis.reply == "lasting" else basis.lasting)
                    if basis.reply == "provisional":
                        recall.save(basis.sources, provisional=True)
            if piece is None:
                break
            yield piece

        context = self._loaded.context
        cut_short = {
            "length": (f"The answer was stopped at {max_tokens:,} tokens. Raise --max-tokens for more.",),
            "context": (f"The answer was stopped when it filled the context of {context:,}. Raise --context.",),
        }
        assert run.stop_reason is not None
        stats = self._stats(run.stats, restoring_s)
        return Generation(run.text, stats, run.stop_reason, cut_short.get(run.stop_reason, ()))

    def _stats(self, counts: GenerationStats, restoring_s: float) -> Stats:
        loaded = self._loaded
        return Stats(
            counts.prompt_tokens,
            counts.restored_tokens,
            counts.generated_tokens,
            restoring_s + counts.first_token_s,
            counts.prefill_tokens_per_s,
            counts.decode_tokens_per_s,
            peak_bytes(),
            loaded.name,
            loaded.engine.name,
            loaded.engine.kernels,
            device=loaded.device,
        )
