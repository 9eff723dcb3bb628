"""Answers across a series of documents: the model takes a figure from each, and Python computes with them."""

import calendar
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import fsum

from edge_rag.answering import amounts, changes, intent, judge, periods, series, values
from edge_rag.answering.amounts import CURRENCIES
from edge_rag.answering.finder import Finder, Found
from edge_rag.answering.request import Request
from edge_rag.answering.results import Computed, Line
from edge_rag.answering.series import Member
from edge_rag.answering.words import FIGURE, figures, is_year, months, sentences, stems, wording
from edge_rag.index import dates
from edge_rag.results import Hit
from edge_rag.runtime import counter

_CREDITS = ("credit note", "credit memo", "refund", "gutschrift")
_PASSAGES = 2  # of each document
_ASK = (
    'I am making a table with one figure from each file, to answer "{}"\n'
    "Give the figure for this file alone, with its unit."
)


# What any question about amounts may say, though the documents do not.
_GENERAL = stems(
    "spend spent pay paid cost charge charged earn earned owe use used get got receive received amount money bill "
    "expensive month year quarter period time file document since until excluding except far"
)


@dataclass(frozen=True)
class Job:
    operation: intent.Operation | None  # None where something is asked of them all that cannot be computed
    members: list[Member]
    doubts: Sequence[str] = ()
    strange: str = ""  # the question's words that none of them has


def job_for(finder: Finder, found: Found, question: str) -> Job | None:
    """None unless the question asks for something of several documents that are alike, or named together."""
    asked = intent.operations(question)
    if not (asked or intent.asks_for_an_amount(question)):
        return None
    found = series.anchored(found)
    best, widens = found.hits[0], not asked.keys().isdisjoint(("compare", "list", "calculate"))
    if not (series.has_series(found) or (best.is_named and (widens or "count" in asked))):
        return None
    if best.row is not None and not widens:
        return None
    every, is_cut = series.members(finder, found, widens or "count" in asked, with_renamed="list" not in asked)
    period = periods.named_in(found.query)
    in_period = series.within(period, every) if period else every
    members = series.with_its_names(found.query, in_period)
    if "compare" in asked and not members[1:]:
        members = in_period or every
    if "compare" in asked and members[1:] and series.are_versions(members) and changes.are_asked(question, members):
        return Job("compare", members[-2:])
    doubts = [f"Only the best {series.MOST_PASSAGES} passages were looked at. Choose fewer sources."] * is_cut
    if period:
        doubts += ["The period was taken in whole months, or not understood. Check the list."] * (not period.is_exact)
        undated = (member for member in series.with_its_names(found.query, every) if not member[0].is_date_stated)
        doubts += _left_out(undated, "states no date")
    if "count" in asked and _are_counted(question, asked["count"], members):
        return _conditioned(found.query, "count", members, doubts)
    alike = [member for member in members if series.is_alike(best, member[0])]
    if (operation := _operation(question, alike, period)) and alike[1:]:
        doubts += _left_out((member for member in members if member not in alike), "is worded otherwise")
        return _conditioned(found.query, operation, alike, doubts)
    return Job("list", members) if widens and members[1:] else None


def _left_out(members: Iterable[Member], reason: str) -> list[str]:
    names = [member[0].name for member in members]
    return (
        [f"{names[0]} {reason}, and was left out{f', like {len(names) - 1:,} more' * bool(names[1:])}."]
        if names
        else []
    )


def _conditioned(question: str, operation: intent.Operation, members: list[Member], doubts: list[str]) -> Job:
    """Only names, words and periods can choose documents. A bound or a rank cannot, so then nothing is computed."""
    undated = " ".join(
        word for word in question.split() if not (months(f"in {word}") or (word[:1] in "Qq" and word[1:2].isdigit()))
    )
    has_bound = any(not is_year(figure) for figure in figures(undated)) and not periods.named_in(question)
    if has_bound or not CURRENCIES.isdisjoint(question) or {"second", "third"} & set(question.lower().split()):
        return Job(None, members)
    subject = {stem for stem in intent.topic(undated) - _GENERAL if not stem.isdecimal()}
    held = [subject & stems(" ".join((one[0].name, one[0].title, *(hit.text for hit in one)))) for one in members]
    lacking = [member for member, own in zip(members, held, strict=True) if any(own < other for other in held)]
    kept = [member for member in members if member not in lacking]
    doubts = [*doubts, *_left_out(lacking, "lacks a word of the question")]
    named = [dates.named(member[0].name) for member in kept]
    if operation in ("sum", "average") and all(named) and len(set(named)) < len(named):
        doubts.append("Two of the files are named for the same date. One may replace the other.")
    strange = subject.difference(*held)
    return Job(
        operation, kept, doubts, " ".join(word for word in undated.strip("?. ").split() if stems(word) & strange)
    )


def _are_counted(question: str, cue: str, members: Sequence[Member]) -> bool:
    """Whether what follows "how many" is the documents' own kind, which their names or their headings give."""
    following = stems(" ".join(question.lower().partition(cue)[2].split()[:2]))

    def kinds(hit: Hit) -> set[str]:
        headings = (line for line in hit.text.split("\n\n")[:2] if len(line.split()) <= 3)
        return following & stems(" ".join((hit.name, hit.title, *headings)))

    shared = set.intersection(*(kinds(member[0]) for member in members)) if members[1:] else set()
    return any(f"{stem}s" in question.lower() or f"{stem}es" in question.lower() for stem in shared)


