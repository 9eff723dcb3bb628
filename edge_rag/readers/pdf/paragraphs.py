"""The rows of a region that are in no table, as paragraphs. Each line goes on from the one above it, or starts one."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import UNSPACED, Box, Line, bounds, is_right_to_left, joined, word_count

# In ems. A line further than this below another never goes on from it; double spacing is within.
_FURTHEST_PITCH = 2.7


@dataclass(slots=True, eq=False)
class Passage:
    """The lines of a paragraph, a heading or an item. `measure` is the width that they were set in."""

    lines: list[Line]
    measure: Box

    @property
    def size(self) -> float:
        return max(self.lines[:3], key=lambda line: len(line.text)).height

    @property
    def bold(self) -> bool:
        return all(line.bold for line in self.lines)

    @property
    def is_cut_short(self) -> bool:
        """Whether the last of several lines is full, as it seldom is where a paragraph ends."""
        return len(self.lines) > 1 and self.lines[-1].width > 0.8 * self.measure.width

    def is_set_like(self, other: "Passage") -> bool:
        return 0.93 < self.size / other.size < 1.07


def is_full(line: Line, following: Line, measure: Box) -> bool:
    """Whether a line ends because the next word had no room in it, and not because the writer ended it."""
    before, after = line.left - measure.left, measure.right - line.right
    if is_right_to_left([line]):
        before, after = after, before
    # A line that is centred or set to the right has room on both sides, but an indent is no room.
    room = after + (before if before > 6 * line.height else 0)
    needed = line.height if UNSPACED.match(following.text) else following.words[0].width
    return room < needed + line.height + 0.04 * measure.width


def passages(rows: list[list[Line]]) -> list[Passage]:
    rows = [
        _joined(row, rows[max(0, index - 1) : index] + rows[index + 1 : index + 2]) for index, row in enumerate(rows)
    ]
    stacks: list[list[Line]] = []
    open_stacks: list[list[Line]] = []
    for row in rows:
        open_stacks = [
            stack for stack in open_stacks if row[0].bottom - stack[-1].bottom < _FURTHEST_PITCH * stack[-1].height
        ]
        for line in row:
            above = [
                stack
                for stack in open_stacks
                if stack[-1].overlap(line) > -1.5 * line.height * (len(row) == 1) and stack[-1] not in row
            ]
            stack = max(above, key=lambda stack: stack[-1].bottom, default=[])
            is_shared = sum(other.overlap(stack[-1]) > 0 for other in row) > 1 if stack else False
            if stack and not is_shared and sum(other[-1].is_level_with(stack[-1]) for other in above) == 1:
                stack.append(line)
            else:
                open_stacks = [stack for stack in open_stacks if not any(stack is other for other in above)]
                stacks.append([line])
                open_stacks.append(stacks[-1])
    pitches = _pitches(stacks)
    return [passage for stack in stacks for passage in _parted(stack, pitches)]


def _joined(row: list[Line], neighbours: list[list[Line]]) -> list[Line]:
    """Level lines are one, unless they belong to blocks that stand side by side."""
    if len(row) == 1:
        return row
    near = [line for other in neighbours for line in other]

    def is_in_a_block(line: Line, other: Line) -> bool:
        return any(
            own.overlap(line) > 0 > own.overlap(other) and abs(own.middle - line.middle) < 1.6 * line.height
            for own in near
        )

    groups = [[row[0]]]
    for before, line in pairwise(row):
        size = max(before.height, line.height)
        gap = (line.left - before.right) / size
        is_alike = min(before.height, line.height) > 0.85 * size
        is_bridged = any(
            own.left < before.right and own.right > line.left and abs(own.middle - line.middle) < 2.7 * size
            for own in near
        )
        in_blocks = is_in_a_block(before, line), is_in_a_block(line, before)
        is_painted_next = 0 <= line.order - before.order <= 1
        if (
            gap < 0.8
            or (gap < 8 and marks.is_mark(before.text))
            or marks.is_mark(line.text)
            or (marks.has_box(before.text) and marks.has_box(line.text) and gap < 8)
            or (before.text.endswith(":") and word_count(before) < 7)
            or (is_bridged and (is_alike or is_painted_next))
            or (not all(in_blocks) and (is_painted_next or word_count(before) < 6) and (is_alike or not any(in_blocks)))
        ):
            groups[-1].append(line)
        else:
            groups.append([line])
    return [joined(group) for group in groups]


def _pitches(stacks: list[list[Line]]) -> dict[int, float]:
    """For each size of type, the distance in ems between the lines of a paragraph."""
    seen: dict[int, Counter[float]] = {}
    for stack in stacks:
        for a, b in pairwise(stack):
            if round(a.height) == round(b.height) and word_count(a) > 3 and not marks.ends_sentence(a.text):
                pitch = round((b.bottom - a.bottom) / a.height, 1)
                # A line that begins with a capital may begin a paragraph, and is weaker evidence.
                seen.setdefault(round(a.height), Counter())[pitch] += 1 if b.text[0].isupper() else 3
    return {size: pitch for size, counts in seen.items() for pitch, count in counts.most_common(1) if count > 2}


def _parted(stack: list[Line], pitches: dict[int, float]) -> list[Passage]:
    measure = bounds(stack)
    found = [Passage([stack[0]], measure)]
    for line in stack[1:]:
        if _starts_afresh(found[-1], line, pitches):
            found.append(Passage([], measure))
        found[-1].lines.append(line)
    for passage in found:
        own = bounds(passage.lines)
        # Text that surely wraps shows its own measure. Other text is taken to be indented alike on both sides.
        if not any(line.text[0].islower() for line in passage.lines[1:]):
            own.right = max(own.right, measure.right - (own.left - measure.left))
        passage.measure = own
    return found


def _starts_afresh(passage: Passage, line: Line, pitches: dict[int, float]) -> bool:
    before = passage.lines[-1]
    size = max(before.height, line.height)
    has_ended = marks.ends_sentence(before.text)
    runs_on = line.text[0].islower() and not has_ended
    pitch = (line.bottom - before.bottom) / size
    if min(before.height, line.height) < (0.75 if runs_on else 0.92) * size:
        return True
    if pitch > pitches.get(round(before.height), 1.35) + (0.7 if runs_on else 0.25):
        return True
    was_full = is_full(before, line, passage.measure) and word_count(before) > 2
    if (mark := marks.mark_of(line)) and (has_ended or not was_full or _is_next_item(passage, line, mark)):
        return True
    if runs_on:
        return False
    if has_ended and not was_full:
        return True
    if before.bold != line.bold and (passage.bold or line.bold):
        is_heading = passage.bold and len(passage.lines) < 3 and word_count(before) < 9
        if has_ended or not was_full or is_heading:
            return True
    if abs(line.centre - before.centre) < 0.3 * size and not has_ended:
        return False
    indent = (before.right - line.right if is_right_to_left([line]) else line.left - before.left) / size
    is_second_line = len(passage.lines) == 1
    is_hanging = is_second_line and not has_ended and (was_full or bool(marks.mark_of(before)))
    return (indent > 0.7 and not is_hanging and (has_ended or not was_full)) or (indent < -0.7 and not is_second_line)


def _is_next_item(passage: Passage, line: Line, mark: str) -> bool:
    """Whether a mark after a full line begins an item. A sentence too may wrap before a dash or a number."""
    before = passage.lines[-1]
    is_no_further_in = line.left < before.left + (len(passage.lines) == 1)
    is_in_a_list = bool(marks.mark_of(passage.lines[0])) and (is_no_further_in or mark in ("a.", "i."))
    is_last_clause = before.text.endswith(("; and", "; or"))
    is_bullet = marks.is_bullet(mark) and mark not in "-–—*"
    return is_bullet or is_in_a_list or is_last_clause or line.left < before.left - line.height
