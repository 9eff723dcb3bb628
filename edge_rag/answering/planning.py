"""Decides how a message is answered: from the conversation, by a summary, from passages, or not at all."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from threading import Event

from edge_rag.answering import deep, echo, excerpts, intent, prompt, summary
from edge_rag.answering.finder import Finder
from edge_rag.answering.results import Plan
from edge_rag.errors import InputError
from edge_rag.runtime import (
    Cancelled,
    Generation,
    GenerationOptions,
    Message,
    Progress,
    ProgressCallback,
    Prompt,
    Session,
    counter,
)

DECLINED = "I found no answer to that in the documents."
_NEAREST = 3
_MOST_SUMMARIZED = 5_000_000  # characters, which are held in memory; two cores would need hours for them


@dataclass(frozen=True)
class Request:
    question: str
    history: tuple[prompt.Turn, ...]
    deep: bool
    insist: bool
    max_tokens: int
    options: GenerationOptions
    progress: ProgressCallback | None
    cancelled: Event
    origins: tuple[str, ...] = ()  # the files that the history came from, with which its stored KV must go
    asked: tuple[prompt.Turn, ...] = ()  # the history, and the turns that are out of date without their answers

    def watch(self, event: Progress) -> None:
        """A progress callback that raises Cancelled once the request is."""
        if self.progress:
            self.progress(event)
        if self.cancelled.is_set():
            raise Cancelled

    def run(
        self, session: Session, asked: Prompt, max_tokens: int | None = None, labels: Sequence[str] = ()
    ) -> Generator[str, None, Generation]:
        """`labels` are the lines that head the prompt's passages, which have no place in an answer."""
        asked = replace(asked, sources=self.origins)
        options: GenerationOptions = {**self.options, "max_tokens": max_tokens or self.max_tokens}
        reply = session.run(asked, progress=self.progress, cancelled=self.cancelled, per_thread=True, **options)
        return echo.without((*prompt.own_words(self.question), *labels), reply)


def plan_answer(request: Request, finder: Finder, session: Session, last_source: str | None) -> Plan:
    question, history = request.question, request.history

    def count(messages: Sequence[Message]) -> int:
        return session.count(Prompt(messages))

    if (bare := count(prompt.messages(question, [""], ()))) >= session.context:
        raise session.too_long("question", bare)
    # Room is kept for the answer, though never more than a quarter of what the question leaves.
    limit = session.context - max(min(request.max_tokens, (session.context - bare) // 4), 1)

    def from_excerpts(chosen: Sequence[excerpts.Excerpt]) -> Plan:
        key = "" if intent.is_about_everything(question) else excerpts.key_sentences(chosen)
        fitted = prompt.fit(question, [one.text for one in chosen], history, count, limit, key)
        if fitted.notices and (length := count(fitted.messages)) >= session.context:
            raise session.too_long("question", length)
        sources = tuple(one.hit for one in chosen[: fitted.passages])
        # The next prompt will hold this turn without its passages.
        labels = [label for label in map(excerpts.file_label, sources) if label]
        reply = request.run(session, Prompt(fitted.messages, store="history"), labels=labels)
        return Plan(reply, sources, fitted.notices)

    if not request.insist and intent.needs_no_documents(question, bool(history)):
        return from_excerpts(())
    if paths := summary.named_files(question, finder.files, last_source):
        return _summary(request, finder, session, paths)
    found = finder.find(question, request.asked, request.deep)
    trail = deep.search(finder, found, request.progress, request.cancelled) if request.deep else ()
    if not (request.insist or intent.is_about_everything(question) or found.answerable):
        reply = _said(DECLINED, session, request.cancelled)
        return Plan(reply, tuple(found.hits[:_NEAREST]), declined=True, trail=trail)
    if trail:
        return replace(from_excerpts([excerpts.whole(hit) for step in trail for hit in step.found]), trail=trail)

    def judge(texts: Sequence[str]) -> list[float] | None:
        return None if request.cancelled.is_set() else finder.relevances(found.query, texts)

    return from_excerpts(excerpts.choose(found.hits, judge))


def _summary(request: Request, finder: Finder, session: Session, paths: Sequence[str]) -> Plan:
    texts: list[str] = []
    room = _MOST_SUMMARIZED
    for path in paths:
        texts.append(finder.library.text(path, 0, room + 1))
        if (room := room - len(texts[-1])) < 0:
            raise InputError(
                f"{path} takes the summary past the limit of {_MOST_SUMMARIZED:,} characters. "
                "Ask a question about it instead."
            )
    if empty := [path for path, text in zip(paths, texts, strict=True) if not text.strip()]:
        raise InputError(f"{empty[0]} has no text to summarize. Name another file.")

    def asked(messages: Sequence[Message]) -> Prompt:
        return Prompt(messages, think=False, store="history")  # reasoning would use up the few tokens of each part

    summarizer = summary.Summarizer(
        request.question,
        lambda messages: session.count(asked(messages)),
        lambda messages, max_tokens: request.run(session, asked(messages), max_tokens),
        session.context,
        counter(request.progress, "summarize", "Summarizing", "parts"),
    )
    sources = tuple(passage for path in paths for passage in finder.library.passages(path))
    return Plan(summarizer.summarize(texts, request.max_tokens), sources)


def unstarted(session: Session) -> Generator[str, None, Generation]:
    yield from ()
    return session.unstarted()


def _said(text: str, session: Session, cancelled: Event) -> Generator[str, None, Generation]:
    if cancelled.is_set():
        return session.unstarted()
    yield text
    return replace(session.unstarted(), text=text, stop_reason="stop")
