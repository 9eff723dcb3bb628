"""Jupyter notebooks: cells and their text output."""

from collections.abc import Iterator
from typing import Any

from edge_rag.index.records import Locator
from edge_rag.readers import json_text
from edge_rag.readers.decoding import decode
from edge_rag.readers.formats import md
from edge_rag.readers.outline import HeadingPath
from edge_rag.readers.source import Section, Source, Unreadable


def read(source: Source) -> Iterator[Section]:
    if not (values := json_text.values(decode(source.whole()))):
        raise Unreadable("is damaged: it is not valid JSON")
    notebook = values[0]
    # Before version 4, cells were kept in worksheets.
    cells = [cell for sheet in notebook.get("worksheets") or [notebook] for cell in sheet["cells"]]
    path = HeadingPath()
    for number, cell in enumerate(cells, 1):
        text = _text(cell.get("source") or cell.get("input"))
        headings = list(md.headings(text)) if cell.get("cell_type") == "markdown" else []
        for _, _, level, heading in headings[:1]:
            path.enter(level, heading)
        text = "\n\n".join(filter(None, [md.without_pictures(text), *map(_output, cell.get("outputs", []))]))
        yield Section(text, Locator(headings=path.names, part=f"cell {number}"))
        for _, _, level, heading in headings[1:]:
            path.enter(level, heading)


def _output(output: dict[str, Any]) -> str:
    if "ename" in output:
        return f"{output['ename']}: {output.get('evalue', '')}"
    data = output.get("data", {})
    if any(kind.startswith("image/") for kind in data):
        return ""
    return _text(output.get("text") or data.get("text/markdown") or data.get("text/plain"))


def _text(lines: str | list[str] | None) -> str:
    return "".join(lines or "").strip("\n")
