"""Symbol and dingbat fonts, in which the letter "m" is a μ and "þ" a ticked box.

Files hold such a character either as its byte, or as that byte plus U+F000.
"""

from functools import lru_cache

# From 0x20 to 0x7E, and from 0xA0 to 0xF8. A space stands for a piece of a tall bracket, or for nothing.
_SYMBOL_LOW = " !∀#∃%&∋()*+,-./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
_SYMBOL_HIGH = " ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑           ⟩∫      "
_SYMBOL = dict(enumerate(_SYMBOL_LOW, 0x20)) | dict(enumerate(_SYMBOL_HIGH, 0xA0))
# The dingbats that mean something, by the character that is typed for each. The rest are ornaments.
_DINGBATS = {
    "wingdings": {
        "☐": "opqr¨",
        "☒": "xý",
        "☑": "þ",
        "✓": "ü",
        "✗": "û",
        "●": "l",
        "○": "m¡",
        "◉": "¤",
        "■": "n",
        "★": "«",
        "☺": "J",
        "😐": "K",
        "☹": "L",
        "👍": "C",
        "👎": "D",
        "☎": "(",
        "✉": "*+",
        "←": "ßçï",
        "→": "àèð",
        "↑": "áéñ",
        "↓": "âêò",
        "↔": "ó",
        **{chr(0x2460 + index): chr(0x81 + index) + chr(0x8C + index) for index in range(10)},
    },
    "wingdings 2": {"☐": "£*05", "☒": "QST", "☑": "R", "✓": "P", "✗": "OÍÎÏÐÑÒÓ", "●": "\x97\x98", "○": "\x99\x9a"},
    "wingdings 3": {"←": "!f\x83", "→": '"g', "↑": "#h", "↓": "$i", "▲": "p", "▼": "q", "◀": "t", "▶": "u"},
    "webdings": {"✓": "a", "✗": "r", "☐": "c", "■": "g", "●": "n=", "▲": "5", "▼": "6"},
    "zapfdingbats": {"✓": "34", "✗": "5678", "☐": "opqr", "●": "l", "○": "m", "■": "n", "★": "H", "☎": "%"},
}
_OTHER_NAMES = {"symbol mt": "symbol", "symbolmt": "symbol", "zapf dingbats": "zapfdingbats"}
# Text that was pasted out of Symbol keeps its codes, but loses its font.
_STRAYS = {0xF000 + code: _SYMBOL[code] for code in b"m-\xa3\xb0\xb1\xb3\xb4\xb7"}


def shown(text: str, font: str) -> str:
    """The characters that a person sees, when the text is set in the font."""
    table = _table(font)
    return text if table is _STRAYS and text.isascii() else text.translate(table)


def is_symbolic(font: str) -> bool:
    return _table(font) is not _STRAYS


@lru_cache(256)
def _table(font: str) -> dict[int, str]:
    name = font.strip("'\" ").lower()
    name = _OTHER_NAMES.get(name, name)
    if name == "symbol":
        table = _SYMBOL
    elif name in _DINGBATS:
        table = dict.fromkeys(range(0x21, 0x100), "•") | {0x20: " ", 0xA0: " "}
        table |= {ord(typed): seen for seen, all_typed in _DINGBATS[name].items() for typed in all_typed}
    else:
        return _STRAYS
    return table | {0xF000 + code: seen for code, seen in table.items()}
