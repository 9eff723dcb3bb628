"""The loop that turns a prompt into text."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.engine import Engine, common_prefix
from edge_rag.runtime.errors import Cancelled, ContextOverflow, ModelFault
from edge_rag.runtime.kv.bounded import LEEWAY
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.reply import LoopWatch, Reply
from edge_rag.runtime.sampling import Sampler
from edge_rag.runtime.speculation import Speculator
from edge_rag.runtime.text import TextStream, Tokenizer

if TYPE_CHECKING:
    from edge_rag.runtime.constraint import Constraint

Progress = Callable[[int, int], None]
IsCancelled = Callable[[], bool]
Pause = tuple[int, Callable[[], None]]  # called once the KV cache holds just so many of the prompt's tokens
StopReason = Literal["stop", "length", "context", "loop", "cancelled"]

_ANSWER_TOKENS = 512  # that reasoning must leave, or half of the room if that is less
_SCORED_AT_ONCE = 8  # rows of logits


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
        **details: Unpack["Details"],
    ) -> "Run":
        """Check the request now, and do the work as the result is iterated."""
        if not prompt:
            raise ModelFault("The prompt is empty. Give the model some text to continue.")
        self._check_room(len(prompt))
        return Run(self, prompt, max_tokens, Sampler(sampling or Sampling()), speculate, details)

    def score(
        self,
        prompt: Sequence[int],
        continuations: Sequence[Sequence[int]],
        progress: Progress | None = None,
        cancelled: IsCancelled | None = None,
        pause: Pause | None = None,
    ) -> list[float]:
        """The log-probability of each continuation. The prompt is read once, and stays in the KV cache."""
        engine, self.running, scores = self.engine, None, []
        self._check_room(len(prompt) + max(map(len, continuations), default=1) - 1)
        first = _log_softmax(_feed(engine, prompt, _restore(engine, prompt[:-1]), 1, progress, cancelled, pause)[0])
        for tokens in continuations:
            score = float(first[tokens[0]])
            for start in range(0, len(tokens) - 1, _SCORED_AT_ONCE):
                if cancelled and cancelled():
                    raise Cancelled
                if not start:  # a recurrent state is copied here, and a return to it is exact
                    _feed(engine, prompt, _restore(engine, prompt), 0)
                wanted = tokens[start + 1 : start + 1 + _SCORED_AT_ONCE]
                rows = engine.extend(tokens[start : start + len(wanted)], len(wanted))
                score += sum(float(_log_softmax(row)[token]) for row, token in zip(rows, wanted, strict=True))
            scores.append(score)
        engine.truncate(len(prompt))
        return scores

    def prefill(
        self, tokens: Sequence[int], progress: Progress | None = None, cancelled: IsCancelled | None = None
    ) -> None:
        """Put the known start of a coming prompt in the KV cache."""
        self._check_room(len(tokens))
        self.running = None
        if common_prefix(self.engine.tokens, tokens) < len(tokens):
            with suppress(Cancelled):
                _feed(self.engine, tokens, _restore(self.engine, tokens), 0, progress, cancelled)
                self.engine.mark(lasting=True)

    def _check_room(self, length: int) -> None:
        if length >= self.engine.context:
            raise ContextOverflow(
                f"The prompt has {length:,} tokens, which leaves no room for an answer in a context of "
                f"{self.engine.context:,}. Shorten it, or raise --context."
            )


class Details(TypedDict, total=False):
    progress: Progress | None
    cancelled: IsCancelled | None
    pause: Pause | None
    ask_draft_model: bool
    reply: Reply  # by default the text is taken as it comes
    loops: LoopWatch | None
    also_stop: int | None  # a token besides the vocabulary's stop tokens
    constraint: "Constraint | None"  # it holds for the answer, not for the reasoning


class Run:
    """An iterator of pieces of the answer. Its attributes are current at each piece.

    Reasoning that would leave no room for an answer, falls into a loop or is ended by a stop token is closed for the
    model, which then answers. Tokens that a grammar forces are not drawn: they join the next pass.
    """

    def __init__(
        self,
        generator: Generator,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler,
        speculate: bool,
        details: Details,
    ) -> None:
        self.stop_reason: StopReason | None = None
        self.stats = GenerationStats(len(prompt))
        self.reply = details.get("reply") or Reply()
        self.thought_was_cut = False
        self._generator, self._engine, self._details = generator, generator.engine, details
        self._speculator = generator.speculator if speculate else None
        self._history = list(prompt)
        self._max_tokens, self._sampler = max_tokens, sampler
        room = min(max_tokens, self._engine.context - len(prompt))
        self._longest_thought = room - min(room // 2, _ANSWER_TOKENS)
        self._stream = TextStream(generator.tokenizer, self._history[-1], exact=bool(details.get("constraint")))
        self._ready = ""  # text that the reader has yet to be given
        self._decoding_s = 0.0

    @property
    def text(self) -> str:
        return self.reply.text

    @property
    def tokens(self) -> list[int]:
        return self._history[self.stats.prompt_tokens :]

    @property
    def _constraint(self) -> "Constraint | None":
        return None if self.reply.is_thinking else self._details.get("constraint")

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self.stop_reason:
            try:
                self._later_pass() if self.stats.generated_tokens else self._first_pass()
            except Cancelled:
                self.close()
                break
            except BaseException:
                self.close()
                raise
            piece, self._ready = self._ready + (self.reply.finish() if self.stop_reason else ""), ""
            if piece:
                return piece
        raise StopIteration

    def close(self) -> None:
        """Abandon the run. What it has computed stays in the KV cache."""
        self.stop_reason = self.stop_reason or "cancelled"

    def _first_pass(self) -> None:
        """The last token that a pass takes is not in the KV cache: it opens the next pass."""
        stats, details = self.stats, self._details
        self._generator.running = stats
        start = perf_counter()
        # The prompt's last token is run again even if it is cached, for its logits.
        stats.restored_tokens = kept = _restore(self._engine, self._history[:-1])
        forced = self._constraint.forced() if self._constraint else []
        forced = forced[: min(self._max_tokens, self._engine.context - len(self._history))]
        tokens = [*self._history, *forced]
        logits = _feed(self._engine, tokens, kept, 1, details.get("progress"), self._must_stop, details.get("pause"))
        stats.prefill_tokens_per_s = (len(tokens) - kept) / (perf_counter() - start)
        if self._speculator:
            self._speculator.begin(self._history, details.get("ask_draft_model", True))
        self._append_all(forced)
        if not self.stop_reason:
            self._take(logits, [])
        stats.first_token_s = perf_counter() - start

    def _later_pass(self) -> None:
        if self._must_stop():
            raise Cancelled
        start = perf_counter()
        self._decode()
        self._decoding_s += perf_counter() - start
        # The first token came from the prefill, and a stop token costs as much as any other.
        decoded = self.stats.generated_tokens - 1 + (self.stop_reason == "stop" and not self.reply.is_stopped)
        self.stats.decode_tokens_per_s = decoded / self._decoding_s

    def _decode(self) -> None:
        engine, speculator, length = self._engine, self._speculator, len(self._history)
        room = min(self._max_tokens - self.stats.generated_tokens, engine.context - length, engine.batch)
        unread = self._history[len(engine.tokens) :]  # one token, unless some were forced
        draft = speculator.draft(room - 1) if speculator and len(unread) == 1 else []
        draft = self._constraint.allowed_start(draft) if self._constraint else draft
        start = perf_counter()
        # A resident pass is too short to be worth watching; a streamed one can take many seconds.
        logits = engine.extend([*unread, *draft], 1 + len(draft), self._watch if engine.streams else None)
        if speculator and len(unread) == 1:
            speculator.costs.record(1 + len(draft), perf_counter() - start)
        accepted = self._take(logits, draft)
        if draft:
            self.stats.drafted_tokens += len(draft)
            self.stats.accepted_tokens += accepted
            engine.truncate(length + accepted)

    def _take(self, logits: NDArray[np.float32], draft: list[int]) -> int:
        """Sample each row in turn, while the token drawn is the one that was drafted. Returns how many were."""
        reply, loops = self.reply, self._details.get("loops")
        for accepted, row in enumerate(logits):
            was_thinking = reply.is_thinking
            token = self._sampler.sample(self._masked(accepted, row), self._history)
            if token in self._generator.tokenizer.stop_tokens or token == self._details.get("also_stop"):
                if reply.is_thinking:
                    self._close_thought()
                else:  # a character that a limit cuts in two is left out instead
                    self.stop_reason, self._ready = "stop", self._ready + reply.push(self._stream.finish())
                break
            self._append(token)
            is_looping = bool(loops and loops.sees_loop(token))
            if reply.is_thinking and (is_looping or self.stats.generated_tokens >= self._longest_thought):
                self.thought_was_cut = True
                self._close_thought()
                break
            if is_looping:
                self.stop_reason = self.stop_reason or "loop"
            if was_thinking and self._constraint:
                self._close_thought()
                break
            if self._append_forced() or self.stop_reason or draft[accepted : accepted + 1] != [token]:
                break
        return accepted

    def _masked(self, row: int, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        logits[self._generator.tokenizer.suppressed] = -np.inf
        if not self._constraint:
            return logits
        allowed, masked = self._constraint.allowed(), np.full_like(logits, -np.inf)
        self._engine.refine(row, logits, allowed)
        masked[allowed] = logits[allowed]
        return masked

    def _close_thought(self) -> None:
        """Or if the model has, add what it would have put before its answer."""
        tokenizer, marks = self._generator.tokenizer, self._generator.tokenizer.marks
        ending = (marks.margin + marks.closing) * self.reply.is_thinking + marks.gap
        self._append_all(tokenizer.encode_markup(ending, {}), is_answer=False)
        if self.reply.is_thinking:  # there was no room for the mark
            self.reply.push(marks.closing)
        self._append_forced()

    def _append_forced(self) -> bool:
        forced = self._constraint.forced() if self._constraint and not self.stop_reason else []
        self._append_all(forced)
        return bool(forced)

    def _append_all(self, tokens: list[int], is_answer: bool = True) -> None:
        for token in tokens:
            if not self.stop_reason:
                self._append(token, is_answer)

    def _append(self, token: int, is_answer: bool = True) -> None:
        if constraint := self._constraint if is_answer else None:
            constraint.advance(token)
        self._history.append(token)
        self.stats.generated_tokens += 1
        self._ready += self.reply.push(self._stream.push(token))
        if self._speculator:
            self._speculator.observe(token)
        if self.reply.is_stopped or (constraint and constraint.is_complete):
            self.stop_reason = "stop"
        elif self.stats.generated_tokens == self._max_tokens:
            self.stop_reason = "length"
        elif len(self._history) == self._engine.context:
            self.stop_reason = "context"

    def _watch(self, _share: float) -> None:
        if self._must_stop():
            raise Cancelled

    def _must_stop(self) -> bool:
        cancelled = self._details.get("cancelled")
        return self._generator.running is not self.stats or bool(cancelled and cancelled())


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max()
    return shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))


def _restore(engine: Engine, tokens: Sequence[int]) -> int:
    """Keep as much of `tokens` in the KV cache as is there, and nothing else."""
    engine.truncate(common_prefix(engine.tokens, tokens))
    return len(engine.tokens)


def _feed(
    engine: Engine,
    tokens: Sequence[int],
    kept: int,
    logits: int,
    progress: Progress | None = None,
    cancelled: IsCancelled | None = None,
    pause: Pause | None = None,
) -> NDArray[np.float32]:
    """Run the tokens after the first `kept`, and return the last `logits` rows. It may raise Cancelled."""

    def watch(piece: range, share: float) -> None:
        if progress:
            progress(piece.start - kept + int(share * len(piece)), len(tokens) - kept)
        if cancelled and cancelled():
            raise Cancelled

    rows = np.empty((0, 0), np.float32)
    split = pause[0] if pause and kept < pause[0] < len(tokens) else kept
    cuts = [*range(kept, split, engine.batch), *range(split, len(tokens), engine.batch), len(tokens)]
    if len(cuts) > 2 and cuts[-2] > split and engine.batch > 2 * LEEWAY:
        cuts[-2] = min(cuts[-2], len(tokens) - LEEWAY)  # a recurrent state can take back only tokens of the last pass
    for start, end in pairwise(cuts):
        if pause and pause[0] == start:
            pause[1]()
        rows = engine.extend(tokens[start:end], logits * (end == len(tokens)), partial(watch, range(start, end)))
    engine.mark()  # the next prompt will probably part from this one near its end
    if progress:
        progress(len(tokens) - kept, len(tokens) - kept)
    return rows
