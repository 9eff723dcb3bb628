"""Has the model read the chosen passages, and turns what comes of it into a plan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from edge_rag.answering import arithmetic, excerpts, intent, judge, prompt, series
from edge_rag.answering.attribution import Check, attribute
from edge_rag.answering.excerpts import Excerpt
from edge_rag.answering.request import Reply, Request
from edge_rag.answering.results import Citation, Computed, Plan
from edge_rag.results import Hit
from edge_rag.runtime import Cancelled, Generation, Message, Prompt, Session

DECLINED = "I found no answer to that in the documents."
_NEAREST = 3
_MOST_CHECKS = 5  # the model is asked about no later sentence of an answer


class Reading:
    def __init__(self, request: Request) -> None:
        self._request, self._session = request, request.session
        self._sentences = 0
        if (bare := self._count(prompt.messages(request.question, [_NOTHING], ()))) >= self._session.context:
            raise self._session.too_long("question", bare)
        # Room is kept for the answer, though never more than a quarter of what the question leaves.
        self._limit = self._session.context - max(min(request.max_tokens, (self._session.context - bare) // 4), 1)

    def plain(self, chosen: Sequence[Excerpt], key: str = "", older: Sequence[Hit] = ()) -> Plan:
        """The model answers, whatever the passages hold."""
        return self._answer(self._fitted(chosen, prompt.QUOTE, key), older)

    def judged(self, chosen: Sequence[Excerpt], key: str, hits: Sequence[Hit], older: Sequence[Hit]) -> Plan:
        """The model first says whether the passages hold the answer. The answer then costs only its instruction.

        If they do not, what is left of the budget goes to the other `hits`. Of those it must be sure, since a second
        try doubles the chances of a false Yes.
        """
        request = self._request
        calculates = intent.needs_arithmetic(request.question, " ".join(one.text for one in chosen))
        best = self._judged(chosen, calculates, key)
        if not best.answers:
            spent = request.count(excerpts.document_text(chosen) + request.question + prompt.JUDGE)
            if rest := excerpts.from_the_rest(hits, chosen, request.count, excerpts.budget(self._session) - spent):
                request.verify(one.hit.path for one in rest)
                best = again if (again := self._judged(rest, calculates)).is_sure else best
        if not (best.answers or request.insist):
            return self.declined(hits)
        if calculates and best.is_sure and (computed := arithmetic.compute(request, best.read)):
            return self.computed(replace(computed, notices=(*computed.notices, *best.read.notices)))
        return self._answer(best.read, older, partial(self._says, best.read) if best.is_sure else lambda *_: False)

    def _judged(self, chosen: Sequence[Excerpt], calculates: bool, key: str = "") -> judge.Judgement:
        matching = [one.hit for one in chosen if (one.hit.relevance or 0) > 0]
        may_disagree = len({hit.date for hit in matching if hit.is_date_stated}) > 1
        wording = prompt.ASSENT if intent.is_yes_or_no(self._request.question) else prompt.ANSWER
        read = self._fitted(
            chosen, f"{prompt.NEWEST} " * may_disagree + wording, key if matching and not may_disagree else ""
        )
        return judge.answers(self._request, read, calculates, bool(matching))

    def of_several(self, chosen: Sequence[Excerpt], documents: int, is_able: bool) -> Plan:
        """A list or a comparison."""
        fitted = self._fitted(chosen, prompt.COVER_ALL if is_able else prompt.QUOTE)
        plan = self._answer(fitted, (), partial(self._says, fitted) if is_able else None)
        read = len({(hit.path, hit.part) for hit in plan.sources})
        partly = [f"Only {read} of the {documents:,} documents that bear on this were read."] * (read < documents)
        return replace(plan, notices=(*partly, *plan.notices))

    def computed(self, computed: Computed) -> Plan:
        return Plan(self._said(computed.text), computed.sources, computed.notices, cite=lambda _: computed.citations())

    def declined(self, hits: Sequence[Hit]) -> Plan:
        return Plan(self._said(DECLINED), tuple(hits[:_NEAREST]), declined=True)

    def _count(self, messages: Sequence[Message]) -> int:
        return self._session.count(Prompt(messages))

    def _fitted(self, chosen: Sequence[Excerpt], instruction: str, key: str = "") -> prompt.Fitted:
        request = self._request
        fitted = prompt.fit(request.question, chosen, request.history, self._count, self._limit, instruction, key)
        if fitted.notices and (length := self._count(fitted.messages)) >= self._session.context:
            raise self._session.too_long("question", length)
        return fitted

    def _answer(self, fitted: prompt.Fitted, older: Sequence[Hit], check: Check | None = None) -> Plan:
        sources = tuple(one.hit for one in fitted.passages)

        def cite(reply: Generation) -> tuple[Citation, ...]:
            return attribute(reply.text, self._request.question, sources, check)

        def remarks(citations: Sequence[Citation]) -> list[str]:
            cited = ((sources[one.source], one) for one in citations if one.source is not None)
            return [*series.disagreements((hit.text[one.source_start : one.source_end] for hit, one in cited), older)]

        # The next prompt will hold this turn without its passages.
        labels = [label for label in map(excerpts.file_label, sources) if label]
        reply = self._request.run(Prompt(fitted.messages, store="history"), labels=labels)
        return Plan(reply, sources, fitted.notices, cite=cite, remarks=remarks)

    def _says(self, fitted: prompt.Fitted, sentence: str, is_quoted: bool) -> bool:
        """A sentence in the passages' own words is not put to the model, which agrees with nearly all of those."""
        self._sentences += 1
        with suppress(Cancelled):
            if not is_quoted and self._sentences <= _MOST_CHECKS and not self._request.cancelled.is_set():
                return judge.says(self._request, fitted, sentence, is_first=self._sentences == 1)
        return is_quoted

    def _said(self, text: str) -> Reply:
        """Its statistics are those of what the model wrote on the way."""
        nothing, steps = self._session.unstarted(), self._request.steps
        if self._request.cancelled.is_set():
            return nothing
        yield text
        stats = replace(
            (steps or [nothing])[-1].stats,
            first_token_s=0.0,
            prompt_tokens=sum(step.stats.prompt_tokens for step in steps),
            restored_tokens=sum(step.stats.restored_tokens for step in steps),
            generated_tokens=sum(step.stats.generated_tokens for step in steps),
        )
        return replace(nothing, text=text, stats=stats, stop_reason="stop")


_NOTHING = Excerpt(Hit("", None, None, "", 0), "")


def unstarted(session: Session) -> Reply:
    yield from ()
    return session.unstarted()
