"""Web pages, as a visitor reads them: with every panel unfolded, and without scripts, navigation or unseen text."""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

from lxml import etree

from edge_rag.readers import block_tables, css, equations, inline, numbering
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import About, Block, Field, Heading, Paragraph, Verbatim
from edge_rag.readers.package import Element, integer
from edge_rag.readers.runs import PLAIN, Look, Runs
from edge_rag.readers.source import Source

Attributes = Mapping[str, str]

_CHARSET = re.compile(rb"""<(?:meta[^>]{0,200}?charset|\?xml[^>]{0,50}?encoding)\s*=\s*["']?([\w:.-]+)""", re.I)
# XHTML allows these, but to an HTML parser they open an element that swallows the rest of the page.
_SELF_CLOSED = re.compile(r"<(script|style|title|textarea|iframe)\b[^<>]*/>", re.I)
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.I)
_SPACES = re.compile(r"[^\S\n]+")
_SITE = re.compile(r"https?://(?:www\.)?([^/?#\s]+)")
_SAVED_FROM = re.compile(r"saved from url=\(\d+\)(\S+)")
_LEVELS = {f"h{level}": level for level in range(1, 7)}
_DROPPED = {"script", "style", "nav", "template", "noscript", "iframe", "datalist", "rt", "rp", "xml", "desc"}
_NAVIGATION_ROLES = {"navigation", "search", "menu", "menubar", "toolbar"}
_NAVIGATION_NAMES = {"nav", "navbar", "navigation", "navbox", "breadcrumb", "breadcrumbs", "skip-link"}
_NAVIGATION_NAMES |= {"headerlink", "interlanguage-link", "mw-editsection"}
# The drawn twins of equations that are also there as MathML.
_NAVIGATION_NAMES |= {"katex-html", "MathJax_Preview"}
_BLOCKS = {
    *_LEVELS,
    *("address", "article", "aside", "blockquote", "button", "caption", "center", "details", "div", "dl", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "legend", "main", "ol", "p", "pre", "section"),
    *("summary", "table", "text", "textarea", "ul", "li", "tr", "td", "th", "dt", "dd"),
}
_ROLES = {"table": "table", "grid": "table", "row": "tr", "cell": "td", "gridcell": "td", "rowheader": "td"}
_ROLES |= {"columnheader": "th"}
_LIST_STYLES = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A", "lower-roman": "i"}
_LIST_STYLES |= {"upper-roman": "I", "lower-greek": "α", "decimal-leading-zero": "01", "decimal": "1"}
_LIST_STYLES |= dict.fromkeys(("none", "disc", "circle", "square"), "bullet")
_DATES = {"article:published_time", "date", "dc.date", "dc.date.issued", "dcterms.issued", "datepublished"}
# What pages call the things that open on a click, the attributes that scripts open them by, and what fades in.
_FOLDING = re.compile(
    r"accordion|collaps|expand|toggl|disclos|spoiler|faq|answer|panel|pane\b|fold|more\b|details\b|slide|carousel"
    r"|(?<![a-z])tab(?!le|index)|mathml",
    re.I,
)
_SWITCHED = re.compile(rf"aria-labelledby|data-state|[xv]-(show|cloak)|ng-(show|hide)|{_FOLDING.pattern}")
_APPEARING = re.compile(r"reveal|fade|anim|appear|slide|scroll|\b(wow|aos|w-id|tab)\b", re.I)
_MOVING = {"transform", "transition", "animation"}
# The ids that a control points at, or that a script names.
_TARGET = re.compile(
    r"""(?:aria-controls|popovertarget|data-[\w-]{1,30})=["']?#?([^"'<>]{1,200})|["'(,]#?([\w:.-]{1,80})["']\s*[,)]|href=["']?#([^"'\s<>]{1,80})"""
)
_UNFILLED_INPUTS = {"hidden", "password", "submit", "button", "reset", "image", "file", "search"}
_DEEPEST_TABLE = 60


