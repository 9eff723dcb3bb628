"""What changed between two versions of a document, found by comparing their sentences. No model is needed."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import zip_longest

from edge_rag.answering import intent
from edge_rag.answering.results import Computed, Line
from edge_rag.answering.series import Member
from edge_rag.answering.words import sentences, stems
from edge_rag.library import Library
from edge_rag.results import Hit

_MOST_SHOWN = 40
_MOST_SENTENCES = 5_000  # comparing can take time in the square of their number


def are_asked(question: str, versions: Sequence[Member]) -> bool:
    """Whether the question only names the documents. One about a part of them is for the model."""
    known = stems(" ".join(f"{member[0].name} {member[0].title}" for member in versions))
    return all(stem in known or intent.marks_a_version(stem) for stem in intent.topic(question))


def between(library: Library, older: Hit, newer: Hit) -> Computed | None:
    old, new = _sentences(library, older.path), _sentences(library, newer.path)
    if max(len(old), len(new)) > _MOST_SENTENCES:
        return None
    changed: list[Line] = []
    matcher = SequenceMatcher(None, [line.text for line in old], [line.text for line in new])
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        for was, now in zip_longest(old[old_start:old_end], new[start:end]) if kind != "equal" else ():
            if was and now:
                changed.append(replace(now, text=f"- {now.text} (Was: {was.text})"))
            else:
                changed.append(replace(now or was, text=f"- {'Added' if now else 'Removed'}: {(now or was).text}"))
    shown, names = changed[:_MOST_SHOWN], f"from {older.name} to {newer.name}"
    heading = Line(f"What changed {names}:" if changed else f"Nothing changed {names}.")
    notices = (f"Only the first {_MOST_SHOWN} of {len(changed):,} changes are shown.",) * (len(changed) > len(shown))
    sources = tuple(dict.fromkeys((*(line.source for line in shown if line.source), newer, older)))
    return Computed((heading, *shown), sources, notices)


def _sentences(library: Library, path: str) -> list[Line]:
    """Each once, though passages overlap."""
    lines, end = [], 0
    for hit in library.passages(path):
        spans = (span for span in sentences(hit.text) if hit.start + span[0] >= end)
        lines += [Line(" ".join(hit.text[slice(*span)].split()), hit, span) for span in spans]
        end = hit.end
    return lines
