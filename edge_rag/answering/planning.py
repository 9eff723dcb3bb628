"""Decides how a message is answered: from the conversation, by a summary, from passages, or not at all."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

from edge_rag import prompt
from edge_rag.answering import deep, echo, excerpts, intent, summary
from edge_rag.answering.finder import Finder
from edge_rag.answering.results import Plan
from edge_rag.errors import InputError
from edge_rag.model import Model
from edge_rag.progress import Progress, ProgressCallback, counter
from edge_rag.recall import Basis, Cancelled
from edge_rag.runtime.sampling import Sampling
from edge_rag.streams import Generation

DECLINED = "I found no answer to that in the documents."
_NEAREST = 3


@dataclass(frozen=True)
class Request:
    question: str
    history: tuple[prompt.Turn, ...]
    deep: bool
    insist: bool
    max_tokens: int
    sampling: Sampling
    progress: ProgressCallback | None
    cancelled: Event
    basis: Basis  # the files that the history came from
    asked: tuple[prompt.Turn, ...] = ()  # the history, and the turns that are out of date without their answers

    def watch(self, event: Progress) -> None:
        """A progress callback that raises Cancelled once the request is."""
        if self.progress:
            self.progress(event)
        if self.cancelled.is_set():
            raise Cancelled

    def citing(self, sources: Iterable[str]) -> "Request":
        return replace(self, basis=self.basis.citing(sources))

    def run(
        self, model: Model, tokens: Sequence[int], max_tokens: int | None = None
    ) -> Generator[str, None, Generation]:
        limit = max_tokens or self.max_tokens
        reply = model._reply(tokens, limit, self.sampling, self.progress, self.cancelled, basis=self.basis)
        return echo.without(prompt.own_words(self.question), reply)


def plan_answer(request: Request, finder: Finder, model: Model, last_source: str | None) -> Plan:
    question, history = request.question, request.history
    if (bare := len(model._encode(prompt.messages(question, [""], ())))) >= model.context:
        raise model._too_long("question", bare)
    # Room is kept for the answer, though never more than a quarter of what the question leaves.
    limit = model.context - max(min(request.max_tokens, (model.context - bare) // 4), 1)

    def from_excerpts(chosen: Sequence[excerpts.Excerpt]) -> Plan:
        key = "" if intent.is_about_everything(question) else excerpts.key_sentences(chosen)
        fitted = prompt.fit(question, [one.text for one in chosen], history, model._encode, limit, key)
        if len(fitted.tokens) >= model.context:
            raise model._too_long("question", len(fitted.tokens))
        sources = tuple(one.hit for one in chosen[: fitted.passages])
        # The next prompt will hold this turn without its passages.
        lasting = len(prompt.known_start(fitted.turns, model._encode, model.context))
        asked = replace(request, basis=replace(request.basis, lasting=lasting, reply="dropped"))
        return Plan(asked.citing(hit.path for hit in sources).run(model, fitted.tokens), sources, fitted.notices)

    if not request.insist and intent.needs_no_documents(question, bool(history)):
        return from_excerpts(())
    if paths := summary.named_files(question, finder.files, last_source):
        # No later prompt begins as a part's does, so storing them would only push out what is of use.
        return _summary(replace(request, basis=replace(request.basis, worth_storing=False)), finder, model, paths)
    found = finder.find(question, request.asked, request.deep)
    trail = deep.search(finder, found, request.progress, request.cancelled) if request.deep else ()
    if not (request.insist or intent.is_about_everything(question) or found.answerable):
        reply = _said(DECLINED, model, request.cancelled)
        return Plan(reply, tuple(found.hits[:_NEAREST]), declined=True, trail=trail)
    if trail:
        return replace(from_excerpts([excerpts.whole(hit) for step in trail for hit in step.found]), trail=trail)

    def judge(texts: Sequence[str]) -> list[float] | None:
        return None if request.cancelled.is_set() else finder.relevances(found.query, texts)

    return from_excerpts(excerpts.choose(found.hits, judge))


def _summary(request: Request, finder: Finder, model: Model, paths: Sequence[str]) -> Plan:
    texts = [finder.library.text(path) for path in paths]
    if empty := [path for path, text in zip(paths, texts, strict=True) if not text.strip()]:
        raise InputError(f"{empty[0]} has no text to summarize. Name another file.")
    encode = partial(model._encode, may_think=False)  # reasoning would use up the few tokens of each part
    report = counter(request.progress, "summarize", "Summarizing", "parts")
    summarizer = summary.Summarizer(request.question, encode, partial(request.run, model), model.context, report)
    sources = tuple(passage for path in paths for passage in finder.library.passages(path))
    return Plan(summarizer.summarize(texts, request.max_tokens), sources)


def unstarted(model: Model) -> Generator[str, None, Generation]:
    yield from ()
    return model._unstarted()


def _said(text: str, model: Model, cancelled: Event) -> Generator[str, None, Generation]:
    if cancelled.is_set():
        return model._unstarted()
    yield text
    return replace(model._unstarted(), text=text, stop_reason="stop")