def read(source: Source) -> Iterator[Block]:
    markup = _markup(source.whole(), source.charset)
    page = _Page(markup, sign_of_life=source.reading.sign_of_life)
    # A page may be hidden whole until its scripts have run. One that they draw has only a title.
    blocks = page.blocks or _Page(markup, shows_all=True).blocks or [Paragraph(page.title)]
    yield About(page.title, page.date)
    yield from blocks


def fragment(data: bytes, declared: str | None = None, sheet_at: Callable[[str], str] | None = None) -> list[Block]:
    """The blocks of a chapter or a note. `sheet_at` gives the text of a style sheet that it links to."""
    return _Page(_markup(data, declared), sheet_at=sheet_at).blocks


def mail_body(data: bytes, declared: str | None = None) -> list[Block]:
    """Mail runs no scripts, so nothing in it unfolds."""
    return _Page(_markup(data, declared), is_mail=True).blocks


def _markup(data: bytes, declared: str | None) -> str:
    if not declared and (match := _CHARSET.search(data, 0, 1 << 14)):
        declared = match[1].decode()
    return _END_OF_PAGE.sub("", _SELF_CLOSED.sub("", decode(data, declared))).replace("\0", "") or " "


def _parse(markup: str, target: object) -> None:
    # Events rather than a tree: libxml2 stops building one, silently, where unclosed tags nest too deep.
    parser = etree.HTMLParser(target=target, huge_tree=True)  # type: ignore[call-overload]
    parser.feed(markup)
    parser.close()


class _Survey:
    """What must be known before the text is read: the styles, the page's own site, and the lengths of its lists."""

    def __init__(self, markup: str, sheet_at: Callable[[str], str] | None) -> None:
        self.sheet = css.Sheet()
        self.has_unknown_styles = False
        self.site = ""
        self.date: datetime.date | None = None
        self.list_lengths: list[int] = []
        self._sheet_at = sheet_at
        self._open_lists: list[int] = []
        self._style: list[str] | None = None
        if saved := _SAVED_FROM.search(markup, 0, 2000):
            self.site = _site(saved[1])
        _parse(markup, self)

    def start(self, tag: str, attributes: Attributes) -> None:
        if tag == "style" and "print" not in attributes.get("media", ""):
            self._style = []
        elif tag == "link" and "stylesheet" in attributes.get("rel", "") and self._sheet_at:
            self.sheet.add(self._sheet_at(attributes.get("href", "")))
        elif tag == "link" and "stylesheet" in attributes.get("rel", ""):
            self.has_unknown_styles = True
        elif tag == "base" or (tag == "link" and attributes.get("rel") == "canonical"):
            self.site = self.site or _site(attributes.get("href", ""))
        elif tag == "meta":
            name = (attributes.get("property") or attributes.get("name") or attributes.get("itemprop", "")).lower()
            self.site = self.site or (_site(attributes.get("content", "")) if name == "og:url" else "")
            with suppress(ValueError):
                if name in _DATES and not self.date:
                    self.date = datetime.date.fromisoformat(attributes.get("content", "")[:10])
        elif tag in ("ol", "ul"):
            self._open_lists.append(len(self.list_lengths))
            self.list_lengths.append(0)
        elif tag == "li" and self._open_lists:
            self.list_lengths[self._open_lists[-1]] += 1

    def end(self, tag: str) -> None:
        if tag == "style" and self._style is not None:
            self.sheet.add("".join(self._style))
            self._style = None
        elif tag in ("ol", "ul") and self._open_lists:
            self._open_lists.pop()

    def data(self, text: str) -> None:
        if self._style is not None:
            self._style.append(text)

    def close(self) -> None:
        pass


@dataclass
class _List:
    style: str
    number: int
    step: int
    depth: int


@dataclass
class _Table:
    lines: list[block_tables.Line] = field(default_factory=list)
    boxes: list[block_tables.Box] = field(default_factory=list)
    caption: list[Block] = field(default_factory=list)
    # What the cells of the open row have been so far.
    are_headers: bool = True
    are_bold: bool = True
    # The first row of the open group, to whose end a span of 0 rows reaches.
    group_start: int = 0
    # Shown last, wherever they are written.
    foot: list[block_tables.Line] = field(default_factory=list)


