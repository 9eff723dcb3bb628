"""A reply's text as it is generated: its reasoning set apart, its stop strings, and whether it is in a loop."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from edge_rag.runtime.text import Tokenizer
from edge_rag.runtime.text.thinking import THINK, Marks

_LONGEST_PERIOD = 256  # tokens
_COPIES = 4
_LOOP_TOKENS = 128  # of exact repeats, at least
_DELIBERATE_TOKENS = 1024  # the same, where the repeats may be meant
_WORD = re.compile(r"[^\W\d_]+")


class Reply:
    """Pieces in, the answer's pieces out. Text that may turn out to be a mark or a stop string is held back.

    Only the block with which a reply opens is reasoning: later on, the same marks may be quoting a document.
    `thinking` says that the prompt opened the block, and None, for raw text, that there can be none. `on_reasoning`
    is given its pieces. All that comes from the mark `aside` on is kept out of the answer.
    """

    def __init__(
        self,
        stop: Sequence[str] = (),
        thinking: bool | None = None,
        aside: str = "",
        on_reasoning: Callable[[str], None] | None = None,
        marks: Marks = THINK,
    ) -> None:
        self.text = self.aside = ""
        self.is_thinking = bool(thinking)
        self.is_stopped = False  # by a stop string, which is left out
        self._stop = [each for each in (*stop, aside) if each]
        self._mark, self._on_reasoning = aside, on_reasoning
        self._told = 0  # characters of the reasoning
        self._marks, self._may_open = marks, thinking is not None
        self._thought = self._held = ""
        self._after_thought = False

    @property
    def reasoning(self) -> str:
        return self._thought.strip()

    def push(self, piece: str) -> str:
        if self.aside:
            self.aside += piece
            return ""
        self._held += piece
        if self._may_open:
            start, opening = self._held.lstrip(), self._marks.opening
            if start.startswith(opening):
                self.is_thinking, self._held = True, start.removeprefix(opening)
            elif opening.startswith(start):
                return ""
            self._may_open = False
        if self.is_thinking:
            self._thought, closing, self._held = (self._thought + self._held).partition(self._marks.closing)
            self.is_thinking, self._after_thought = not closing, True
            self._tell_reasoning()
        if self._after_thought and not self.text:
            self._held = self._held.lstrip()
        held = self._held
        if found := [held.index(stop) for stop in self._stop if stop in held]:
            self._held, rest = held[: min(found)], held[min(found) :]
            self.aside = rest if self._mark and rest.startswith(self._mark) else ""
            self.is_stopped = not self.aside
            return self.finish()
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stop))
        return self._release(next(starts, len(held)))

    def finish(self) -> str:
        return self._release(len(self._held))

    def _tell_reasoning(self) -> None:
        if self._on_reasoning:
            thought, closing = self._thought, self._marks.closing * self.is_thinking
            begun = max((count for count in range(len(closing)) if thought.endswith(closing[:count])), default=0)
            sure = thought[: len(thought) - begun].strip()
            if piece := sure[self._told :]:
                self._told = len(sure)
                self._on_reasoning(piece)

    def _release(self, count: int) -> str:
        piece, self._held = self._held[:count], self._held[count:]
        self.text += piece
        return piece


class LoopWatch:
    """Finds a run of tokens that repeats exactly, over and over. Rows that differ in anything are no loop.

    Far more repeats are allowed of a table's row, of text with no words, of what the prompt itself repeats, and of
    words that were `asked` for.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], asked: str) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._asked = set(_WORD.findall(asked.casefold()))
        self._periods = np.arange(1, _LONGEST_PERIOD + 1)
        self._least = np.maximum(_COPIES * self._periods, _LOOP_TOKENS)
        self._latest = np.full(_LONGEST_PERIOD, -1)  # the last token first
        self._spans = self._periods  # for each period, how many of the last tokens keep to it

    def sees_loop(self, token: int) -> bool:
        self._spans = np.where(self._latest == token, self._spans + 1, self._periods)
        self._latest = np.concatenate(([token], self._latest[:-1]))
        # Each span is judged only as it reaches a limit. A multiple of a period reaches its limit later.
        if (reached := np.flatnonzero(self._spans == self._least)).size and not self._is_deliberate(reached[0] + 1):
            return True
        return bool(self._spans.max() >= _DELIBERATE_TOKENS)

    def _is_deliberate(self, period: int) -> bool:
        # The shortest period that explains as much.
        period = 1 + int(np.argmax(self._spans >= self._spans[period - 1]))
        unit = self._tokenizer.decode(self._latest[:period][::-1].tolist())
        words = set(_WORD.findall((3 * unit).casefold())[1:-1])  # the cuts may be inside a word
        in_prompt = (2 * unit).strip() in self._tokenizer.decode(self._prompt)
        return "|" in unit or "\t" in unit or words <= self._asked or in_prompt
