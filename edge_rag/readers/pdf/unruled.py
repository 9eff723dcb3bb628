"""Tables that are only aligned: runs of rows whose gaps line up. Rules and shading, where there are any, help."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

from edge_rag.readers.document import Merged
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.alignment import columns_of, covered, parted, places
from edge_rag.readers.pdf.grid import Grid, Slots, header_of, lines_in, stacked
from edge_rag.readers.pdf.page import Box, Drawing, Line, Row, bounds, by_left, joined, line_of, word_count
from edge_rag.readers.pdf.rows import unwrapped
from edge_rag.readers.pdf.spans import name_spans

_SIGN = re.compile(r"[A-Z]{0,2}[$£€¥₹₩]|Rs\.?")
_SUFFIX = re.compile(r"\)?%?\)?|[*†‡]+|CR|DR")
_DIVISION = re.compile(r"[^\W\d]+ \d[\d.]*[A-Z]?\.")
# Where decimals follow a comma, the currency follows the figure.
_DECIMAL_COMMA = re.compile(r",\d\d$")
_SEPARATOR = re.compile(r"[:|]")
# In ems: the white between two rows that ends any table, and that after which another may begin.
_FAR = 3.5
_APART = 1.1
_LONE_ROWS = 12
_SEAM_ROWS = 3


def tables(rows: list[Row], drawing: Drawing) -> Iterator[Grid | list[Row]]:
    """A region's rows, as its tables and the runs of rows between them."""
    cells = _parted_at_seams([_cells(row) for row in rows])
    done = index = 0
    while index < len(rows):
        if not _is_split(cells[index]):
            index += 1
            continue
        end = _end(cells, index)
        start, end = _start(cells, done, index, end), _with_last_lines(cells, index, end)
        if grid := _table(cells[start:end], drawing, is_first=start == 0):
            yield from [rows[done:start]] if done < start else []
            yield grid
            done = index = end
        else:
            index = max(index + 1, end - 1)
    yield from [rows[done:]] if done < len(rows) else []


def _cells(row: Row) -> Row:
    """A row's lines, parted between figures that stand close, and joined to their signs, units and bullets."""
    cells: Row = []
    for line in chain.from_iterable(map(_figures_parted, row)):
        if cells:
            before = cells[-1]
            gap = (line.left - before.right) / max(line.height, before.height)
            is_figure = marks.is_figure(line.text)
            if (
                (
                    gap < 0.4
                    and not (gap > 0.15 and marks.is_figure(before.text) and (is_figure or _SIGN.fullmatch(line.text)))
                )
                or (is_figure and _SIGN.fullmatch(before.text))
                or (gap < 2 and _SIGN.fullmatch(line.text) and _DECIMAL_COMMA.search(before.text))
                or (gap < 2 and _SUFFIX.fullmatch(line.text))
                or (gap < 4 and marks.is_bullet(before.text) and not is_figure and (len(cells) == 1 or gap < 2))
            ):
                cells[-1] = joined([before, line])
                continue
        if not _SEPARATOR.fullmatch(line.text):
            cells.append(line)
        elif cells:
            cells[-1] = joined([cells[-1], line])
    return cells or row


def _figures_parted(line: Line) -> Iterator[Line]:
    """Figures are cells of their own where more than a space parts them, or where the next begins with its sign."""
    start = 0
    if len(line.words) > 1 and not line.text[-1].isalpha():
        for index, (before, word) in enumerate(pairwise(line.words), 1):
            gap = (word.left - before.right) / word.height
            if gap > 0.15 and not before.text[-1].isalpha() and marks.is_figure(before.text):
                # In typewriter type a space is as wide as a figure.
                is_wide = gap > 0.45 and abs(gap - before.width / len(before.text) / before.height) > 0.01
                is_next = word.text[0] in "$£¥₹" and not _DECIMAL_COMMA.search(before.text)
                if (is_wide and marks.is_figure(word.text)) or (is_next and not any(map(str.isalpha, line.text))):
                    yield line_of(line.words[start:index], line.order)
                    start = index
    yield line_of(line.words[start:], line.order) if start else line


