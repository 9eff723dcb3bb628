"""What `ask` prints around an answer: the trail of a deep search, the sources, and what they do not support."""

from typing import TYPE_CHECKING

from edge_rag.cli.output import say
from edge_rag.cli.summary import short

if TYPE_CHECKING:
    from edge_rag import Answer, Hit, SearchStep

_QUOTED_CHARACTERS = 240


def print_trail(trail: "tuple[SearchStep, ...]") -> None:
    for number, step in enumerate(trail, 1):
        say(f"Search {number}: {_one_line(step.query)}")
        for line in [*map(_place, step.found)] or ["nothing new"]:
            say(f"  {line}")
    if trail:
        say()


def print_sources(answer: "Answer") -> None:
    """The passages that are cited, each with its quotations; or if none is, those that were read."""
    if answer.declined:
        say("\nNearest passages:")
        for number, source in enumerate(answer.sources, 1):
            say(f"  [{number}] {_place(source)}\n      {_one_line(source.text)}")
        say("\nAdd --insist to ask the model anyway.")
        return
    quotations: dict[int, dict[str, list[int]]] = {}
    for number, citation in enumerate(answer.citations, 1):
        if citation.source is not None:
            quotation = answer.sources[citation.source].text[citation.source_start : citation.source_end]
            quotations.setdefault(citation.source, {}).setdefault(quotation, []).append(number)
    if answer.sources:
        say("\nSources:")
    for index in sorted(quotations) or range(min(len(answer.sources), 8)):
        say(f"  [{index + 1}] {_place(answer.sources[index])}")
        for quotation, numbers in quotations.get(index, {}).items():
            which = f" (sentence {', '.join(map(str, numbers))})" if len(answer.citations) > 1 else ""
            say(f'      "{_one_line(quotation)}"{which}')
    if unsupported := [citation for citation in answer.citations if not citation.supported]:
        say("\nNot supported by the sources:")
        for citation in unsupported:
            say(f'  "{_one_line(answer.text[citation.start : citation.end])}"')


def _place(hit: "Hit") -> str:
    return ", ".join(filter(None, (short(hit.path), hit.location)))


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _QUOTED_CHARACTERS else f"{line[: _QUOTED_CHARACTERS - 3]}..."
