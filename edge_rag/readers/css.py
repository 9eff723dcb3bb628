"""As much of a page's style as says whether its text is seen, struck out or raised.

Only selectors of one element's own tag, classes and id are applied. Other rules may show what these hide, so they are
remembered as doubts.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

Style = dict[str, str]

_PROPERTIES = {"display", "visibility", "opacity", "color", "background", "background-color", "background-image"}
_PROPERTIES |= {"font-size", "font-family", "font-weight", "text-decoration", "text-decoration-line", "vertical-align"}
_PROPERTIES |= {"height", "max-height", "width", "max-width", "overflow", "overflow-y", "left", "top", "text-indent"}
_PROPERTIES |= {"position", "list-style-type", "list-style", "white-space", "transform", "transition", "animation"}
_PROPERTIES |= {"background-clip", "-webkit-background-clip", "font", "gap", "justify-content", "flex-direction"}
_COMMENT = re.compile(r"/\*.*?(?:\*/|$)|<!--|-->", re.S)
_TOKEN = re.compile(r"([^{}]*)([{}]|$)")
_SIMPLE = re.compile(r"([a-zA-Z][\w-]*)?((?:[.#][\w-]+)*)")
_NAME = re.compile(r"[.#][\w-]+")
_ZERO = re.compile(r"[0.]+[a-z%]*")
_TINY = re.compile(r"[0.]+[a-z%]*|(0?\.\d+|1(\.0+)?)(px|pt)")
_FAR_OFF = re.compile(r"-(\d{4,}(px|pt)|\d{3,}(r?em|vw|vh))")
_CLEAR = re.compile(
    r"transparent|(rgb|hsl)a?\((?:[^,/()]*,[^,/()]*,[^,/()]*,|[^/()]*/)\s*0*\.?0+%?\s*\)|#\w{3}0|#\w{6}00"
)
_HEXADECIMAL = re.compile("#[0-9a-f]{6}")
# Of 255, in each channel.
_FAINTEST_CONTRAST = 5
_SHOWING = {"display", "visibility", "opacity", "max-height", "height", "left", "top"}
_PAINTING = {"font-size", "color", "background", "background-color", "background-image"}
_MOST_RULES_A_NAME = 50


class _Rule(NamedTuple):
    weight: tuple[int, int, int, int]
    names: frozenset[str]
    style: Style


class Sheet:
    def __init__(self) -> None:
        self._rules: dict[str, list[_Rule]] = defaultdict(list)
        self._count = 0
        self.has_counters = False
        self._shown: set[str] = set()
        self._repainted: set[str] = set()

    def add(self, text: str) -> None:
        preludes: list[str] = []
        conditions = 0
        self.has_counters |= "counter" in text
        for token in _TOKEN.finditer(_COMMENT.sub("", text)):
            if token[2] == "{":
                preludes.append(token[1].rpartition(";")[2].strip())
                conditions += _is_condition(preludes[-1])
            elif preludes:
                prelude = preludes.pop()
                conditions -= _is_condition(prelude)
                if not prelude.startswith("@") and (style := declarations(token[1])):
                    for selector in prelude.split(","):
                        self._add_rule(selector.strip(), style, bool(conditions))

    def style(self, tag: str, attributes: Mapping[str, str]) -> Style:
        style: Style = {}
        if self._rules:
            names = _names(tag, attributes)
            rules = (rule for name in names for rule in self._rules.get(name, ()) if rule.names <= names)
            for rule in sorted(rules, key=lambda rule: rule.weight):
                style |= rule.style
        return style | declarations(attributes["style"]) if "style" in attributes else style

    def may_show(self, tag: str, attributes: Mapping[str, str]) -> bool:
        """Whether some rule shows the element in another state: when hovered over, say, or with one more class."""
        return not self._shown.isdisjoint(_names(tag, attributes))

    def may_paint(self, tag: str, attributes: Mapping[str, str]) -> bool:
        """Whether a rule that is not applied may set the element's size of type or its colours."""
        return bool(self._repainted) and not self._repainted.isdisjoint(_names(tag, attributes))

    def _add_rule(self, selector: str, style: Style, is_conditional: bool) -> None:
        simple = _SIMPLE.fullmatch(selector)
        subject = re.split(r"[\s>+~]", selector)[-1]
        names = _NAME.findall(subject)
        is_plain = simple and selector and not is_conditional
        keys = names or re.findall(r"^\w+", subject.lower())
        if not is_plain and not _PAINTING.isdisjoint(style):
            self._repainted.update(keys)
        if (not is_plain or len(names) > 1) and not _SHOWING.isdisjoint(style) and not hides(style):
            self._shown.update(keys if ":" in selector else names)
        if simple and is_plain:
            names += [simple[1].lower()] if simple[1] else []
            self._count += 1
            weight = (selector.count("#"), selector.count("."), bool(simple[1]), self._count)
            rules = self._rules[names[0]]
            rules.append(_Rule(weight, frozenset(names), style))
            del rules[:-_MOST_RULES_A_NAME]


