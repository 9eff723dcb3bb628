"""The loop that turns a prompt into text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.engine import Engine, common_prefix
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.sampling import Sampler, Sampling
from edge_rag.runtime.speculation import Speculator
from edge_rag.runtime.text import TextStream, Tokenizer

Progress = Callable[[int, int], None]
Cancelled = Callable[[], bool]
Pause = tuple[int, Callable[[], None]]  # called once the KV cache holds just so many of the prompt's tokens
StopReason = Literal["stop", "length", "context", "cancelled"]


class _Abandoned(Exception):
    """Raised between layers, to leave a pass that has been cancelled."""


@dataclass
class GenerationStats:
    """The rates count the time spent generating, not the time that the reader keeps each piece."""

    prompt_tokens: int
    restored_tokens: int = 0  # of the prompt's, those that were in the KV cache already
    generated_tokens: int = 0  # without the stop token
    first_token_s: float = 0.0
    prefill_tokens_per_s: float = 0.0
    decode_tokens_per_s: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Generator:
    """Generates with one engine, one run at a time: beginning a run or a prefill cancels the run before it."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, draft: DraftModel | None = None) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.speculator = Speculator(tokenizer.stop_tokens, engine.streams, draft)
        # A run is known by its stats. To hold the run itself would make a cycle, which outlives a closed model.
        self.running: GenerationStats | None = None

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int = 256,
        sampling: Sampling | None = None,
        speculate: bool = True,
        progress: Progress | None = None,
        cancelled: Cancelled | None = None,
        ask_draft_model: bool = True,
        pause: Pause | None = None,
    ) -> "Generation":
        """Check the request now, and do the work as the result is iterated."""
        if max_tokens < 1:
            raise ValueError(f"max_tokens must be 1 or more, not {max_tokens}.")
        if not prompt:
            raise ModelFault("The prompt is empty. Give the model some text to continue.")
        self._check_room(len(prompt))
        sampler = Sampler(sampling or Sampling())
        return Generation(self, prompt, max_tokens, sampler, speculate, ask_draft_model, progress, cancelled, pause)

    def prefill(
        self, tokens: Sequence[int], progress: Progress | None = None, cancelled: Cancelled | None = None
    ) -> None:
        """Put the known start of a coming prompt in the KV cache."""
        self._check_room(len(tokens))
        self.running = None
        if common_prefix(self.engine.tokens, tokens) < len(tokens):
            _feed(self.engine, tokens, _restore(self.engine, tokens), 0, progress, cancelled)

    def _check_room(self, length: int) -> None:
        if length >= self.engine.context:
            raise ContextOverflow(
                f"The prompt has {length:,} tokens, which leaves no room for an answer in a context of "
                f"{self.engine.context:,}. Shorten it, or raise --context."
            )


