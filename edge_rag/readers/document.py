"""The model of a document: the blocks that every reader yields, in reading order.

A reader finds structure, and decides nothing about wording: `wording` and `tables` turn blocks into the stored text.
A block's `place` gives its page, slide, sheet or line. Its headings are left empty, since `Heading` blocks set them.
"""

import datetime
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from edge_rag.index.records import Locator

NOWHERE = Locator()
_PROGRAM_TITLE = re.compile(r"\.[a-z]{2,4}$|^Microsoft \w+ - |^(untitled|document|word document)\W*\d*$", re.I)

Value: TypeAlias = bool | int | float | datetime.date | datetime.time | datetime.timedelta


@dataclass(frozen=True, slots=True)
class About:
    """The title and date that a document gives itself. The title holds for the blocks that follow.

    `date` is one that a person would go by, such as a mail's or that of front matter. When a program created or saved
    the file is not one, since copies and templates inherit that.
    """

    title: str = ""
    date: datetime.date | None = None


@dataclass(frozen=True, slots=True)
class Heading:
    """`level` counts from 1. One that is not `printed`, such as a bookmark, names the text below but is not in it.

    A format that is kept as written gives the heading's `markup`, which is stored in place of the text.
    """

    text: str
    level: int = 1
    place: Locator = NOWHERE
    printed: bool = True
    markup: str = ""


@dataclass(frozen=True, slots=True)
class Paragraph:
    """Running text, in which a line break is one that the writer made.

    A paragraph that crosses pages is one block, placed on its first page. `turns` holds the offset in `text` at which
    each later page begins, with that page's number.
    """

    text: str
    place: Locator = NOWHERE
    turns: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, slots=True)
class Item:
    """An item of a list, or a numbered clause. `label` is its number as shown, such as "3.1" or "(b)"; "" is a bullet.

    `depth` counts from 0, and `turns` is as in a paragraph.
    """

    text: str
    label: str = ""
    depth: int = 0
    place: Locator = NOWHERE
    turns: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, slots=True)
class Field:
    """A label and its value, as in a form or a mail's header. A box that can be ticked has a boolean."""

    label: str
    value: str | bool
    place: Locator = NOWHERE


@dataclass(frozen=True, slots=True)
class Note:
    """An aside to the block before it. `kind` is a word or two, such as "footnote", "comment" or "speaker notes"."""

    text: str
    kind: str = "note"
    place: Locator = NOWHERE


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Text that is stored as written, such as source code. It may be a piece of any length.

    With a `line` in its place, it follows the piece before it directly, so the pieces keep their own line breaks.
    """

    text: str
    place: Locator = NOWHERE


@dataclass(frozen=True, slots=True)
class Cell:
    """`text` is what a person sees. `value` is given where the file holds a typed one: otherwise the text is parsed.

    A merged cell spans `columns` and `rows`. As in HTML, the places that it covers are left out of the rows.
    """

    text: str
    value: Value | None = None
    columns: int = 1
    rows: int = 1
    note: str = ""
    bold: bool = False


class Merged(Enum):
    """The other way to merge: with no spans, each covered place says which neighbour it belongs to."""

    LEFT = "left"
    ABOVE = "above"


Cells: TypeAlias = Sequence[Cell | Merged | str]


@dataclass(frozen=True, slots=True)
class Row:
    """A row with more than its cells: its own `page`, or its `number` in a sheet, where blank rows may be left out.

    `emphasised` says that it is set apart, as by bold type or a fill. That helps to find a header.
    """

    cells: Cells
    page: int | None = None
    number: int | None = None
    emphasised: bool = False


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of cells, with "" for a blank one. They may be a generator, which is used up before the next block is taken.

    `header_rows` is how many rows at the top name the columns. Give it only where the file says so: with None, titles,
    headers, label-and-value layouts and further tables are found from the content. A header that is repeated on a later
    page is dropped. A `row` or `line` in the place is the first row's, and has rows cited by number.
    """

    rows: Iterable[Row | Cells]
    header_rows: int | None = None
    caption: str = ""
    place: Locator = NOWHERE


@dataclass(frozen=True, slots=True)
class Part:
    """A document within the document: a message, attachment, record or slide. No passage crosses its bounds.

    Its place is added to that of each block in it. Headings and a title within it end with it.
    """

    blocks: Iterable["Block"]
    place: Locator = NOWHERE


Block: TypeAlias = About | Heading | Paragraph | Item | Field | Note | Verbatim | Table | Part


def useful_title(title: str) -> str:
    """A title from metadata, unless it is what a program put there."""
    return "" if _PROGRAM_TITLE.search(title) else " ".join(title.split())
