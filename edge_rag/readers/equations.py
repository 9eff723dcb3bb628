"""Equations, written on one line as in (a+b)/2 and x^2. They come as Office Math, MathML or Equation Editor's MTEF."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from edge_rag.readers.package import Element, attribute, name_of

UNREAD = "[equation]"

_ONE_TERM = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d]+|\S|\([^()]*\)")
# Mathematical italics and the like, which no search for the plain letter would find.
_STYLED_LETTER = re.compile("[\U0001d400-\U0001d7ff\u210e]")
# Parts a fraction or a power from what it would run into, so that 2½ is not 21/2. It is a noncharacter.
_GAP = "\ufdd3"
_NEEDED_GAP = re.compile(rf"(?<=[\w)]){_GAP}+(?=[\w(])")
_UNSEEN = str.maketrans({"\u2061": _GAP, "\u2062": _GAP, "\u2063": ",", "\u2064": " ", "\u200b": ""})


def office_math(element: Element) -> str:
    return _finished(_office(element))


def mathml(element: Element) -> str:
    return _finished(_mathml(element))


def mtef(data: bytes) -> str:
    """The stream "Equation Native". Only version 3, that of the editor which came with Office, is read."""
    if data[28:29] != b"\3":
        return UNREAD
    try:
        return _finished("".join(text for _, text in _mtef_objects(iter(data[33:]))))
    except (StopIteration, ValueError):
        return UNREAD


def _finished(text: str) -> str:
    text = _STYLED_LETTER.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text.translate(_UNSEEN))
    return " ".join(_NEEDED_GAP.sub(" ", text).replace(_GAP, "").split())


def _term(text: str) -> str:
    text = text.strip(f" {_GAP}")
    return text if _ONE_TERM.fullmatch(text) else f"({text})"


def _fraction(above: str, below: str) -> str:
    return f"{_GAP}{_term(above)}/{_term(below)}{_GAP}"


def _scripts(lower: str = "", upper: str = "") -> str:
    marked = (mark + _term(text) for mark, text in (("_", lower), ("^", upper)) if text.strip())
    return "".join(marked).replace("^′", "′") + _GAP


def _root(body: str, degree: str = "") -> str:
    return f"{_term(body)}^(1/{_term(degree)}){_GAP}" if degree.strip() else f"{_GAP}√{_term(body)}{_GAP}"


def _matrix(rows: Iterable[Iterable[str]]) -> str:
    return "; ".join(", ".join(filter(None, row)) for row in rows)


def _office(element: Element) -> str:
    name = name_of(element)

    def parts(kind: str, parent: Element = element) -> list[str]:
        return [_office(child) for child in parent if name_of(child) == kind]

    def part(kind: str) -> str:
        return "".join(parts(kind))

    def setting(kind: str, default: str) -> str:
        found = element.find(f"{{*}}{name}Pr/{{*}}{kind}")
        return default if found is None else attribute(found, "val")

    match name:
        case "t":
            return element.text or ""
        case "r" if (text := part("t"))[1:].isalpha() and attribute(element.find("{*}rPr/{*}sty"), "val") == "p":
            return f"{_GAP}{text}{_GAP}"  # An upright word, such as "sin".
        case "f" if setting("type", "") == "noBar":
            return f"{part('num')}; {part('den')}"
        case "f":
            return _fraction(part("num"), part("den"))
        case "sSub" | "sSup" | "sSubSup":
            return part("e").rstrip(_GAP) + _scripts(part("sub"), part("sup"))
        case "sPre":
            return _GAP + _scripts(part("sub"), part("sup")) + part("e")
        case "rad":
            return _root(part("e"), part("deg"))
        case "d":
            return setting("begChr", "(") + setting("sepChr", "|").join(parts("e")) + setting("endChr", ")")
        case "nary":
            return f"{setting('chr', '∫')}{_scripts(part('sub'), part('sup'))} {part('e')}"
        case "limLow":
            return part("e") + _scripts(lower=part("lim"))
        case "limUpp":
            return part("e") + _scripts(upper=part("lim"))
        case "func":
            return _GAP + part("fName") + _GAP + part("e")
        case "acc":
            return _term(part("e")) + setting("chr", "\u0302")
        case "bar":
            return _term(part("e")) + ("\u0305" if setting("pos", "") == "top" else "\u0332")
        case "m":
            return _matrix(parts("e", row) for row in element.iterfind("{*}mr"))
        case "eqArr":
            return "; ".join(parts("e")).replace("&", "")
        case "oMathPara":
            return "; ".join(parts("oMath"))
        case "del" | "moveFrom":
            return ""
    return "" if name.endswith("Pr") else "".join(map(_office, element))


def _mathml(element: Element) -> str:
    name = name_of(element).rpartition(":")[2]
    if name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    if name in ("mi", "mn", "mo", "ms", "mtext", "mspace"):
        text = "".join(element.itertext()).strip()
        return f" {text} " if name in ("mtext", "mspace") else f"{_GAP}{text}{_GAP}" if text[1:].isalpha() else text
    parts = [_mathml(child) for child in element]
    first, second, third = [*parts, "", "", ""][:3]
    match name:
        case "mfrac" if element.get("linethickness", "").rstrip("ptxem") == "0":
            return f"{first}; {second}"
        case "mfrac":
            return _fraction(first, second)
        case "mover" if element.get("accent") == "true" or (len(second) == 1 and not second.isalnum()):
            return _term(first) + second
        case "msup" | "mover":
            return first.rstrip(_GAP) + _scripts(upper=second)
        case "msub" | "munder" | "msubsup" | "munderover":
            return first.rstrip(_GAP) + _scripts(second, third)
        case "mmultiscripts":
            split = next((at for at, child in enumerate(element) if name_of(child) == "mprescripts"), len(parts))
            return _scripts(*parts[split + 1 :][:2]) + first + _scripts(*parts[1:split][:2])
        case "msqrt":
            return _root("".join(parts))
        case "mroot":
            return _root(first, second)
        case "mfenced":
            return element.get("open", "(") + element.get("separators", ",")[:1].join(parts) + element.get("close", ")")
        case "mtable":
            return "; ".join(parts)
        case "mtr" | "mlabeledtr":
            return _matrix([parts])
    return "".join(parts)


_END, _LINE, _CHARACTER, _TEMPLATE, _PILE, _MATRIX, _EMBELLISHMENT, _RULER, _FONT, _SIZE = range(10)
_FENCES = ("⟨⟩", "()", "{}", "[]", "||", "‖‖", "⌊⌋", "⌈⌉", "[[", "]]", "][", "[)", "(]")
_BIG_OPERATORS = dict(zip(range(21, 39), "∫∬∭∮∯∰  ∑∑∏∏∐∐⋃⋃⋂⋂", strict=True))


def _mtef_objects(data: Iterator[int]) -> list[tuple[int, str]]:
    """The kinds and texts of a list of records, up to its end. A tag holds a kind, and options in its upper half."""

    def take(count: int) -> bytes:
        return bytes([next(data) for _ in range(count)])

    def lines() -> list[str]:
        return [text for kind, text in _mtef_objects(data) if kind in (_LINE, _PILE)]

    objects = []
    while (tag := next(data, _END)) & 15 != _END:
        kind, text = tag & 15, ""
        if tag & 0x80 and kind <= _EMBELLISHMENT and take(2) == b"\x80\x80":  # A nudge, in a short form or a long one.
            take(4)
        if kind == _LINE:
            take(2 if tag & 0x40 else 0)
            text = "" if tag & 0x10 else "".join(text for _, text in _mtef_objects(data))
        elif kind == _CHARACTER:
            text = chr(int.from_bytes(take(3)[1:], "little"))
            text = " " if unicodedata.category(text) == "Co" else text
            text += "".join(mark for _, mark in _mtef_objects(data)) if tag & 0x20 else ""
        elif kind == _TEMPLATE:
            text = _mtef_template(take(3)[0], lines())
        elif kind == _PILE:
            take(2)
            text = "; ".join(lines())
        elif kind == _MATRIX:
            rows, columns = take(5)[3:]
            take((rows + 4) // 4 + (columns + 4) // 4)
            cells = lines()
            text = _matrix(cells[at : at + columns] for at in range(0, len(cells), columns))
        elif kind == _EMBELLISHMENT:
            text = {2: "\u0307", 5: "′", 6: "″", 8: "\u0303", 9: "\u0302", 10: "\u0338", 17: "\u0305"}.get(
                take(1)[0], ""
            )
        elif kind == _RULER:
            take(3 * take(1)[0])
        elif kind == _FONT:
            take(2)
            while next(data):
                pass
        elif kind == _SIZE:
            take({101: 2, 100: 3}.get(take(1)[0], 1))
        objects.append((kind, text))
    return objects


def _mtef_template(selector: int, slots: list[str]) -> str:
    first, second, third = [*slots, "", "", ""][:3]
    if selector < len(_FENCES):
        return _FENCES[selector][0] + first + _FENCES[selector][1]
    match selector:
        case 13:
            return _root(first, second)
        case 14 | 41:
            return _fraction(first, second)
        case 15 | 44:
            return _scripts(first, second)
    if operator := _BIG_OPERATORS.get(selector, "").strip():
        return f"{operator}{_scripts(second, third)} {first}"
    return first + _scripts(second, third)
