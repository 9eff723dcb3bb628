"""Sentences, stems, figures and names: the little that answering needs to know about language."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from edge_rag.index.dates import month_of
from edge_rag.index.languages import ENGLISH_STOP_WORDS
from edge_rag.index.terms import terms

Span = tuple[int, int]

_CAPITAL = "[A-ZÀ-ÞĀ-ŽА-ЯΑ-Ω]"
_BREAK = re.compile(
    r"""(?<![.!?])[.!?]+(?:[ \xa0\u202f]»)?[)"'”’“»«*]*(?:\[[\w ]{1,20}\])*(?=\s)|[。！？｡।॥؟۔։።။។]+[」』”’）]*|\n"""
)
_ABBREVIATION = re.compile(
    rf"(?:\b(?:{_CAPITAL}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Rev|Inc|Ltd|Co|Fig|Art|vs?|e\.g|i\.e|ca?|pp?|approx)"
    r"|^\s*\d{1,2})\Z",
    re.MULTILINE,
)
# German capitalizes its nouns, so there a capital does not show that a sentence has ended.
_GERMAN = re.compile(
    r"(?<=\bz)\.\s?B\.|(?:(?<=\b\d)|(?<=\b\d\d))\.\s"
    r"(?:Januar|Februar|März|April|Mai|Ju[nl]i|August|September|Oktober|November|Dezember|Jahrhunderts?)\b"
)
_ROW = re.compile(r"^.* \| .*$", re.MULTILINE)
_NEXT = re.compile(r"\s*(\S?)")
_NEW_BLOCK = re.compile(r"[ \t\r]*(?:\n|[-*•|#>]|\d{1,2}[.)]\s)")
_SHORT_LINE = 60  # characters; a longer one with no full stop was probably wrapped
_LONGEST_SENTENCE = 600
_ENDING = re.compile(r"(?<=...)(?:ie[sd]|ing|e[sd]|(?<!s)s|(?<!e)e|y)$")
_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)
_DIGITS = dict(zip(_NUMBERS.split(), map(str, (*range(20), *range(20, 100, 10))), strict=True))
DURATIONS = {"minut", "hour", "day", "week", "month", "year"}  # as stems
FIGURE = re.compile(
    r"(?<!\d)(?<!\d[.,])(?:[1-9]\d{0,2}(?:(?:,\d{3}){1,9}|(?:[.'’\xa0\u202f]\d{3}){1,9})(?!\d)|\d{1,30}(?!\d))(?:[.,]\d+)?"
)
_CAPITALIZED = rf"{_CAPITAL}[\w'’&-]*"
_NAME = re.compile(
    rf"(?<![\w'’-]){_CAPITALIZED}(?:(?: (?:of|the|de|von|van))* {_CAPITALIZED}|(?<=\b\w)\. {_CAPITALIZED})*"
)


def sentences(text: str) -> list[Span]:
    """In order, without the space between them. Headings, list items and table rows count as sentences."""
    spans: list[Span] = []
    start = 0
    for end in (*_ends(text), len(text)):
        while start < end:
            stop = end
            if end - start > _LONGEST_SENTENCE:
                window = start + _LONGEST_SENTENCE // 2, start + _LONGEST_SENTENCE
                stop = next((at for mark in ("\n", "; ", " ") if (at := text.rfind(mark, *window) + 1)), window[1])
            if piece := text[start:stop].strip():
                first = text.index(piece[0], start)
                spans.append((first, first + len(piece)))
            start = stop
    return spans


def _ends(text: str) -> Iterator[int]:
    line_start = 0
    rows = [row.span() for row in _ROW.finditer(text)]
    for mark in _BREAK.finditer(text):
        # The row that this mark is in, or that follows it directly.
        row = rows[place - 1] if (place := bisect_right(rows, (mark.end(), len(text)))) else (0, -1)
        if mark.start() <= row[1]:
            if mark[0] == "\n":
                yield (line_start := mark.end())
            continue
        at, following = mark.start(), _NEXT.match(text, mark.end(), mark.end() + 40)
        goes_on = following is not None and following[1].islower()
        if mark[0] == "\n":
            stands_alone = text[line_start] in "#|" or (at - line_start < _SHORT_LINE and not goes_on)
            if stands_alone or _NEW_BLOCK.match(text, mark.end()):
                yield mark.end()
            line_start = mark.end()
        elif mark[0][0] not in ".!?" or not (
            goes_on or _GERMAN.match(text, at) or (mark[0] == "." and _ABBREVIATION.search(text, max(at - 8, 0), at))
        ):
            yield mark.end()


def stems(text: str) -> set[str]:
    """The words that carry meaning, in any script, in a form that ignores most inflection."""
    return {_stem(term) for term in terms(text) if term not in ENGLISH_STOP_WORDS}


def wording(text: str) -> list[str]:
    """The stems of all its words, in order and without the figures."""
    return [_stem(term) for word in text.replace("n't", " not").replace("n’t", " not").split() for term in _own(word)]


def _own(word: str) -> list[str]:
    return [term for term in terms(word.lower()) if not any(map(str.isdigit, term)) and term not in _DIGITS]


def _stem(term: str) -> str:
    is_english = term.isascii() and term.isalpha() and term not in ENGLISH_STOP_WORDS
    return _DIGITS.get(term) or (_ENDING.sub("", term) if is_english else term)


def figures(text: str) -> set[float]:
    """The numbers in it, without their signs. "1,325.00" and "1.325,00" are the same, and so are "two" and "2"."""
    words = [*terms(text.lower().replace("-", " ")), ""]
    spelt: set[float] = set()
    for before, word, after in zip(["", *words], words, words[1:], strict=False):
        if word in _DIGITS and (word != "one" or _stem(after) in DURATIONS or before in _DIGITS):
            tens = int(_DIGITS.get(before, 0))
            is_joined = tens >= 20 and int(_DIGITS[word]) < 10
            spelt = (spelt - {tens} if is_joined else spelt) | {float(_DIGITS[word]) + tens * is_joined}
    return spelt | {value_of(match[0]) for match in FIGURE.finditer(text)}


def value_of(figure: str) -> float:
    """A lone comma before three digits groups thousands, and a lone point never does."""
    *groups, last = "".join(one if one.isdigit() else " " for one in figure).split()
    marks = [one for one in figure if not one.isdigit()]
    is_whole = not marks or (len(last) == 3 and groups != ["0"] and len(set(marks)) == 1 and marks != ["."])
    return float("".join(groups) + "." * (not is_whole) + last)


def is_year(value: float) -> bool:
    return value.is_integer() and 1900 <= value < 2100


def months(text: str) -> list[int]:
    """Those that it names, in order. "May" and short forms such as "mar" count only with a capital."""
    words = "".join(one if one.isalpha() else " " for one in text).split()
    named = (word for place, word in enumerate(words) if len(word) > 3 or (word.istitle() and place))
    return [month for word in named if (month := month_of(word))]


def names(text: str) -> list[str]:
    """Runs of capitalized words, in order. One word that merely opens a sentence is no name."""
    found = []
    for start, end in sentences(text):
        for match in _NAME.finditer(text, start, end):
            words = match[0].split()
            opens = not any(map(str.isalpha, text[start : match.start()]))
            while words and words[0].lower() in ENGLISH_STOP_WORDS:
                words, opens = words[1:], False
            if len(words) > opens:
                found.append(re.sub(r"['’]s$", "", " ".join(words)))
    return list(dict.fromkeys(found))