@dataclass(slots=True)
class _State:
    """What an element passes on to those within it. `output` is where their blocks go."""

    output: list[Block]
    tag: str = ""
    look: Look = PLAIN
    level: int = 0
    is_invisible: bool = False
    is_tiny: bool = False
    colour: str = ""
    background: str = ""
    is_preformatted: bool = False
    keeps_lines: bool = False
    in_link: bool = False
    in_main: bool = False
    in_head: bool = False
    is_control: bool = False
    lays_out_boxes: bool = False
    # "dt" or "dd", within the term or the description of a list of definitions.
    definition: str = ""
    # How many more levels down a hidden element is taken for a panel of this one.
    folding_levels: int = 0
    items: _List | None = None
    table: _Table | None = None
    table_depth: int = 0
    spans: tuple[int, int] = (1, 1)


class _Page:
    """Collects the title and blocks from a parser's events."""

    def __init__(
        self,
        markup: str,
        is_mail: bool = False,
        shows_all: bool = False,
        sheet_at: Callable[[str], str] | None = None,
        sign_of_life: Callable[[], None] = lambda: None,
    ) -> None:
        self._sign_of_life = sign_of_life
        self._markup, self._is_mail, self._shows_all = markup, is_mail, shows_all
        self._survey = _Survey(markup, sheet_at)
        self.title, self.date = "", self._survey.date
        self.blocks: list[Block] = []
        # A mail is shown on white. A page's background may be set by a sheet that is not at hand.
        self._states = [_State(self.blocks, background="#ffffff" if is_mail else "")]
        self._runs = Runs()
        self._dropped_depth = self._list_count = 0
        self._item: tuple[str, int] | None = None
        self._term = ""
        self._follows_control = False
        # An element that is kept whole until it ends: an equation, a title or a list of choices.
        self._kept: list[Element] = []
        self._kept_texts: list[list[str]] = []
        # Blocks of nothing but links, outside the main text: menus, if the page turns out to have a main text.
        self._menus: set[int] = set()
        self._has_own_words = self._has_main = False
        _parse(markup, self)

    def start(self, tag: str, attributes: Attributes) -> None:
        self._sign_of_life()
        self._list_count += tag in ("ol", "ul")
        name = tag.rpartition(":")[2]
        if self._dropped_depth:
            self._dropped_depth += 1
        elif self._kept or name in ("math", "title", "select") or attributes.get("type", "").startswith("math/tex"):
            self._keep(name, attributes)
        elif self._is_navigation(tag, attributes) or (state := self._state(tag, attributes)) is None:
            self._dropped_depth = 1
        else:
            if state.tag in _BLOCKS:
                self._end_block()
            self._states.append(state)
            self._open(state, attributes)
        self._follows_control = False

    def end(self, tag: str) -> None:
        if self._dropped_depth:
            self._dropped_depth -= 1
        elif self._kept:
            element = self._kept.pop()
            element.text = re.sub("[\0-\x1f\ud800-\udfff\ufffe\uffff]", " ", "".join(self._kept_texts.pop()))
            if not self._kept:
                self._add_kept(element)
        elif len(self._states) > 1:
            if self._states[-1].tag in _BLOCKS:
                self._end_block()
            self._close(self._states.pop())

    def data(self, text: str) -> None:
        state = self._states[-1]
        if self._kept:
            self._kept_texts[-1].append(text)
        elif not self._dropped_depth:
            self._has_own_words |= not state.in_link and any(map(str.isalnum, text))
            # Type of no size is used to close the gaps between boxes, which still stand apart.
            look = state.look._replace(hidden=False) if text.isspace() else state.look
            self._runs.add(text if state.keeps_lines else text.replace("\n", " "), look)

    def close(self) -> None:
        while len(self._states) > 1 or self._kept:
            self.end("")
        self._end_block()
        if self._has_main:
            self.blocks = [block for index, block in enumerate(self.blocks) if index not in self._menus]

    def _is_navigation(self, tag: str, attributes: Attributes) -> bool:
        if tag in _DROPPED or not attributes or tag in ("html", "body", "main") or tag in _LEVELS:
            return tag in _DROPPED
        names = f"{attributes.get('class', '')} {attributes.get('id', '')}".split()
        if attributes.get("role") == "tablist" or "nav-tabs" in names:
            return False
        # A <section id="navigation"> is a chapter of that name.
        is_named = tag not in ("section", "article") and not _NAVIGATION_NAMES.isdisjoint(names)
        return is_named or attributes.get("role") in _NAVIGATION_ROLES

    def _state(self, tag: str, attributes: Attributes) -> _State | None:
        """The state within an element, or None if nothing in it is ever seen."""
        parent, style = self._states[-1], self._survey.sheet.style(tag, attributes)
        state = copy(parent)
        state.tag = _ROLES.get(attributes.get("role", ""), tag) if tag in ("div", "span") else tag
        names = f"{attributes.get('class', '')} {attributes.get('id', '')} {attributes.get('role', '')}"
        state.folding_levels = 3 if _FOLDING.search(names) and tag != "body" else max(0, parent.folding_levels - 1)
        is_hidden = css.hides(style) or ("hidden" in attributes and "display" not in style)
        if "visibility" in style:
            state.is_invisible = style["visibility"] in ("hidden", "collapse")
        if is_hidden or (state.is_invisible and not parent.is_invisible):
            if self._unfolds(state, tag, attributes, style):
                state.is_invisible = False
            elif is_hidden:
                return None
        self._paint(state, tag, attributes, style)
        is_unseen = state.is_invisible or state.is_tiny or css.blends(state.colour, state.background)
        position = style.get("vertical-align", tag) if tag not in ("td", "th") else ""
        decoration = style.get("text-decoration-line", style.get("text-decoration", ""))
        is_struck = "line-through" in decoration or (tag in ("s", "strike", "del") and not decoration)
        address = attributes.get("href", "").strip() if tag == "a" else parent.look.link
        state.look = Look(
            font=style.get("font-family", attributes.get("face", parent.look.font)).partition(",")[0],
            hidden=is_unseen and not self._shows_all,
            struck=parent.look.struck or is_struck,
            bold=parent.look.bold or tag in ("b", "strong", "th") or style.get("font-weight") in ("bold", "700"),
            shift={"sup": 1, "super": 1, "sub": -1}.get(position, parent.look.shift),
            link="" if self._survey.site and _site(address) == self._survey.site else address,
        )
        state.keeps_lines |= style.get("white-space", "").startswith("pre")
        if tag in ("ol", "ul"):
            state.items = self._list(tag, attributes, style)
        state.lays_out_boxes = css.spaces_out(style)
        is_box = parent.lays_out_boxes or style.get("display") in ("block", "inline-block", "table-cell")
        if is_box and tag not in ("sup", "sub"):
            self._runs.add(" ")
        return state

    def _paint(self, state: _State, tag: str, attributes: Attributes, style: css.Style) -> None:
        """Sets the size and colours of an element's text, which are unknown if an unapplied rule may set them."""
        survey = self._survey
        is_unsure = survey.sheet.may_paint(tag, attributes) or (
            survey.has_unknown_styles and "class" in attributes and not self._is_mail
        )
        state.is_tiny = css.is_tiny(
            style.get("font-size", ""), state.is_tiny and not is_unsure and "size" not in attributes
        )
        own = css.colour(style.get("color") or attributes.get("color") or attributes.get("text", ""))
        state.colour = own or ("" if is_unsure or tag == "a" else state.colour)
        if "text" in (style.get("background-clip"), style.get("-webkit-background-clip")):
            state.colour = ""  # The letters are cut out of a picture.
        fill = css.colour(style.get("background-color") or style.get("background") or attributes.get("bgcolor", ""))
        has_picture = "background" in attributes or "background-image" in style or "position" in style or ":" in tag
        if has_picture or (is_unsure and not fill):
            state.background = ""
        elif fill and fill != "clear":
            state.background = fill

    def _unfolds(self, state: _State, tag: str, attributes: Attributes, style: css.Style) -> bool:
        """Whether a visitor can bring a hidden element into view."""
        if self._is_mail:
            return False
        if self._shows_all or tag in ("html", "body", "main") or attributes.get("hidden") == "until-found":
            return True
        if self._survey.sheet.may_show(tag, attributes):
            return True
        hints = " ".join([*attributes, attributes.get("class", "")])
        if style.get("opacity") and style.get("display") != "none" and "hidden" not in attributes:
            return not _MOVING.isdisjoint(style) or bool(_APPEARING.search(hints))
        names = [attributes.get("id", ""), *(f".{name}" for name in attributes.get("class", "").split())]
        is_hinted = state.folding_levels or _APPEARING.search(hints) or _SWITCHED.search(" ".join(attributes))
        return bool(is_hinted) or self._follows_control or not self._targets.isdisjoint(names)

    @cached_property
    def _targets(self) -> set[str]:
        return {name for groups in _TARGET.findall(self._markup) for name in " ".join(groups).split()}

    def _list(self, tag: str, attributes: Attributes, style: css.Style) -> _List:
        outer = self._states[-1].items
        named = (_LIST_STYLES.get(word) for word in style.get("list-style-type", style.get("list-style", "")).split())
        first_shown = next(filter(None, named), attributes.get("type", "") if tag == "ol" else "bullet")
        # A sheet may take a list's numbers away only to draw them itself.
        is_redrawn = tag == "ol" and (self._survey.sheet.has_counters or self._survey.has_unknown_styles)
        kind = "bullet" if first_shown == "bullet" and not is_redrawn else numbering.STYLES.get(first_shown, "decimal")
        step = -1 if "reversed" in attributes else 1
        first = integer(attributes.get("start", ""), self._survey.list_lengths[self._list_count - 1] if step < 0 else 1)
        return _List(kind, first - step, step, outer.depth + 1 if outer else 0)

    def _open(self, state: _State, attributes: Attributes) -> None:
        state.level = _LEVELS.get(state.tag, state.level)
        state.is_control = "onclick" in attributes or "aria-expanded" in attributes or state.tag == "button"
        state.definition = state.tag if state.tag in ("dl", "dt", "dd", "table") else state.definition
        match state.tag:
            case "br":
                self._runs.add("\n")
            case "a":
                state.in_link = True
            case "main" | "article":
                state.in_main = self._has_main = True
            case "pre" | "textarea":
                state.keeps_lines, state.is_preformatted = True, state.tag == "pre"
            case "li":
                items = state.items or _List("bullet", 0, 1, 0)
                items.number = integer(attributes.get("value", ""), items.number + items.step)
                number = numbering.spelled(items.number, numbering.STYLES.get(attributes.get("type", ""), items.style))
                self._item = (number and f"{number}.", items.depth)
            case "input" | "img":
                self._runs.add_worded(_shown_by(state, attributes), state.look)
            case "table":
                state.table_depth += 1
                state.table = _Table() if state.table_depth <= _DEEPEST_TABLE else None
                state.in_head, state.items = False, None
            case "thead":
                state.in_head = True
            case "tfoot" if state.table:
                _end_group(state.table)
            case "caption" if state.table:
                state.output = state.table.caption
            case "tr" if state.table:
                _end_row(state.table)
            case "td" | "th" if state.table:
                state.output = []
                columns, rows = (integer(attributes.get(name, "").strip(), 1) for name in ("colspan", "rowspan"))
                state.spans = (columns, rows or 1 << 16)

    def _close(self, state: _State) -> None:
        table = state.table
        self._follows_control |= state.is_control
        if state.tag == "li":
            self._item = None
        elif state.tag in ("dl", "dd") and self._term:
            state.output.append(Paragraph(self._term))
            self._term = ""
        if table is None:
            return
        if state.tag in ("td", "th"):
            table.boxes.append(block_tables.Box(state.output, *state.spans))
            table.are_headers &= state.tag == "th" or state.in_head or not state.output
        elif state.tag == "tr":
            _end_row(table)
        elif state.tag in ("thead", "tbody"):
            _end_group(table)
        elif state.tag == "tfoot":
            start = table.group_start
            _end_group(table)
            table.foot += table.lines[start:]
            table.lines, table.group_start = table.lines[:start], start
        elif state.tag == "table":
            _end_group(table)
            caption = " ".join(block.text for block in table.caption if isinstance(block, Paragraph | Heading))
            state.output += block_tables.table(block_tables.squared(table.lines + table.foot), caption)

    def _keep(self, name: str, attributes: Attributes) -> None:
        name = name if re.fullmatch("[a-z][a-z0-9-]*", name) else "other"
        kept = {key: value for key, value in attributes.items() if re.fullmatch("[a-z]+", key) and value.isprintable()}
        self._kept.append(etree.SubElement(self._kept[-1], name, kept) if self._kept else etree.Element(name, kept))
        self._kept_texts.append([])

    def _add_kept(self, element: Element) -> None:
        if element.tag == "title":
            self.title = self.title or inline.one_line(element.text or "")
            return
        if element.tag == "select":
            options = list(element.iter("option"))
            chosen = [option for option in options if "selected" in option.attrib] or options[:1]
            text = f" {', '.join(inline.one_line(option.text or '') for option in chosen)} "
        else:
            text = equations.mathml(element) if element.tag == "math" else element.text or ""
            self._has_own_words = True
        self._runs.add_worded(text, self._states[-1].look)

    def _end_block(self) -> None:
        state, has_light_type = self._states[-1], self._runs.has_light_type
        text, has_own_words, self._has_own_words = self._runs.take(), self._has_own_words, False
        if not text or text.isspace():
            return
        if state.table and has_light_type:
            state.table.are_bold = False
        if state.is_preformatted:
            state.output.append(Verbatim(text.strip("\n")))
            return
        text = "\n".join(line.strip() for line in _SPACES.sub(" ", text).split("\n")).strip()
        if state.definition == "dt" and not (self._term or state.level):
            self._term = text
            return
        if state.output is self.blocks and not (has_own_words or state.level or state.in_main or self._is_mail):
            self._menus.add(len(self.blocks))
        if self._term and state.definition == "dd" and not (self._item or state.level):
            state.output.append(Field(self._term, text))
        else:
            state.output += [Paragraph(self._term)] if self._term else []
            label, depth = self._item or (None, 0)
            state.output.append(numbering.labelled(text, label, depth, state.level))
        self._item, self._term = None, ""


