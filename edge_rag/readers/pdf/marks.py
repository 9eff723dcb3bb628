"""What a piece of printed text looks like: the mark of a list, an amount, a year, the end of a sentence."""

import re

from edge_rag.readers.pdf.page import Line, joined

_BULLETS = ">•◦▪▫■□●○‣⁃∙·►▶▸➢➤➔→⇨❖◆◇♦✓✔✱✲✳❋∗*–—\x80-\x9f\ue000-\uf8ff-"
_BULLET = re.compile(f"[{_BULLETS}o]")
_BOX = re.compile(r"\[[x ]\]")
_NUMBER = re.compile(r"\(?(\d{1,2}|[a-zA-Z]|[ivx]{1,5}|[IVX]{1,5})[.)]|\d{3}\.|\d{1,2}(\.\d{1,2}){1,4}\.?|\[\d{1,3}\]")
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SGD|HKD|SEK|NOK|DKK|PLN|CZK|ZAR|BRL|MXN"
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$£€¥₹₩₽]|Rs\.?|{_CODES})"
_DIGITS = r"\d[\d.,'’ \u00a0\u202f]*|\.\d+"
_UNIT = r"[%x×kKMB]|kr\.?|zł|CR|DR|Cr|Dr|bps|pts?"
_AMOUNT = re.compile(
    rf"[-+−–(<>~≈±]{{0,2}} ?{_CURRENCY}? ?[-+−–(]? ?(?:{_DIGITS})\)? ?(?:{_UNIT}|{_CURRENCY})? ?[-)]?"
    r" ?(?:[*†‡]+|\^\S+|\(\w\)|[(±↑↓].{0,12})?"
)
_NIL = re.compile(rf"{_CURRENCY}? ?[-–—−]{{1,3}} ?%?|(?i:nil|n/[am]|n\.a\.)|NA|NM")
_PERIOD = re.compile(r"(19|20)\d\d([-–/](\d\d){1,2})? ?(\(\w\)|\*+|\^\S+)?|\d\d?[./]\d\d?[./](\d\d){1,2}")
_DATE = re.compile(r"\d{1,2}[ ./-]([^\W\d]{3,9}\.?|\d{1,2}[./-]\d{2,4})\b|\d{4}-\d\d-\d\d|[^\W\d]{3,9}\.? \d{1,2}\b")
# A footnote's number may follow the stop, but "2.5" ends nothing.
_SENTENCE_END = re.compile(r"""(?!(?<=\d)[.:]\d)[.!?:;。！？：；؟।][)"'”’」』]*(\^?\d{1,3})?$""")


def is_bullet(text: str) -> bool:
    return bool(_BULLET.fullmatch(text))


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def is_mark(text: str) -> bool:
    return bool(_BULLET.fullmatch(text) or _NUMBER.fullmatch(text) or _BOX.fullmatch(text))


def mark_of(line: Line) -> str:
    """The bullet, number or box with which a line begins, if any."""
    if len(line.words) < 2 or not is_mark(mark := line.words[0].text) or not line.text.startswith(mark):
        return ""
    # "o" is a word, "J." an initial and "1.5" a quantity, unless a tab follows.
    is_doubtful = mark in "o–—>" or (mark[0].isupper() and mark[-1] == ".") or mark[-1].isdigit()
    is_set_off = line.words[1].left - line.words[0].right > 0.45 * line.height
    is_clause = mark[-1].isdigit() and line.words[1].text.istitle() and len(line.words[1].text) > 2
    return mark if is_set_off or is_clause or not is_doubtful else ""


def attached(row: list[Line]) -> list[Line]:
    """A row in which each mark is one with the text after it."""
    lines: list[Line] = []
    for line in row:
        before = lines[-1] if lines else None
        if (
            before
            and line.words
            and is_mark(before.text)
            and line.left - before.right < 6 * line.height
            and not is_figure(line.text)
        ):
            lines[-1] = joined([before, line])
        else:
            lines.append(line)
    return lines


def is_figure(text: str) -> bool:
    """A number, with or without its sign and unit; or the dash that stands for none."""
    return len(text) < 32 and bool(_AMOUNT.fullmatch(text) or _NIL.fullmatch(text))


def is_period(text: str) -> bool:
    return bool(_PERIOD.fullmatch(text))


def is_date(text: str) -> bool:
    """Whether a text begins with what may be a day and a month."""
    return bool(_DATE.match(text))


def is_amount(text: str) -> bool:
    """A figure that is not likely to name a column, as a year or the day of a date may."""
    return is_figure(text) and not is_period(text) and text[-1] != ","


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text[-8:]))
