"""One page of a PDF, as its visible lines and its shapes."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from edge_rag.index.records import Locator
from edge_rag.readers import inline
from edge_rag.readers.pdf import hidden
from edge_rag.readers.pdf.annotations import Annotations
from edge_rag.readers.pdf.drawing import Painting
from edge_rag.readers.pdf.page import (
    RIGHT_TO_LEFT,
    Box,
    Drawing,
    Line,
    Page,
    Word,
    by_left,
    by_top,
    line_of,
    lines_of,
    turned,
    word_at,
)
from edge_rag.readers.pdf.text import Characters, Painted

_TICK = re.compile("[xX×✓✔✗✘●•■]")
_SIGNS = set("=+−×·≈≤≥<>")
_BOXES = {"☐": False, "☑": True, "☒": True, "🗹": True, "🗷": True}


def load(document: Any, source: Any, number: int) -> Page:
    characters = Characters(source)
    turns = characters.turns
    left, bottom, right, top = source.get_bbox()
    painting = Painting(source, turns)
    page = Page(number, Box(*turned(left, -top, right, -bottom, turns)), [], painting.drawing)
    annotations = Annotations(document, source, turns, Locator(page=number))
    painted = characters.words(sorted([*page.drawing.rules, *annotations.strokes], key=by_top))
    painted = hidden.visible(source, page.box, characters, painting, painted)
    characters.close()
    words = [word for word in painted if word.style.turns == turns]
    page.asides += annotations.comments(words)
    annotations.add_addresses(words)
    bars = sorted(page.drawing.bars, key=by_left)
    directions: dict[int, list[Line]] = defaultdict(list)
    for order, (own, run) in enumerate(_runs(painted, turns, bars)):
        lines = directions[(turns - own) % 4]
        lines += lines_of(run, order)
    squares = [square for square in page.drawing.squares if not annotations.has_field_at(square)]
    page.lines = _with_fractions(_with_boxes(directions.pop(0, []), squares, page.drawing.ticks), page.drawing)
    page.sideways = dict(directions)
    page.asides += annotations.add_values(page.lines)
    return page


def _runs(painted: list[Painted], turns: int, bars: list[Box]) -> Iterator[tuple[int, list[Word]]]:
    """Words that are painted one after another on one baseline, with no bar between them; each with its direction."""
    run: list[Word] = []
    last = None
    for word in painted:
        if last:
            is_level = word.top == last.top or word.is_level_with(last)
            is_back = word.right < last.left and not any(RIGHT_TO_LEFT.search(own.text) for own in (*run[-8:], word))
            is_barred = bars and word.style.turns == turns and _is_barred(last, word, bars)
            if not is_level or is_back or is_barred or word.style.turns != last.style.turns:
                yield last.style.turns, run
                run = []
        if word.text in _BOXES:
            word.text, word.spaced = inline.ticked(_BOXES[word.text]), True
        run.append(word)
        last = word
    if last:
        yield last.style.turns, run


def _is_barred(one: Word, other: Word, bars: list[Box]) -> bool:
    start, end = min(one.right, other.right) - 1, max(one.left, other.left) + 1
    between = bars[bisect_left(bars, start, key=by_left) : bisect_right(bars, end, key=by_left)]
    return any(bar.top < one.top + 1 and bar.bottom > one.bottom - 1 for bar in between)


def _with_boxes(lines: list[Line], squares: list[Box], ticks: list[Box]) -> list[Line]:
    """A small square beside a label is a box, which a stroke or a cross within it ticks."""
    for square in squares[:500]:
        level = [line for line in lines if line.is_level_with(square)]
        inside = [(line, word) for line in level for word in line.words if square.holds(word)]
        labels = [line for line in level if line.overlap(square) > -12 * line.height and not square.holds(line)]
        labels = [line for line in labels if sum(map(str.isalpha, line.text)) > 1]
        if not labels or not all(_TICK.fullmatch(word.text) for _, word in inside):
            continue
        label = max(labels, key=square.overlap)
        if not 0.5 < square.height / label.height < 2:
            continue
        for line, word in inside[:1]:
            rest = [other for other in line.words if other is not word]
            lines = [other for other in lines if other is not line] + ([*lines_of(rest, line.order)] if rest else [])
        text = inline.ticked(bool(inside) or any(map(square.holds, ticks)))
        lines.append(line_of([word_at(square.left, label.top, square.right, label.bottom, text)], label.order))
    return lines


def _with_fractions(lines: list[Line], drawing: Drawing) -> list[Line]:
    """A rule is a fraction's if it is as wide as what stands over and under it, and has text level with it."""
    rules = [rule for rule in drawing.rules if rule.width < 300]
    if not rules:
        return lines
    words = sorted((word for line in lines for word in line.words), key=by_top)
    replaced: dict[Word, Word | None] = {}
    for rule in rules:
        near = words[bisect_left(words, rule.top - 20, key=by_top) : bisect_right(words, rule.top + 8, key=by_top)]
        beside = [word for word in near if 0.3 < (rule.top - word.top) / word.height < 0.75]
        beside = [word for word in beside if -_reach(word, rule) < rule.overlap(word) < 0.5]
        if not beside:
            continue
        within = sorted((word for word in near if rule.left < word.centre < rule.right), key=by_left)
        over = [word for word in within if -0.3 < (rule.top - word.bottom) / word.height < 0.6]
        under = [word for word in within if -0.3 < (word.top - rule.top) / word.height < 0.6]
        if not (over and under) or any(word in replaced for word in over + under):
            continue
        parts = line_of(over, 0), line_of(under, 0)
        is_centred = all(abs(part.centre - rule.centre) < 0.3 * part.height + 0.05 * rule.width for part in parts)
        is_whole = all(len(list(lines_of(part, 0))) == 1 for part in (over, under))
        if is_centred and is_whole and 0.7 * rule.width - 3 < max(part.width for part in parts) < rule.width + 2:
            text = "/".join(f"({part.text})" if re.search(r"[-+−\s]", part.text) else part.text for part in parts)
            replaced |= dict.fromkeys(over + under)
            replaced[over[0]] = word_at(rule.left, beside[0].top, rule.right, beside[0].bottom, text)
    if not replaced:
        return lines
    rebuilt: list[Line] = []
    for line in lines:
        if kept := [new for word in line.words if (new := replaced.get(word, word))]:
            rebuilt += [line] if kept == line.words else lines_of(kept, line.order)
    return rebuilt


def _reach(word: Word, rule: Box) -> float:
    """How near a word must be to a rule to make it a fraction's. A long rule needs a sign, or it may be a table's."""
    return word.height * (2 if word.text in _SIGNS else 0.8 if rule.width < 4 * word.height else 0)