class Generation:
    """One run: an iterator of pieces of text. Its attributes are current at each piece."""

    def __init__(
        self,
        generator: Generator,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler,
        speculate: bool,
        ask_draft_model: bool,
        progress: Progress | None,
        cancelled: Cancelled | None,
        pause: Pause | None,
    ) -> None:
        self._pause = pause
        self.text = ""
        self.stop_reason: StopReason | None = None
        self.stats = GenerationStats(len(prompt))
        self._generator = generator
        self._engine = generator.engine
        self._speculator = generator.speculator if speculate else None
        self._ask_draft_model = ask_draft_model
        self._history = list(prompt)
        self._max_tokens = max_tokens
        self._sampler = sampler
        self._progress = progress
        self._cancelled = cancelled
        self._text = TextStream(generator.tokenizer, after=self._history[-1])
        self._decoding_s = 0.0

    @property
    def tokens(self) -> list[int]:
        return self._history[self.stats.prompt_tokens :]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self.stop_reason:
            try:
                tokens = self._later_pass() if self.stats.generated_tokens else self._first_pass()
            except _Abandoned:
                self.close()
                break
            except BaseException:
                self.close()
                raise
            piece = "".join(map(self._text.push, tokens))
            if self.stop_reason == "stop":  # a character that a limit cut in two is left out instead
                piece += self._text.finish()
            if piece:
                self.text += piece
                return piece
        raise StopIteration

    def close(self) -> None:
        """Abandon the run. What it has computed stays in the KV cache."""
        self.stop_reason = self.stop_reason or "cancelled"

    def _first_pass(self) -> list[int]:
        """Each pass gives its new tokens. The last is never in the KV cache: it opens the next pass."""
        stats = self.stats
        self._generator.running = stats
        start = perf_counter()
        # The prompt's last token is run again even if it is cached, for its logits.
        stats.restored_tokens = _restore(self._engine, self._history[:-1])
        logits = _feed(
            self._engine, self._history, stats.restored_tokens, 1, self._progress, self._must_stop, self._pause
        )
        if logits is None:
            raise _Abandoned
        stats.prefill_tokens_per_s = (stats.prompt_tokens - stats.restored_tokens) / (perf_counter() - start)
        if self._speculator:
            self._speculator.begin(self._history, self._ask_draft_model)
        tokens = self._take(logits, [])
        stats.first_token_s = perf_counter() - start
        return tokens

    def _later_pass(self) -> list[int]:
        if self._must_stop():
            raise _Abandoned
        start = perf_counter()
        tokens = self._decode()
        self._decoding_s += perf_counter() - start
        # The first token came from the prefill, and a stop token costs as much as any other.
        decoded = self.stats.generated_tokens - 1 + (self.stop_reason == "stop")
        self.stats.decode_tokens_per_s = decoded / self._decoding_s
        return tokens

    def _decode(self) -> list[int]:
        engine, speculator = self._engine, self._speculator
        room = min(self._max_tokens - self.stats.generated_tokens, engine.context - len(self._history), engine.batch)
        draft = speculator.draft(room - 1) if speculator else []
        start = perf_counter()
        # A resident pass is too short to be worth watching; a streamed one can take many seconds.
        logits = engine.extend([self._history[-1], *draft], 1 + len(draft), self._watch if engine.streams else None)
        if speculator:
            speculator.costs.record(1 + len(draft), perf_counter() - start)
        tokens = self._take(logits, draft)
        if draft:
            self.stats.drafted_tokens += len(draft)
            engine.truncate(len(self._history) - (self.stop_reason != "stop"))
        return tokens

    def _take(self, logits: NDArray[np.float32], draft: list[int]) -> list[int]:
        """Sample each row in turn. The next row holds only if the token drawn is the one that was drafted."""
        tokens = []
        for row, drafted in zip(logits, [*draft, None], strict=True):
            token = self._sampler.sample(row, self._history)
            if token in self._generator.tokenizer.stop_tokens:
                self.stop_reason = "stop"
                break
            tokens.append(token)
            self._history.append(token)
            self.stats.generated_tokens += 1
            if self._speculator:
                self._speculator.observe(token)
            if self.stats.generated_tokens == self._max_tokens:
                self.stop_reason = "length"
            elif len(self._history) == self._engine.context:
                self.stop_reason = "context"
            if token != drafted:
                break
            self.stats.accepted_tokens += 1
        return tokens

    def _watch(self, _share: float) -> None:
        if self._must_stop():
            raise _Abandoned

    def _must_stop(self) -> bool:
        return self._generator.running is not self.stats or bool(self._cancelled and self._cancelled())


def _restore(engine: Engine, tokens: Sequence[int]) -> int:
    """Keep as much of `tokens` in the KV cache as is there, and nothing else."""
    engine.truncate(common_prefix(engine.tokens, tokens))
    return len(engine.tokens)


def _feed(
    engine: Engine,
    tokens: Sequence[int],
    kept: int,
    logits: int,
    progress: Progress | None,
    cancelled: Cancelled | None,
    pause: Pause | None = None,
) -> NDArray[np.float32] | None:
    """Run the tokens after the first `kept`, and return the last `logits` rows, or None if cancelled."""

    def watch(piece: range, share: float) -> None:
        if progress:
            progress(piece.start - kept + int(share * len(piece)), len(tokens) - kept)
        if cancelled and cancelled():
            raise _Abandoned

    rows = None
    split = pause[0] if pause and kept < pause[0] < len(tokens) else kept
    cuts = [*range(kept, split, engine.batch), *range(split, len(tokens), engine.batch), len(tokens)]
    for start, end in pairwise(cuts):
        if pause and pause[0] == start:
            pause[1]()
        try:
            rows = engine.extend(tokens[start:end], logits * (end == len(tokens)), partial(watch, range(start, end)))
        except _Abandoned:
            return None
    if progress:
        progress(len(tokens) - kept, len(tokens) - kept)
    return rows
