"""Running headers and footers, page numbers and line numbers, which are no part of the text that flows past them.

A header or footer is a row near the edge that neighbouring pages repeat in the same place. It is kept as an aside of
the first page that has it, since it may be all that names the account or the chapter. Only numbering is dropped.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from edge_rag.index.records import Locator
from edge_rag.readers.document import Paragraph
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import Box, Line, Page, bounds, joined, rows_of, type_size

# Pages on each side. Two would do for facing pages; more bridge a chapter's opening or a full-page figure.
_NEIGHBOURS = 4
_MARGIN = 0.2
_ROWS = 6
_NUMBER = re.compile(r"(\d{1,9}|^[ivxl]{1,6}$)")
_BARE_NUMBER = re.compile(
    r"\W*(?:(?:page|seite|página|pagina|p\.|[A-Z]-) ?)?(\d{1,5}|[ivxl]{1,6})(?: ?(?:of|/|von|de|sur|di) ?\d{1,5})?\W*",
    re.I,
)
_NUMBER_WITHIN = re.compile(
    r"\b(?:page|seite|página|pagina) ?\d+(?: ?(?:of|/|von|de|sur|di) ?\d+)?|^\d+ ?[|·•–-] |[|·•–-] ?\d+$", re.I
)
_ROMAN = {"i": 1, "v": 5, "x": 10, "l": 50}
_NUMBERED_LINES = 5


class _Edge(NamedTuple):
    """A line near the top or bottom: its distance from there, its words with gaps for numbers, and those numbers."""

    distance: float
    pattern: tuple[str, ...]
    numbers: list[int]
    is_last: bool


class _Surveyed(NamedTuple):
    page: Page
    ends: tuple[list[list[Line]], list[list[Line]]]
    edges: dict[Line, _Edge]
    counters: list[Line]


def cleared(pages: Iterable[Page]) -> Iterator[Page | None]:
    """The pages without their margins. None stands for a page that was read ahead, since reading may be slow."""
    behind: deque[_Surveyed] = deque(maxlen=_NEIGHBOURS)
    ahead: deque[_Surveyed] = deque()
    last_seen: dict[str, int] = {}

    def next_page() -> Page:
        own = ahead.popleft()
        _clear(own, [*behind, *ahead], last_seen)
        behind.append(own)
        return own.page

    for page in pages:
        ahead.append(_survey(page))
        yield next_page() if len(ahead) > _NEIGHBOURS else None
    while ahead:
        yield next_page()


def _clear(own: _Surveyed, others: list[_Surveyed], last_seen: dict[str, int]) -> None:
    page, number = own.page, own.page.number or 1
    gone = set(own.counters if _are_line_numbers(own, others) else ())
    for rows in own.ends:
        for row in _running(rows, own, others):
            gone.update(row)
            text = _without_page_number(row, own, others)
            if text and number - last_seen.get(text, -_NEIGHBOURS) > _NEIGHBOURS:
                page.asides.append(Paragraph(text, Locator(page=page.number)))
            last_seen[text] = number
    page.lines = [line for line in page.lines if line not in gone]


def _survey(page: Page) -> _Surveyed:
    box = page.box
    counters = _counters(page.lines)
    rows = rows_of(line for line in page.lines if line not in counters) if counters else rows_of(page.lines)
    ends = rows[: _ROWS + 4], rows[: -_ROWS - 5 : -1]
    edges = {}
    for line in chain.from_iterable(ends[0][:_ROWS] + ends[1][:_ROWS]):
        distance = line.top - box.top if line.middle < box.middle else line.bottom - box.bottom
        is_last = rows[-1] == [line]
        if is_last or abs(distance) < _MARGIN * box.height:
            pieces = _NUMBER.split(line.text)
            edges[line] = _Edge(distance, tuple(pieces[::2]), [_value(number) for number in pieces[1::2]], is_last)
    return _Surveyed(page, ends, edges, counters)


def _value(number: str) -> int:
    if number[0] not in _ROMAN:
        return int(number)
    values = [_ROMAN[letter] for letter in number]
    return sum(-value if value < following else value for value, following in pairwise([*values, 0]))


def _repeats(line: Line, own: _Surveyed, others: list[_Surveyed]) -> Iterator[bool]:
    """For each page that has the line too, whether a number in it counts the pages."""
    if not (edge := own.edges.get(line)):
        return
    # A web page that is printed to PDF has its page numbers wherever its text ends.
    floats = edge.is_last and bool(_BARE_NUMBER.fullmatch(line.text))
    is_in_the_margin = abs(edge.distance) < _MARGIN * own.page.box.height
    for other in others:
        step = (other.page.number or 0) - (own.page.number or 0)
        for twin in other.edges.values():
            if twin.pattern == edge.pattern:
                steps = {theirs - ours for ours, theirs in zip(edge.numbers, twin.numbers, strict=True)}
                is_in_place = is_in_the_margin and abs(twin.distance - edge.distance) < 0.6 * line.height
                if steps <= {0, step} and (is_in_place or (floats and step in steps and twin.is_last)):
                    yield step in steps
                    break


def _is_page_number(line: Line, own: _Surveyed, others: list[_Surveyed]) -> bool:
    found = _BARE_NUMBER.fullmatch(line.text)
    if not found or line not in own.edges:
        return False
    is_named = sum(map(str.isalpha, line.text)) > 3 and found[1].isdigit()
    is_own = found[1] == str(own.page.number) and abs(own.edges[line].distance) < _MARGIN / 2 * own.page.box.height
    return is_named or is_own or any(_repeats(line, own, others))


def _running(rows: list[list[Line]], own: _Surveyed, others: list[_Surveyed]) -> list[list[Line]]:
    """The rows at one end of a page, outermost first, that run from page to page and stand clear of the body."""
    count = 0
    for index, row in enumerate(rows[:_ROWS]):
        is_numbered = len(row) <= 3 and any(_is_page_number(line, own, others) for line in (row[0], row[-1]))
        repeats = [list(_repeats(line, own, others)) for line in row]
        # A title that two pages share is still their title, in a document of many.
        needed = 1 if len(others) < _NEIGHBOURS or any(map(any, repeats)) else 2 if index < 2 else 3
        if index and any(marks.is_period(line.text) for line in row) and not any(map(any, repeats)):
            break
        if not (min(map(len, repeats)) >= needed or (is_numbered and (index == 0 or len(row) == 1))):
            break
        # "Week 3" on the third page is a title, unless it is set as footers are, with the number at an end.
        text = joined(row).text
        if not is_numbered and any(map(any, repeats)) and not _NUMBER_WITHIN.search(text):
            is_plain = not row[0].bold and row[0].height <= 1.1 * type_size(own.page.lines)
            if not (is_plain and index < 2 and (text[0].isdigit() or text[-1].isdigit() or index == 0)):
                break
        if index + 1 == len(rows):
            return rows if is_numbered and index == 0 else rows[:count]
        box, inner = bounds(row), bounds(rows[index + 1])
        gap = max(inner.top - box.bottom, box.top - inner.bottom) / min(row[0].height, rows[index + 1][0].height)
        body = (
            inner
            for inner in rows[index + 1 : index + 5]
            if not all(list(_repeats(line, own, others)) for line in inner)
        )
        if gap < (1.2 if is_numbered else 2.5) and any(_is_aligned(row, inner) for inner in body):
            break
        if gap > (0.5 if is_numbered else 1.0) or _is_ruled_off(box, inner, own.page):
            count = index + 1
    return rows[:count]


def _is_aligned(row: list[Line], other: list[Line]) -> bool:
    """Whether two rows share columns, as a table's repeated header and its first row do."""
    pairs = sum(sum(line.overlap(cell) > 0 for cell in other) == 1 for line in row)
    return (
        len(row) > 1
        and len(other) > 1
        and row[0].height < 1.3 * other[0].height
        and pairs >= max(2, len(row) / 2)
        and min(len(line.text) for line in other) < 25
    )


