"""An answer's sources, in each form that clients show: Markdown under it, annotations, and Open WebUI's events."""

import re
from dataclasses import asdict
from pathlib import PurePath

from edge_rag import Answer, Generation, Hit
from edge_rag.serving.refusals import Json

_RULE = "\n\n---\n\n"
_SOURCES, _READ, _NEAREST = "Sources:", "Passages read:", "Nearest passages:"
_FOOTER = re.compile(rf"\n---\r?\n\r?\n({_SOURCES}|{_READ}|{_NEAREST}|Note:)")
_QUOTED_CHARACTERS = 240
_MOST_UNCITED, _MOST_CITED = 8, 20


def footer(answer: Answer) -> str:
    lines: list[str] = []
    for hit, quotations in (listed := _listed(answer))[:_MOST_CITED]:
        quoted = " ".join(f"“{_literal(quotation, _QUOTED_CHARACTERS)}”" for quotation in quotations)
        lines.append(f"{len(lines) + 1}. {_literal(title(hit))}{': ' * bool(quoted)}{quoted}")
    is_cited = any(citation.source is not None for citation in answer.citations)
    parts = [_NEAREST if answer.declined else _SOURCES if is_cited else _READ, "\n".join(lines)] if lines else []
    if len(listed) > len(lines):
        parts.append(f"And {len(listed) - len(lines):,} more.")
    for citation in answer.citations:
        if not citation.supported:
            sentence = _literal(answer.text[citation.start : citation.end], _QUOTED_CHARACTERS)
            parts.append(f"Note: the sources do not support “{sentence}”")
    parts += [f"Note: {_literal(notice)}" for notice in answer.notices]
    return _RULE + "\n\n".join(parts) if parts else ""


def without_footer(text: str) -> str | None:
    """The answer in a reply that a client has sent back; None if it was declined."""
    if not (match := _FOOTER.search(text)):
        return text
    return None if match[1] == _NEAREST else text[: match.start()]


def annotations(reply: Generation) -> list[Json]:
    """A `url_citation`'s fields, for each sentence that a passage supports."""
    if not isinstance(reply, Answer):
        return []
    cited = [(each, reply.sources[each.source]) for each in reply.citations if each.source is not None]
    return [
        {"url": url(hit), "title": title(hit), "start_index": each.start, "end_index": each.end}
        for each, hit in cited
        if each.supported
    ]


def source_events(reply: Generation) -> list[Json]:
    """Open WebUI shows only the title of an annotation. It joins these passages to those with the same address."""
    if not isinstance(reply, Answer):
        return []
    cited = dict.fromkeys(each.source for each in reply.citations if each.supported)
    return [
        {
            "type": "source",
            "data": {
                "source": {"name": title(hit), "url": url(hit)},
                "document": [hit.text],
                "metadata": [{"source": url(hit), "name": title(hit)}],
            },
        }
        for hit in (reply.sources[index] for index in cited if index is not None)
    ]


def details(reply: Generation) -> Json:
    """The field that holds what OpenAI's have no place for."""
    found: Json = {"stop_reason": reply.stop_reason, "notices": reply.notices}
    if isinstance(reply, Answer):
        found["declined"] = reply.declined
        found |= {"sources": list(map(asdict, reply.sources)), "citations": list(map(asdict, reply.citations))}
    return {"edge_rag": found}


def title(hit: Hit) -> str:
    return ", ".join(filter(None, (hit.name, hit.location)))


def url(hit: Hit) -> str:
    path = PurePath(hit.path)
    return (path.as_uri() if path.is_absolute() else hit.path) + (f"#page={hit.page}" if hit.page else "")


def _listed(answer: Answer) -> list[tuple[Hit, list[str]]]:
    """The passages that are cited, each with its quotations; or if none is, those that were read."""
    quotations: dict[int, dict[str, None]] = {}
    for each in answer.citations:
        if each.source is not None:
            text = answer.sources[each.source].text
            quotations.setdefault(each.source, {})[text[each.source_start : each.source_end]] = None
    cited = [(answer.sources[index], list(quotations[index])) for index in sorted(quotations)]
    return cited or [(hit, []) for hit in answer.sources[:_MOST_UNCITED]]


def _literal(text: str, longest: int = 1000) -> str:
    """One line that Markdown shows as it is."""
    line = " ".join(text.split())
    line = line if len(line) <= longest else f"{line[: longest - 3]}..."
    return re.sub(r"[\\`*\[\]<~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[#>+-]", r"\\\g<0>", line)
