"""One question, and the model's work for it."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from threading import Event

from edge_rag.answering import echo, prompt
from edge_rag.runtime import (
    Cancelled,
    Generation,
    GenerationOptions,
    Grammar,
    Message,
    Progress,
    ProgressCallback,
    Prompt,
    Session,
)
from edge_rag.streams import finished

Reply = Generator[str, None, Generation]


@dataclass(frozen=True)
class Request:
    """`verify` is given the documents that the model is about to read, and raises if one of them had changed."""

    session: Session
    question: str
    max_tokens: int
    options: GenerationOptions = field(default_factory=GenerationOptions)
    progress: ProgressCallback | None = None
    cancelled: Event = field(default_factory=Event)
    deep: bool = False
    insist: bool = False
    history: tuple[prompt.Turn, ...] = ()
    asked: tuple[prompt.Turn, ...] = ()  # the history, and the turns that are out of date without their answers
    origins: tuple[str, ...] = ()  # the files that the history came from, with which its stored KV must go
    verify: Callable[[Iterable[str]], None] = lambda paths: None
    steps: list[Generation] = field(default_factory=list)  # what `write` has given

    @property
    def model(self) -> tuple[str, str]:
        """What tells this model's replies from another's."""
        return self.session.setup.fingerprint, self.session.options.quantize

    def watch(self, event: Progress) -> None:
        """A progress callback that raises Cancelled once the request is."""
        if self.progress:
            self.progress(event)
        if self.cancelled.is_set():
            raise Cancelled

    def run(self, asked: Prompt, max_tokens: int | None = None, labels: Sequence[str] = ()) -> Reply:
        """A reply for the user. `labels` are the lines that head the prompt's passages, which have no place in it."""
        asked = replace(asked, sources=self.origins)
        options: GenerationOptions = {**self.options, "max_tokens": max_tokens or self.max_tokens}
        reply = self.session.run(asked, progress=self.progress, cancelled=self.cancelled, per_thread=True, **options)
        return echo.without((*prompt.own_words(self.question), *labels), reply)

    def count(self, text: str) -> int:
        return self.session.count(Prompt(text))

    def fits(self, messages: Sequence[Message], room: int = 0) -> bool:
        return self.session.count(self.step(messages)) + room < self.session.context

    def write(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        grammar: str | None = None,
        stop: Sequence[str] = (),
        opening: str = "",
    ) -> str:
        """The likeliest reply, for a program to read; or "" if it does not fit or does not end. `grammar` is Lark's."""
        if not self.fits(messages, max_tokens + len(opening)):
            return ""
        reply = self.session.run(
            replace(self.step(messages), opening=opening),
            stop=stop,
            grammar=Grammar(grammar) if grammar else None,
            progress=self.progress,
            cancelled=self.cancelled,
            max_tokens=max_tokens,
            temperature=0,
            repetition_penalty=1,
        )
        self.steps.append(written := finished(reply))
        if written.stop_reason == "cancelled":
            raise Cancelled
        return written.text.strip() if written.stop_reason == "stop" else ""

    def assent(self, messages: Sequence[Message]) -> float | None:
        """The log-odds that the model says Yes and not No, or None if the messages do not fit."""
        if not self.fits(messages, 1):
            return None
        yes, no = self.session.score(
            self.step(messages), ("Yes", "No"), progress=self.progress, cancelled=self.cancelled
        )
        return yes - no

    def chance(self, messages: Sequence[Message], opening: str, words: str) -> float:
        """The probability that a reply with this opening goes on with these words."""
        asked = replace(self.step(messages), opening=opening)
        return math.exp(self.session.score(asked, (words,), progress=self.progress, cancelled=self.cancelled)[0])

    def step(self, messages: Sequence[Message]) -> Prompt:
        """What comes before the last message is stored, as for a reply."""
        return Prompt(messages, think=False, store="history", sources=self.origins if messages[2:] else ())
