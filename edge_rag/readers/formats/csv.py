"""Tables in text, with any usual separator."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from edge_rag.index.records import Locator
from edge_rag.readers import limits
from edge_rag.readers.decoding import open_text
from edge_rag.readers.document import Block, Table
from edge_rag.readers.source import Source, check_text

# In order of preference: a comma is the likeliest to be part of a cell.
_SEPARATORS = "\t;|,"
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.I)
_SAMPLE_CHARACTERS = 1 << 16


def read(source: Source) -> Iterator[Block]:
    csv.field_size_limit(limits.PIECE_BYTES)
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        sample = text.readlines(_SAMPLE_CHARACTERS)
        if declared := _DECLARATION.fullmatch("".join(sample[:1])):
            separator, sample = declared[1], sample[1:]
        else:
            separator = max(_SEPARATORS, key=lambda candidate: _evenness(sample, candidate))
        yield Table(_rows(chain(sample, text), separator), place=Locator(row=1))


def _evenness(lines: list[str], separator: str) -> float:
    """The share of rows which have the commonest number of cells above one."""
    widths = [len(row) for row in _rows(lines, separator) if any(row)]
    several = Counter(width for width in widths if width > 1)
    if several.total() < min(2, len(widths)) or not several:
        return 0  # One column, with punctuation in one of its cells.
    share = max(several.values()) / len(widths)
    # Exporters may leave out empty cells at the end, and tabs seldom occur within a cell.
    return several.total() / len(widths) if separator == "\t" else share


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Quoted cells may span lines, but a stray quotation mark must not swallow the rows after it."""
    pending = iter(lines)
    taken: list[str] = []
    again: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.pop() if again else next(pending, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for row in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                taken.clear()
                yield row
            return
        except csv.Error:
            if taken[0].count('"') % 2:
                yield taken[0].split(separator)
            else:
                yield next(csv.reader(taken[:1], delimiter=separator, skipinitialspace=True))
            again += reversed(taken[1:])
            taken.clear()