def _shown_by(state: _State, attributes: Attributes) -> str:
    """What an input shows; or the description of a picture that stands for a word, as a tick in a cell does."""
    kind = attributes.get("type", "").lower()
    if state.tag == "img":
        description = attributes.get("alt", "").strip()
        is_a_word = len(description) <= (30 if state.table and not state.in_link else 2) and "." not in description
        return f" {description} " if description and is_a_word else ""
    if kind in ("checkbox", "radio"):
        return "" if "role" in attributes else f" {inline.ticked('checked' in attributes)} "
    return "" if kind in _UNFILLED_INPUTS else f" {attributes.get('value', '')} "


def _end_row(table: _Table) -> None:
    if table.boxes:
        table.lines.append(block_tables.Line(table.boxes, table.are_headers, table.are_bold))
    table.boxes, table.are_headers, table.are_bold = [], True, True


def _end_group(table: _Table) -> None:
    """No cell reaches beyond the head, body or foot that it is in."""
    _end_row(table)
    for at in range(table.group_start, end := len(table.lines)):
        boxes = (box for box in table.lines[at].boxes if isinstance(box, block_tables.Box))
        table.lines[at] = table.lines[at]._replace(boxes=[box._replace(rows=min(box.rows, end - at)) for box in boxes])
    table.group_start = end


def _site(address: str) -> str:
    return match[1] if (match := _SITE.match(address)) else ""
