"""Documents of one kind, such as monthly bills or versions of a policy, and which of them a question means."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from edge_rag.answering import intent, periods
from edge_rag.answering.finder import Finder, Found
from edge_rag.answering.periods import Period
from edge_rag.answering.words import FIGURE, figures, names, sentences, stems, value_of, wording
from edge_rag.index import dates
from edge_rag.results import Hit

MOST_PASSAGES = 300
# Shares of their words that two passages have in common, figures apart.
_ALIKE, _SAME = 0.5, 0.75

Key = tuple[str, str | None, str | None]
Member = list[Hit]  # the passages that were found in one document, best first


def members(
    finder: Finder, found: Found, with_named: bool = False, with_renamed: bool = False
) -> tuple[list[Member], bool]:
    """The documents with a passage like the best one, oldest first; and whether the search may have missed some.

    `with_named` adds those that the question names with it, and `with_renamed` those of like file names.
    """
    best, wide = found.hits[0], finder.search(found.query, MOST_PASSAGES, rerank=False)
    documents: dict[Key, dict[int, Hit]] = {}
    for hit in (*found.hits, *wide):
        documents.setdefault(_document(hit), {}).setdefault(hit.start, hit)
    for path in {path for hit in (best, *wide) if hit.copies and is_alike(best, hit) for path in _redated(hit)}:
        for hit in finder.library.search(found.query, 1, paths=[path]):
            documents.setdefault(_document(hit), {}).setdefault(hit.start, hit)
    series = []
    for passages in documents.values():
        ranked = sorted(passages.values(), key=lambda hit: not is_alike(best, hit))
        is_named = with_named and best.is_named and ranked[0].is_named
        if is_alike(best, ranked[0]) or is_named or (with_renamed and _is_renamed(best, ranked[0])):
            series.append(ranked)
    is_cut = len(wide) == MOST_PASSAGES and is_alike(best, wide[-1])
    return sorted(series, key=lambda member: _age(member[0])), is_cut


def anchored(found: Found) -> Found:
    """If the best passage is the odd one among files named alike, one of the others leads in its place."""
    for hit in found.hits:
        if _is_renamed(found.hits[0], hit) and has_series(led := replace(found, hits=[hit, *found.hits])):
            return led
    return found


def has_series(found: Found) -> bool:
    best = found.hits[0]
    return bool(_redated(best)) or any(_document(hit) != _document(best) and is_alike(best, hit) for hit in found.hits)


def _redated(hit: Hit) -> list[str]:
    """The copies of a passage in files named for other dates, as two months' bills for the same sum are."""
    return [path for path in hit.copies if dates.named(path) not in (None, dates.named(hit.path))]


def _age(hit: Hit) -> tuple[object, ...]:
    """Without stated dates: by marks such as "old", then by the numbers in its name, then by the file's time."""
    name = os.path.basename(hit.path).lower()
    mark = any(word in name for word in ("final", "new", "updated")) - any(word in name for word in ("old", "draft"))
    return date_of(hit) * hit.is_date_stated, mark, [*map(value_of, FIGURE.findall(name))], date_of(hit)


def is_alike(one: Hit, other: Hit) -> bool:
    return _likeness(one.text, other.text) >= _ALIKE


def date_of(hit: Hit) -> str:
    """The date in a name counts for more than a stated one: the bill for March is dated in April."""
    named = None if hit.part else dates.named(hit.name)
    return named if named and not str(hit.date).startswith(named) and "-" in named else hit.date or ""


def within(period: Period, series: Sequence[Member]) -> list[Member]:
    def holds(hit: Hit) -> bool:
        year, month, *_ = (*map(int, filter(None, date_of(hit).split("-"))), 0, 0)
        return hit.is_date_stated and period.holds(year, month)

    return [member for member in series if holds(member[0])]


