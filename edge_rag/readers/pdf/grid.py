"""A table on a page: lines in rows and columns. Which of its rows are the header is found here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from edge_rag.readers.document import Merged
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import Box, Line, bounds, type_size

Slot = list[Line] | Merged
Slots = list[Slot]

_DIGIT = re.compile(r"\d")
_LETTER = re.compile(r"[^\W\d]")
_HEADER_ROWS = 8
_SURVEYED_ROWS = 40
_NAME_CHARACTERS = 100


@dataclass(slots=True, eq=False)
class Grid(Box):
    """`columns` are the ranges that the cells cover. A header that `is_guessed` is merely the first row."""

    rows: list[Slots]
    columns: list[Box]
    header_rows: int = 0
    is_guessed: bool = False


def lines_in(slots: Sequence[Slot]) -> list[Line]:
    return [line for slot in slots if isinstance(slot, list) for line in slot]


def text_in(slot: Slot) -> str:
    return " ".join([line.text for line in slot]) if isinstance(slot, list) else ""


def is_bold(slots: Sequence[Slot]) -> bool:
    lines = lines_in(slots)
    return sum(line.bold for line in lines) * 3 > len(lines) * 2


def header_of(rows: list[Slots], is_set_off: bool) -> tuple[int, bool]:
    """How many rows name the columns, and whether that is a guess. A rule or a fill may set the first row off."""
    if len(rows) < 2:
        return 0, False
    texts = [[text_in(slot) for slot in row] for row in rows[:_SURVEYED_ROWS]]
    top = texts[0]
    amounts = [sum(map(marks.is_amount, row[1:])) for row in texts]
    is_marked = is_bold(rows[0][1:]) and not all(is_bold(row[1:]) for row in rows[1:6] if lines_in(row[1:]))
    is_marked |= _is_larger(rows[0], rows[1:])
    if _is_part_of_a_form(texts) or max(map(len, top)) > _NAME_CHARACTERS * (2 if is_marked and top[0] else 1):
        return 0, False
    if amounts[0] or (marks.is_figure(top[0]) and not is_marked):
        # Sizes or rates may name columns too, but so may a total be bold.
        return int(is_marked and "$" not in "".join(top) and sum(map(is_bold, rows)) == 1), False
    first_amount = next((index for index, count in enumerate(amounts) if count), 0)
    if len(top) == 2 and top[0] and not (is_marked or is_set_off):
        # Two plain columns are labels and values, unless every value but the first is an amount.
        is_likely = len(texts) > 4 or marks.is_period(top[1]) or marks.is_date(top[1])
        return int(is_likely and all(amounts[1:]) and len(top[1]) < 25), False
    count = _depth(rows, texts, first_amount, is_marked)
    if not is_marked:
        named = sum(any(row[column] for row in rows[:count]) for column in range(1, len(top)))
        if (not top[0] and named * 2 < len(top)) or (count == 1 and any(map(_are_alike, top, texts[1]))):
            return 0, False
    return count, not (is_marked or first_amount or count > 1)


def _is_larger(row: Slots, body: list[Slots]) -> bool:
    lines = [line for other in body[:_SURVEYED_ROWS] for line in lines_in(other)]
    return bool(lines) and all(line.height > 1.12 * type_size(lines) for line in lines_in(row))


def _are_alike(one: str, other: str) -> bool:
    """Whether two cells are dates or codes of one pattern, which a name and its first value are not."""
    if marks.is_date(one) and marks.is_date(other):
        return True
    patterns = {_LETTER.sub("a", _DIGIT.sub("0", text)) for text in (one, other)}
    return len(patterns) == 1 and bool(_DIGIT.search(one)) and not marks.is_period(one)


def _is_part_of_a_form(texts: list[list[str]]) -> bool:
    labels = [row[0].endswith(":") and any(row[1:]) for row in texts[:4]]
    has_only_names = all(text.endswith(":") for text in texts[0])
    return any(map(marks.has_box, texts[0])) or (labels[0] and any(labels[1:]) and not has_only_names)


def _depth(rows: list[Slots], texts: list[list[str]], first_amount: int, is_marked: bool) -> int:
    """The first row, and those under it that part its spans, wrap its names, or give units or years."""
    count = 1
    while count < min(len(texts) - 1, _HEADER_ROWS, first_amount or _HEADER_ROWS):
        row, own = rows[count], texts[count]
        if not any(own[1:]):
            # The first column's name may stand midway between two rows of the header.
            if not own[0] or texts[count + 1][0] or first_amount <= count + 1:
                break
            count += 2
            continue
        is_under_a_span = any(
            a is Merged.LEFT and b is not Merged.LEFT for a, b in zip(rows[count - 1], row, strict=True)
        )
        is_complete = all(any(above[column] for above in rows[:count]) for column in range(1, len(row)))
        gap = bounds(lines_in(row)).top - bounds(lines_in(rows[count - 1]) or lines_in(row)).bottom
        is_title = own[0] and texts[0][0] and not all(own) and gap > 0.3 * lines_in(row)[0].height
        is_set_alike = (
            is_marked and (is_bold(row[1:]) or _is_larger(row, rows[count + 1 :])) and not (is_complete and is_title)
        )
        is_unlabelled = not own[0] or not (texts[count - 1][0] or is_complete)
        are_periods = all(marks.is_period(text) for text in own[1:] if text)
        is_body = max(map(len, own)) > _NAME_CHARACTERS or (
            is_marked and own[0] and not lines_in(row)[0].bold and texts[0][0]
        )
        if is_body or not (is_under_a_span or is_set_alike or (first_amount and (is_unlabelled or are_periods))):
            break
        count += 1
    return count


def stacked(rows: list[Slots]) -> list[Slots]:
    """The printed rows of a header, with each name that wraps in one cell, so that only spans keep rows apart."""
    whole: list[Slots] = []
    for row in rows:
        spans = [slot is Merged.LEFT for slot in row]
        if whole and spans == [slot is Merged.LEFT for slot in whole[-1]]:
            whole[-1] = [
                a + b if isinstance(a, list) and isinstance(b, list) else a for a, b in zip(whole[-1], row, strict=True)
            ]
        else:
            whole.append(row)
    return whole
