"""Where a document states what a model said, though the model wrote it in another form."""

import json
import re

from edge_rag.answering.values import as_figure, as_words
from edge_rag.answering.words import FIGURE, Span
from edge_rag.index import dates

_VALUE = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|-?\d[\d.,]*|null)(?=[\s,\]]*\Z)""")
_LABEL = re.compile(r"^[^:]{1,60}: ")
_MONTH = re.compile(r"\d{4}-\d\d")
_CURRENCY = r"(?:[$€£¥₹]|[A-Z]{3})"
_AMOUNT = re.compile(rf"[-−]?{_CURRENCY}? ?[-−]?{FIGURE.pattern} ?{_CURRENCY}?")
_SIGN_BEFORE = re.compile(r"(?:(?<![\w-])[-−])?[$€£¥₹]?\Z")
_UNIT_AFTER = re.compile(r"[ \xa0]?(?:[$€£¥₹%](?! ?\d)|(?:working )?(?:minute|hour|day|week|month|year)s?\b)")
_NUMBERING = re.compile(r"^[#( ]*\d{1,3}[.)] ", re.MULTILINE)


def as_stated(said: str, text: str) -> Span | None:
    """`said` is a JSON value, perhaps cut short. An amount or a date never keeps a label that the model copied."""
    whole = " ".join(_decoded(said).split()).strip(". ")
    rest = _LABEL.sub("", whole, 1)
    values = [rest] if _AMOUNT.fullmatch(rest) or dates.parse(rest) else [whole, rest]
    return next((span for value in values if value and (span := _find(value, text))), None)


def is_marked_as(field: str, text: str, start: int, end: int) -> bool:
    """Whether the text itself shows the span to be that field: by its words on the same line, or by being a date."""
    if field.lower() == "date":
        return bool(dates.stated(f"Date: {text[start:end]}"))
    label = text[text.rfind("\n", 0, start) + 1 : start].rpartition("|")[2].lower()
    return all(word in label for word in field.lower().split())


def _decoded(said: str) -> str:
    """Of a list or an object, its first value. A number keeps its digits as they were written."""
    if not (value := _VALUE.search(said)):
        return ""
    try:
        return str(json.loads(value[0], strict=False, parse_float=str, parse_int=str) or "")
    except ValueError:
        return value[0].strip('"')


def _find(value: str, text: str) -> Span | None:
    if (day := dates.parse(value)) or _MONTH.fullmatch(value):
        return as_words(value, text) or dates.span_of(str(day or value), text)
    if not _AMOUNT.fullmatch(value):
        return as_words(value, text)
    # A model writes "four months" as 4, which is not the 4 that numbers a clause.
    text = _NUMBERING.sub(lambda number: " " * len(number[0]), text)
    if not (span := as_words(value, text) or as_figure(value, text)):
        return None
    # An amount has the sign and the unit that the document gives it.
    before, after = _SIGN_BEFORE.search(text, max(span[0] - 2, 0), span[0]), _UNIT_AFTER.match(text, span[1])
    return before.start() if before else span[0], after.end() if after else span[1]