def _parted_at_seams(rows: list[Row]) -> list[Row]:
    """A spreadsheet sets figures to the right and words to the left, so that two cells may be a mere space apart.

    They are known by meeting at the same place in several rows, beneath the start of a column's name.
    """
    seams: dict[int, list[tuple[int, Line, int]]] = defaultdict(list)
    for number, row in enumerate(rows):
        for line in row:
            for index, (before, word) in enumerate(pairwise(line.words), 1):
                if before.text[-1] in "0123456789%)" and word.text[0].isalpha():
                    is_value = marks.is_figure(before.text) or marks.is_date(before.text)
                    is_value &= not (before.text[-1] == ")" and marks.is_mark(before.text))
                    seams[round(word.left)] += [(number, line, index)] * is_value
    cuts: dict[Line, list[int]] = defaultdict(list)
    for seam in (seam for seam in seams.values() if len(seam) >= _SEAM_ROWS):
        number, line, index = seam[0]
        names = (name for row in rows[max(0, number - 3) : number] for name in row[1:])
        if any(abs(name.left - line.words[index].left) < 0.5 for name in names):
            for _, other, at in seam:
                cuts[other] += [at] * (abs(other.words[at - 1].right - line.words[index - 1].right) < 0.5)

    def parts(line: Line) -> Row:
        if not cuts.get(line):
            return [line]
        return [line_of(line.words[a:b], line.order) for a, b in pairwise([0, *sorted(cuts[line]), len(line.words)])]

    return [[part for line in row for part in parts(line)] for row in rows] if cuts else rows


def _is_split(row: Row) -> bool:
    """Whether a row has cells side by side, other than the number of a list's item and its text."""
    if len(row) != 2:
        return len(row) > 2
    first, second = row
    if marks.is_figure(second.text):
        return True
    # A note in the margin is level with a line only by chance, and is set in other type.
    is_note = not 0.9 < first.height / second.height < 1.11 and abs(first.bottom - second.bottom) > 0.15 * max(
        first.height, second.height
    )
    return not (marks.is_mark(first.text) or is_note or _is_numbered_text(row))


def _is_numbered_text(row: Row) -> bool:
    """Whether a row is a heading or a footnote after its number."""
    if _DIVISION.fullmatch(row[0].text):
        return True
    is_text = word_count(row[1]) > 8 or (
        row[0].bold and row[1].bold and (word_count(row[1]) > 2 or row[0].text.isdigit())
    )
    return len(row[0].text) < 4 and is_text and row[1].left - row[0].right < 3 * row[1].height


def _gap(above: Row, below: Row) -> float:
    return (min(line.top for line in below) - max(line.bottom for line in above)) / min(
        above[0].height, below[0].height
    )


def _amounts(row: Row) -> int:
    return sum(marks.is_amount(line.text) for line in row[1:])


def _end(rows: list[Row], start: int) -> int:
    """Where the run of rows that may be one table ends, after its last split row."""
    last, count, widest_gap = start, 1, 0.0
    fullest = rows[start]
    usual_gap = float("inf")
    for index in range(start + 1, len(rows)):
        row = rows[index]
        gap = _gap(rows[index - 1], row)
        widest_gap = max(widest_gap, gap)
        if gap > _FAR or index - last > _LONE_ROWS or row[0].height > 1.3 * max(line.height for line in fullest):
            break
        if _is_split(row):
            is_apart = widest_gap > max(_APART, usual_gap + 0.6) if count > 1 else widest_gap > 2.2
            is_first_of_the_body = count < 5 and _amounts(row) and _is_header(rows[start:index])
            if not is_first_of_the_body and _starts_another(fullest, rows[last], row, is_apart, index - last > 1):
                break
            last, count, usual_gap, widest_gap = index, count + 1, min(usual_gap, gap), 0
            fullest = row if len(row) >= len(fullest) else fullest
        else:
            following = next(filter(_is_split, rows[index + 1 : index + 4]), fullest)
            reference = following if following[0].right < fullest[0].left else fullest
            if _is_prose(row, reference):
                break
    return last + 1


def _is_prose(row: Row, cells: Row) -> bool:
    """Whether a row without cells of its own runs from the first column of labels on into the next.

    A column of numbers or bullets before the labels does not count.
    """
    start = 1 if len(cells) > 2 and (len(row) > 1 or marks.is_mark(cells[0].text)) else 0
    line = row[-1] if start else bounds(row)
    return line.left < cells[start].right and line.right > cells[start + 1].left + line.height / 2


def _is_header(rows: list[Row]) -> bool:
    split = list(filter(_is_split, rows))
    is_marked = all(line.bold for line in split[-1]) or marks.is_period(split[-1][-1].text)
    return is_marked and not any(map(_amounts, split))