def _is_ruled_off(row: Box, inner: Box, page: Page) -> bool:
    top, bottom = sorted((row.middle, inner.middle))
    is_in_a_grid = any(bar.top < row.middle < bar.bottom for bar in page.drawing.bars)
    return not is_in_a_grid and any(
        top < rule.top < bottom and rule.width > page.box.width / 2 for rule in page.drawing.rules
    )


def _without_page_number(row: list[Line], own: _Surveyed, others: list[_Surveyed]) -> str:
    texts = []
    for line in row:
        if not _is_page_number(line, own, others):
            is_counting = any(_repeats(line, own, others))
            text = _NUMBER_WITHIN.sub("", line.text) if is_counting else line.text
            if is_counting and text == line.text and len(text.split()) > 3:
                text = re.sub(r"^\d{1,4} | \d{1,4}$", "", text, count=1)
            texts.append(text.strip(" |·•–-"))
    return " ".join(filter(None, texts))


def _counters(lines: list[Line]) -> list[Line]:
    """Whole numbers that count up at an even step, in a margin where nothing else stands."""
    numbers = [line for line in lines if len(line.text) < 6 and line.text.isdecimal()]
    if len(numbers) < _NUMBERED_LINES:
        return []
    texts = [line for line in lines if len(line.text) >= 6]
    found: list[Line] = []
    if texts:
        # A header or a stamp may reach into the margin.
        stray = len(texts) // 10
        left, right = sorted(line.left for line in texts)[stray], sorted(line.right for line in texts)[-1 - stray]
        for side in ([n for n in numbers if n.right < left], [n for n in numbers if n.left > right]):
            side.sort(key=lambda line: line.top)
            steps = Counter(int(b.text) - int(a.text) for a, b in pairwise(side))
            step = next(
                (step for step in (1, 5, 10) if steps[step] >= max(_NUMBERED_LINES - 1, 0.8 * len(side) - 1)), 0
            )
            pairs = [(a, b) for a, b in pairwise(side) if step and int(b.text) - int(a.text) == step]
            found += dict.fromkeys(chain.from_iterable(pairs))
    return found


def _are_line_numbers(own: _Surveyed, others: list[_Surveyed]) -> bool:
    """A table or a list may number its rows too, but its sentences do not run on from one number to the next."""
    if not own.counters:
        return False
    counters = set(own.counters)
    rows = [row for row in rows_of(own.page.lines) if not counters.isdisjoint(row)]
    beside = [[line for line in row if line not in counters] for row in rows]
    if sum(len(row) > 2 or any(line.text[-1].isdigit() for line in row[1:]) for row in beside) * 2 > len(beside):
        return False
    running_on = sum(not row or (row[0].text[0].islower() and len(row[0].words) > 3) for row in beside)
    first, last = own.counters[0], own.counters[-1]
    is_stationery = any(
        other.counters and (other.counters[0].text, other.counters[-1].text) == (first.text, last.text)
        for other in others
    )
    return running_on * 4 >= len(beside) or (is_stationery and len(counters) >= 20)