def declarations(text: str) -> Style:
    pairs = (declaration.partition(":") for declaration in _COMMENT.sub("", text.lower()).split(";"))
    style = {name.strip(): value.partition("!")[0].strip() for name, _, value in pairs if name.strip() in _PROPERTIES}
    if size := re.search(r"(?<![\w.])(0|[\d.]{1,8}(px|pt|r?em|%))(?![\w.])", style.get("font", "")):
        style.setdefault("font-size", size[0])
    return style


def hides(style: Style) -> bool:
    """Whether nothing within an element is seen, whatever its own style."""
    if style.get("display") == "none" or _ZERO.fullmatch(style.get("opacity", "")):
        return True
    is_clipped = style.get("overflow", style.get("overflow-y")) in ("hidden", "clip")
    if is_clipped and any(
        _TINY.fullmatch(style.get(name, "")) for name in ("height", "max-height", "width", "max-width")
    ):
        return True
    offsets = ("text-indent", "left", "top") if "position" in style else ("text-indent",)
    return any(_FAR_OFF.fullmatch(style.get(name, "")) for name in offsets)


def spaces_out(style: Style) -> bool:
    """Whether an element's children stand apart, even where no space is written between them."""
    display = style.get("display", "")
    is_spread = "space" in style.get("justify-content", "") or "column" in style.get("flex-direction", "")
    return display.endswith("grid") or (display.endswith("flex") and (is_spread or "gap" in style))


def is_tiny(size: str, was_tiny: bool) -> bool:
    """Whether type of a size cannot be read, given its parent's."""
    is_relative = not size or (size.endswith(("%", "em", "inherit", "er")) and not size.endswith("rem"))
    return bool(_TINY.fullmatch(size)) or (was_tiny and is_relative)


def colour(value: str) -> str:
    """One spelling for a colour, "clear" for any that is transparent, and "" for none."""
    value = value.strip().lower()[:100]
    if _CLEAR.fullmatch(value):
        return "clear"
    if channels := re.fullmatch(r"rgb\(\s*(\d+)[,\s]+(\d+)[,\s]+(\d+)\s*\)", value):
        return "#" + "".join(f"{int(channel):02x}" for channel in channels.groups())
    value = f"#{value}" if _HEXADECIMAL.fullmatch(f"#{value}") else value.partition(" none")[0]
    if re.fullmatch(r"#\w{3}", value):
        return "#" + "".join(digit * 2 for digit in value[1:])
    return {"white": "#ffffff", "black": "#000000", "inherit": "", "none": ""}.get(value, value)


def blends(text: str, background: str) -> bool:
    """Whether letters of one `colour` cannot be made out on another."""
    if _HEXADECIMAL.fullmatch(text) and _HEXADECIMAL.fullmatch(background):
        channels = zip(bytes.fromhex(text[1:]), bytes.fromhex(background[1:]), strict=True)
        return all(abs(a - b) < _FAINTEST_CONTRAST for a, b in channels)
    return text in ("clear", background or "clear")


def _is_condition(prelude: str) -> bool:
    return prelude.startswith("@") and " ".join(prelude.split()) not in ("@media screen", "@media all")


def _names(tag: str, attributes: Mapping[str, str]) -> set[str]:
    return {tag, f"#{attributes.get('id', '')}", *(f".{name}" for name in attributes.get("class", "").split())}