def _starts_another(fullest: Row, last: Row, row: Row, is_apart: bool, has_title: bool) -> bool:
    under = [[cell for cell in last if cell.overlap(line) > 0] for line in row]
    over_figures = [line for line, above in zip(row, under, strict=True) if above and marks.is_amount(above[-1].text)]
    names = [line for line in over_figures if not marks.is_amount(line.text) and len(line.text) > 2]
    is_header = len(names) == len(over_figures) > 0 and not _amounts(row)
    if not is_apart:
        return (
            is_header
            and len(names) > 1
            and (all(line.bold for line in names) or all(marks.is_period(line.text) for line in names))
        )
    if is_header or (names and names[0] is row[0]):
        return True
    if not _amounts(row) and (len(row) > len(fullest) or (row[-1].bold and not last[-1].bold)):
        return True
    crossing = sum(sum(cell.overlap(line) > 0 for cell in fullest) != 1 for line in row)
    return crossing * 2 >= len(row) and (has_title or bool(_amounts(last)) or not _amounts(row))


def _start(rows: list[Row], done: int, start: int, end: int) -> int:
    """Takes in the lines above that name several columns, or that wrap down into the header."""
    first = min((row[0] for row in rows[start:end] if _is_split(row)), key=by_left)
    left = max(row[0].right for row in rows[start:end] if _is_split(row) and row[0].left < first.right)
    right = max(row[-1].right for row in rows[start:end])
    for _ in range(4 if not _amounts(rows[start]) else 1):
        if start == done or len(above := rows[start - 1]) > 1 or _gap(above, rows[start]) > 1:
            break
        line = above[0]
        is_title = abs(line.centre - (first.left + right) / 2) < 2 * line.height < (left - first.left) / 4
        is_over_columns = line.left > left - line.height and line.right < right + 2 * line.height and not is_title
        if not is_over_columns or line.height > 1.15 * max(cell.height for cell in [first, *rows[start]]):
            break
        start -= 1
    return start


def _with_last_lines(rows: list[Row], start: int, end: int) -> int:
    """Takes in the lines below that finish the last row's cells, or that are a bare total."""
    last = rows[end - 1]
    fullest = max(rows[start:end], key=len)
    while end < len(rows) and len(rows[end]) == 1 and (gap := _gap(rows[end - 1], rows[end])) < 0.9:
        line = rows[end][0]
        above = [cell for cell in last if cell.overlap(line) > 0]
        if (
            sum(cell.overlap(line) > 0 for cell in fullest) > 1
            or len(above) != 1
            or not 0.9 < line.height / above[0].height < 1.1
        ):
            break
        is_total = marks.is_amount(line.text) and marks.is_figure(above[0].text) and above[0] is not last[0]
        if not (is_total or gap < -0.2 or (gap < 0.5 and (above[0] is not last[0] or line.text[0].islower()))):
            break
        end += 1
    return end


def _table(rows: list[Row], drawing: Drawing, is_first: bool) -> Grid | None:
    split = list(filter(_is_split, rows))
    # One row is no table by itself, but it may be the last of one that began before.
    if len(split) == 1 and not (_amounts(split[0]) > 1 or (is_first and (len(split[0]) > 2 or _amounts(split[0])))):
        return None
    # The rows before the first amount, or else the bold ones, may be a header, whose names may span columns.
    head = next((index for index, row in enumerate(rows[:10]) if _amounts(row)), 0)
    head = head or next((index for index, row in enumerate(rows[:5]) if not all(line.bold for line in row)), 0)
    if not any(map(_is_split, rows[head:])):
        head = 0
    columns = columns_of(list(filter(_is_split, rows[head:])), rows[:head])
    box = bounds(chain.from_iterable(rows))
    rules = [rule for rule in drawing.rules if box.top - 9 < rule.top < box.bottom + 9 and rule.overlap(box) > 0]
    if len(columns) < 2 or _is_text(rows, columns, rules):
        return None
    rows = [[part for line in row for part in parted(line, columns)] for row in rows]
    body = list(filter(_is_split, rows[head:]))
    cells = list(chain.from_iterable(body))
    touched = [covered(cell, columns) for cell in cells]
    is_sparse = len(cells) * 3 < len({*chain.from_iterable(touched)}) * len(body)
    if is_sparse or sum(len(indices) > 1 for indices in touched) * 6 > len(cells):
        return None
    names = name_spans(rows[:head], columns, rules)
    slots = [_slots(row, spans, len(columns)) for row, spans in zip(rows, names, strict=False)]
    for row in rows[head:]:
        slots.append(_slots(row, [[at] for at in places(row, columns, slots[-1] if slots else [])], len(columns)))
    return _grid(slots, columns, _dividers(rules, drawing, box, columns), head)