def _operation(question: str, alike: Sequence[Member], period: periods.Period | None) -> intent.Operation | None:
    """ "The total on the invoice" is one figure, so that word alone adds nothing up. "In total" does."""
    asked = intent.operations(question)
    if "compare" in asked or "newest" in asked or series.are_versions(alike):
        return None
    if "average" in asked or "calculate" in asked:
        return None if "calculate" in asked else "average"
    if extreme := next((operation for operation in asked if operation in ("highest", "lowest")), None):
        return extreme
    spans_months = len({series.date_of(member[0])[:7] for member in alike}) > 1
    is_of_a_period = period and spans_months and not period.is_one_month and (period.is_exact or months(question))
    is_amount = "total" in asked or intent.asks_for_an_amount(question)
    return "sum" if "sum" in asked or (is_of_a_period and is_amount) else None


def compute(request: Request, job: Job, question: str) -> Computed | None:
    """None if fewer than two of the documents state the figure."""
    hits = tuple(member[0] for member in job.members)
    notices = [*job.doubts, *[f'None of these documents says "{job.strange}".'] * bool(job.strange)]
    if not job.operation or (job.strange and not judge.is_about(request, hits[0], job.strange)):
        return None
    if job.operation == "count":
        listed = [Line(f"- {hit.name}", hit, sentences(hit.text)[0]) for hit in hits]
        result = replace(listed[0], text=f"{len(hits)}, counting these documents:")
        return Computed((result, *listed), hits, tuple(notices), not notices)
    taken: list[values.Value] = []
    report = counter(request.watch, "values", "Reading each document", "documents")
    ask = _ASK.format(question)
    for done, member in enumerate(job.members):
        report(done, len(hits))
        some = member[:_PASSAGES]
        if value := _in_the_usual_place(some, taken) or values.take(request, some, ask, values.as_figure, True):
            taken.append(value)
        else:
            notices.append(f"No figure was found in {member[0].name}, so it is left out.")
    report(len(hits), len(hits))
    if not taken[1:]:
        return None
    taken = [values.Value(one.hit, *amounts.in_full(one.hit.text, one.start, one.end)) for one in taken]
    credits = [one.hit.name for one in taken if any(word in one.hit.text[:100].lower() for word in _CREDITS)]
    notices += [f"{name} may be a credit, but its figure was taken as it is written." for name in credits]
    mixed = len(amounts.units_of(value.text for value in taken)) > 1
    notices += ["The figures have different units, and were not converted."] * mixed
    first, *lines = (Line(f"- {value.hit.name}: {value.text}", value.hit, _line_of(value)) for value in taken)
    result = Line(_result(job.operation, taken), first.source, first.span)
    return Computed((result, first, *lines), tuple(value.hit for value in taken), tuple(notices), not notices)


def _in_the_usual_place(passages: Sequence[Hit], taken: Sequence[values.Value]) -> values.Value | None:
    """Once two documents have had their figure at one place in like lines, the model need not read another such."""

    def places(hit: Hit) -> Iterator[tuple[tuple[object, ...], values.Value]]:
        for start, end in sentences(hit.text):
            words, figures = wording(hit.text[start:end]), [*FIGURE.finditer(hit.text, start, end)]
            for number, figure in enumerate(figures if words else ()):
                yield (number, len(figures), *words), values.Value(hit, *values.with_signs(hit.text, figure))

    latest = [place for value in taken[-2:] for place, other in places(value.hit) if other == value]
    if len(latest) != 2 or latest[0] != latest[1]:
        return None
    same = [value for hit in passages for place, value in places(hit) if place == latest[0]]
    return same[0] if len(same) == 1 else None


def _result(operation: intent.Operation, taken: Sequence[values.Value]) -> str:
    numbers, texts = [amounts.value(value.text) for value in taken], [value.text for value in taken]
    if operation in ("sum", "average"):
        figure = amounts.written(fsum(numbers) / (len(taken) if operation == "average" else 1), texts)
        return f"{figure}, the {operation} of these {len(taken)}:"
    extreme = (max if operation == "highest" else min)(numbers)
    winners = [value for value, number in zip(taken, numbers, strict=True) if number == extreme]
    word = operation if taken[2:] else operation.replace("est", "er")
    places = " and ".join(_called(value.hit, [other.hit for other in taken]) for value in winners)
    return f"It was {word} in {places}, at {winners[0].text}:"


def _called(hit: Hit, all_hits: Sequence[Hit]) -> str:
    """By its month, if each of them has its own."""
    own = [series.date_of(one)[:7] for one in all_hits if one.is_date_stated and "-" in series.date_of(one)]
    if len(set(own)) < len(all_hits):
        return hit.name
    year, month = series.date_of(hit).split("-")[:2]
    return f"{calendar.month_name[int(month)]} {year}"


def _line_of(value: values.Value) -> tuple[int, int]:
    return next(span for span in sentences(value.hit.text) if span[1] > value.start)
