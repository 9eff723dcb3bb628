"""Lines joined into running text. A hyphen that ends a line stays if it is the word's own."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import UNSPACED, Box, Line, word_count
from edge_rag.readers.pdf.paragraphs import is_full

_LAST_WORD = re.compile(r"[\w-]{0,60}\w[-\u2010]$")
_FIRST_WORD = re.compile(r"[\w-]+")
_WORDS = re.compile(r"[^\W\d][\w-]+")
_ADDRESS = re.compile(r"(://|www\.)\S*[/_=?&.-]$")
# Programs that break no words unless they are asked to.
_SELDOM_HYPHENATE = re.compile(r"Microsoft|Word|Office|Writer|Skia|Chrom|Google|Qt |wkhtml|ReportLab|FPDF|Pages", re.I)
# English halves that keep their hyphen. They decide only where the document itself gives no sign.
_PREFIXES = {"self", "non", "well", "half", "cross", "anti", "semi", "quasi", "third", "long", "short", "high", "low"}
_SUFFIXES = {"based", "related", "term", "year", "free", "owned", "known", "specific", "level", "time", "scale", "up"}
_CONJUNCTIONS = {"and", "or", "und", "oder", "en", "og", "och"}
_VOCABULARY = 200_000


class Wrapping:
    """Learns from a document how it spells its words, and whether it breaks them at all."""

    def __init__(self, program: str = "") -> None:
        self._words: set[str] = set()
        self._seldom_breaks = bool(_SELDOM_HYPHENATE.search(program))
        self._long_lines = self._hyphens = self._proven_breaks = 0

    def learn(self, lines: list[Line]) -> None:
        if len(self._words) > _VOCABULARY:
            self._words.clear()
        # The halves of a broken word are no words.
        text = re.sub(r"(?<!\S)\S+[-\u2010]\n\S+", " ", "\n".join([line.text for line in lines])).lower()
        self._words.update(_WORDS.findall(text))
        self._long_lines += sum(len(line.words) > 4 for line in lines)
        for line, following in pairwise(lines):
            if line.text[-1] in "-\u2010" and (halves := _halves(line.text, following.text)):
                self._hyphens += 1
                self._proven_breaks += "".join(halves) in self._words and "-".join(halves) not in self._words

    def pieces(self, lines: list[Line], measures: Iterable[Box]) -> Iterator[str]:
        """Each line's text, with what follows it: a space, a line break or nothing."""
        for (line, following), measure in zip(pairwise(lines), measures, strict=False):
            yield self._ended(line, following, measure)
        yield lines[-1].text

    def _ended(self, line: Line, following: Line, measure: Box) -> str:
        text, rest = line.text, following.text
        if _ADDRESS.search(text[-200:]) and (text[-1] != "." or rest[0].islower()) and re.match(r"\S*[/.=_-]\w", rest):
            return text
        if text[-1] in "-\u2010" and _LAST_WORD.search(text[-62:]):
            if not (halves := _halves(text, rest)):
                return text
            if halves[1] in _CONJUNCTIONS and "".join(halves) not in self._words and self._is_word(halves[0]):
                return text + " "
            return text[:-1] if self._is_broken(*halves) else text
        is_wrapped = is_full(line, following, measure)
        if UNSPACED.match(text[-1]) and UNSPACED.match(rest):
            return text if is_wrapped else text + "\n"
        if line.bold != following.bold and rest[0].isupper() and (word_count(line) < 9 or not is_wrapped):
            return text + "\n"
        if marks.mark_of(following) and (not is_wrapped or marks.is_bullet(following.words[0].text)):
            return text + "\n"
        return text + (" " if rest[0].islower() or (is_wrapped and word_count(line) > 3) else "\n")

    def _is_word(self, half: str) -> bool:
        return half in self._words or half in _PREFIXES

    def _is_broken(self, start: str, end: str) -> bool:
        """Whether the typesetter put the hyphen there, as in "ef-ficient"."""
        if f"{start}-{end}" in self._words:
            return False
        if start + end in self._words:
            return True
        last, first = start.rpartition("-")[2], end.partition("-")[0]
        if last + first in self._words:
            return True
        is_rare = self._long_lines > 300 and self._hyphens * 100 < self._long_lines
        if (self._seldom_breaks or is_rare) and self._proven_breaks * 8 <= self._hyphens:
            return False
        are_words = min(len(last), len(first)) > 2 and self._is_word(last) and first in self._words
        is_compound = "-" in start + end and (self._is_word(last) or first in self._words) and len(last) > 1
        has_an_affix = (last in _PREFIXES and len(first) > 3) or (first in _SUFFIXES and len(last) > 3)
        return not (has_an_affix or are_words or is_compound or len(last) == 1)


def _halves(line: str, following: str) -> tuple[str, str] | None:
    """The two parts of a word that may have been broken. A name or a figure after a hyphen is never the rest of one."""
    start, end = _LAST_WORD.search(line[-62:]), _FIRST_WORD.match(following)
    if not start or not end or start[0][-2].isdigit():
        return None
    is_capitals = start[0].isupper() and len(start[0]) > 2
    goes_on = end[0].isupper() and end[0].isalpha() if is_capitals else end[0][0].islower()
    return (start[0][:-1].lower(), end[0].lower()) if goes_on else None