def _grid(rows: list[Slots], columns: list[Box], dividers: list[float], head: int) -> Grid:
    boxes = [bounds(lines_in(row)) for row in rows]
    divided = [at for at, (a, b) in enumerate(pairwise(boxes), 1) if any(a.middle < y < b.middle for y in dividers)]
    # Where few rows have a rule under them, the first such rule ends the header.
    ruled_off = divided[0] if divided and len(divided) * 2 < sum(len(lines_in(row)) > 1 for row in rows) else 0
    count, is_guessed = header_of(rows, is_set_off=ruled_off == 1)
    if 0 < count < ruled_off <= (head or 3) and lines_in(rows[ruled_off - 1][1:]):
        count = ruled_off
    if is_guessed and not ruled_off:
        rows = unwrapped(rows, columns, dividers)
        return Grid(*bounds(boxes).edges, rows, columns, header_rows=int(len(rows) > 1), is_guessed=True)
    header = stacked(rows[:count])
    return Grid(*bounds(boxes).edges, header + unwrapped(rows[count:], columns, dividers), columns, len(header))


def _is_text(rows: list[Row], columns: list[Box], rules: list[Box]) -> bool:
    """Whether rows are lists side by side, prose with a note here and there, or words whose gaps meet by chance."""
    split = list(filter(_is_split, rows))
    if all(marks.is_bullet(marks.mark_of(line)) for row in split for line in row):
        return True
    # The figures on a map or a chart have no words among them, and fill few places.
    cells = list(chain.from_iterable(rows))
    if sum(marks.is_figure(cell.text) for cell in cells) > 0.85 * len(cells) < 0.5 * len(rows) * len(columns):
        return True
    amounts = sum(map(_amounts, split))
    prose = sum(len(row) == 1 and word_count(row[0]) > 3 and row[0].left < columns[0].right for row in rows)
    is_ruled = len(rules) + 1 >= len(split) > 2
    if prose >= len(split) and amounts * 2 <= len(split) and not is_ruled:
        return True
    return len(split) < 4 and not amounts and not _is_neat(split)


def _is_neat(rows: list[Row]) -> bool:
    """Whether a few rows of words are aligned by design, and not by the chance of justified or spaced-out text."""
    gaps = [(b.left - a.right) / b.height for row in rows for a, b in pairwise(row)]
    is_flush = all(
        any(abs(line.left - other.left) < 1 for other in rows[0][1:]) for row in rows[1:] for line in row[1:]
    )
    return is_flush or sorted(gaps)[len(gaps) // 2] > 2


def _slots(row: Row, spans: list[list[int]], count: int) -> Slots:
    slots: Slots = [[] for _ in range(count)]
    for line, span in zip(row, spans, strict=True):
        start = next((column for column in span if not slots[column]), span[0])
        while isinstance(own := slots[start], Merged):
            start -= 1
        own.append(line)
        for column in span:
            if column > start and not slots[column]:
                slots[column] = Merged.LEFT
    return slots


def _dividers(rules: list[Box], drawing: Drawing, box: Box, columns: list[Box]) -> list[float]:
    """The heights at which a rule, or the edge of a shaded row, runs across the table."""
    shades = [
        fill
        for fill in drawing.fills
        if fill.colour and min(fill.colour) < 250 and box.top - 9 < fill.middle < box.bottom + 9
    ]
    first = columns[0]
    edges = [
        edge
        for fill in shades
        if fill.overlap(first) > 0.9 * first.width and fill.height < box.height
        for edge in (fill.top, fill.bottom)
    ]
    # A row may be shaded line by line.
    edges = [
        edge
        for edge in edges
        if not any(fill.top < edge + 1 < fill.bottom for fill in shades)
        or not any(fill.top < edge - 1 < fill.bottom for fill in shades)
    ]
    return edges + [
        rule.top for rule in rules if rule.overlap(first) > 0.9 * first.width and rule.width > first.width + 3
    ]