def with_its_names(question: str, series: Sequence[Member]) -> list[Member]:
    """Without those that lack a name or a file's name that the question has, and that another of them has."""
    asked = {stem for stem in intent.topic(question) if not (dates.month_of(stem) or stem.isdecimal())}
    held = [
        asked & stems(" ".join((one[0].name, *(" ".join(names(f"in {hit.text}")) for hit in one)))) for one in series
    ]
    return [member for member, own in zip(series, held, strict=True) if not any(own < other for other in held)]


def are_versions(series: Sequence[Member]) -> bool:
    """Whether their names mark them as states of one document, whose figures must not be added up."""
    marked = sum(intent.marks_a_version(member[0].name) for member in series)
    return 2 * marked >= len(series) and all(_is_renamed(one[0], other[0]) for one, other in pairwise(series))


def narrowed(finder: Finder, found: Found) -> tuple[list[Hit], list[Hit]]:
    """The hits to read, without the look-alikes that the question does not mean; and the older versions left out."""
    wants_newest = "newest" in intent.operations(found.query)
    if not (has_series(found) or (wants_newest and found.hits[0].is_named)):
        return found.hits, []
    series, _ = members(finder, found, with_named=wants_newest)
    period = periods.named_in(found.query)
    meant = with_its_names(found.query, (period and within(period, series)) or series)
    dated, older = [member for member in meant if member[0].is_date_stated], []
    if wants_newest and dated:
        meant = [member for member in dated if date_of(member[0]) == date_of(dated[-1][0])]
    elif dated:
        older = [member for member in dated if _supersedes(dated[-1][0], member[0], found.query)]
        meant = [member for member in meant if member not in older]
    kept, unmeant = _documents(meant), _documents(series) - _documents(meant)
    hits = [hit for hit in found.hits if _document(hit) not in unmeant]
    if _document(found.hits[0]) in unmeant:
        leading = [hit for hit in hits if _document(hit) in kept] or meant[-1]
        hits = [*leading, *(hit for hit in hits if hit not in leading)]
    return hits, [member[0] for member in reversed(older)]


def disagreements(quoted: Iterable[str], older: Sequence[Hit]) -> Iterator[str]:
    """What the version before says in place of each quoted sentence, where its figures differ."""
    for hit in older[:1]:
        others = [hit.text[start:end] for start, end in sentences(hit.text)]
        for sentence in dict.fromkeys(text[start:end] for text in quoted for start, end in sentences(text)):
            closest = max(others, key=lambda other: _likeness(sentence, other))
            if _likeness(sentence, closest) >= _ALIKE and figures(closest) != figures(sentence):
                yield f'The older {hit.name}, of {date_of(hit)}, says: "{" ".join(closest.split())}"'


def _supersedes(newer: Hit, older: Hit, question: str) -> bool:
    """Only if the question has nothing that points to the older one."""
    if date_of(older) >= date_of(newer) or _likeness(newer.text, older.text) < _SAME or not _is_renamed(newer, older):
        return False
    return stems(question) & stems(f"{older.name} {older.text}") <= stems(f"{newer.name} {newer.text}")


def _is_renamed(one: Hit, other: Hit) -> bool:
    """Whether their files' names differ only in figures, months and marks such as "final"."""

    def words(hit: Hit) -> set[str]:
        letters = "".join(each if each.isalpha() else " " for each in os.path.splitext(hit.name)[0].rpartition("/")[2])
        return {word for word in letters.lower().split() if not (intent.marks_a_version(word) or dates.month_of(word))}

    own = words(one) - {"v"}
    return own == words(other) - {"v"} and bool(own or os.path.dirname(one.path) == os.path.dirname(other.path))


def _likeness(one: str, other: str) -> float:
    first, second = set(wording(one)), set(wording(other))
    return len(first & second) / max(len(first | second), 1) if first or second else float(one == other)


def _document(hit: Hit) -> Key:
    """A message in a mailbox, a record or a file in an archive is a document too."""
    return hit.path, hit.part, hit.id


def _documents(series: Iterable[Member]) -> set[Key]:
    return {_document(member[0]) for member in series}
