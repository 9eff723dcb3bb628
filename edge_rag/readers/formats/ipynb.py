"""Jupyter notebooks: cells and their text output."""

from collections.abc import Iterator
from typing import Any

from edge_rag.index.records import Locator
from edge_rag.readers import json_text
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import Block, Verbatim
from edge_rag.readers.formats import md
from edge_rag.readers.source import Source, Unreadable


def read(source: Source) -> Iterator[Block]:
    if not (values := json_text.values(decode(source.whole()))):
        raise Unreadable("is damaged: it is not valid JSON")
    notebook = values[0]
    # Before version 4, cells were kept in worksheets.
    cells = [cell for sheet in notebook.get("worksheets") or [notebook] for cell in sheet["cells"]]
    for number, cell in enumerate(cells, 1):
        yield from _cell(cell, Locator(part=f"cell {number}"))


def _cell(cell: dict[str, Any], place: Locator) -> Iterator[Block]:
    text = "".join(md.without_pictures([_text(cell.get("source") or cell.get("input"))]))
    if cell.get("cell_type") == "markdown":
        yield from md.blocks(text, lambda _: place)
    else:
        yield Verbatim(text, place)
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if "ename" in output:
            yield Verbatim(f"{output['ename']}: {output.get('evalue', '')}", place)
        elif not any(kind.startswith("image/") for kind in data):
            yield Verbatim(_text(output.get("text") or data.get("text/markdown") or data.get("text/plain")), place)


def _text(lines: str | list[str] | None) -> str:
    return "".join(lines or "").strip("\n")
