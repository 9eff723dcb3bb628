"""Which paragraphs are headings, and of what level: by the bookmarks, and by type that is larger or bolder."""

import re
from collections import Counter
from typing import NamedTuple

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import Line, word_count
from edge_rag.readers.pdf.paragraphs import Passage

_CHARACTERS = 160
_LARGER = 1.14
_NUMBERED = re.compile(r"\d{1,2}(\.\d{1,2})*(?=\.? )")
CAPTION = re.compile(r"(Fig(ure|\.)?|Tab(le|elle|leau|la)|Abb(ildung|\.)|Chart|Exhibit|图|表) ?[\dA-Z][\d.-]*\b", re.I)


class Bookmark(NamedTuple):
    level: int
    title: str


class Rank(NamedTuple):
    """How a heading is set. One that compares greater stands above."""

    is_bookmarked: bool
    size: int
    shallowness: int
    bold: bool
    is_capitals: bool


class Headings:
    """Learns the body's type from a document, and follows the headings that are open in it."""

    def __init__(self) -> None:
        self._sizes: Counter[float] = Counter()
        # Long lines, by their size.
        self._prose: Counter[float] = Counter()
        self._weights: Counter[bool] = Counter()
        self._open: list[Rank] = []
        # The first heading in the largest type so far, if that is well above the body's.
        self.title, self._title_size = "", 0.0

    def learn(self, lines: list[Line]) -> None:
        for line in lines:
            # Tables and notes are set small, and may outweigh the prose.
            weight = len(line.text) * (4 if word_count(line) > 5 else 1)
            self._sizes[round(line.height * 2) / 2] += weight
            self._weights[line.bold] += weight
            self._prose[round(line.height * 2) / 2] += weight > 240 and not line.bold

    @property
    def body_size(self) -> float:
        return self._sizes.most_common(1)[0][0] if self._sizes else 10

    def of_bookmark(self, bookmark: Bookmark) -> int:
        return self._entered(Rank(True, 0, -bookmark.level, False, False))

    def level(self, passage: Passage, text: str, following: Passage | None) -> int:
        """0 for a passage that is no heading. `following` is the next on its page, unless that is a table."""
        size, body = passage.size, self.body_size
        if following and len(following.lines) > 2 and not following.bold:
            body = max(body, following.size) if following.size > 0.95 * size else body
        if len(passage.lines) > 3 or not _may_be_a_heading(text, marks.mark_of(passage.lines[0])):
            return 0
        plain_words = sum(word.islower() and len(word) > 3 for word in text.split())
        is_sentence = text[-1] == "。" or (text[-1] in ".:" and plain_words > 2)
        is_bold = passage.bold and self._weights[True] < self._weights[False] and size > 0.88 * body
        # Where prose is set in two sizes, the larger is no heading's.
        is_larger = size > _LARGER * body and self._prose[round(size * 2) / 2] <= max(5, self._prose.total() / 10)
        if not (is_larger or is_bold) or (is_sentence and size < 1.5 * body):
            return 0
        number = _NUMBERED.match(text)
        if size > max(1.3 * body, self._title_size + 0.5) and not number and "contents" not in text.lower()[-8:]:
            self.title, self._title_size = " ".join(text.split()), size
        return self._entered(
            Rank(False, round(size), -number[0].count(".") if number else 0, passage.bold, text.isupper())
        )

    def _entered(self, rank: Rank) -> int:
        self._open = [above for above in self._open if above > rank] + [rank]
        return len(self._open)


def _may_be_a_heading(text: str, mark: str) -> bool:
    letters = sum(map(str.isalpha, text))
    if len(text) > _CHARACTERS or letters < max(2, len(text) / 2 - 4) or text[0].islower() or text[-1] in ",;":
        return False
    is_remark = text[0] == "(" and not mark
    return not (marks.is_bullet(mark) or marks.has_box(mark) or is_remark or CAPTION.match(text))


def printed_at(bookmarks: list[Bookmark], texts: list[str]) -> list[tuple[int, Bookmark, bool]]:
    """For each bookmark of a page: the index of the text that it comes before, and whether that text is its title."""
    keys = [_key(text[:400]) for text in texts]
    found, start = list[tuple[int, Bookmark, bool]](), 0
    for bookmark in bookmarks:
        title = _key(bookmark.title)
        later = range(start, len(keys)) if title else range(0)
        taken = {index for index, _, is_title in found if is_title}
        index = next(
            (index for index in (*later, *range(start)) if title and keys[index] == title and index not in taken), None
        )
        if index is None:
            index = next(
                (
                    index
                    for index in later
                    if keys[index].startswith(title[:60])
                    or (keys[index].endswith(title) and len(keys[index]) < len(title) + 12)
                ),
                None,
            )
        is_title = index is not None and len(keys[index]) < len(title) + 12
        found.append((start if index is None else index, bookmark, is_title))
        start = max(start, found[-1][0] + is_title)
    return sorted(found, key=lambda place: (place[0], place[2]))


def _key(text: str) -> str:
    return "".join(filter(str.isalpha, text)).casefold()
