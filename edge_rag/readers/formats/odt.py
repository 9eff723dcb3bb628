"""OpenDocument texts, presentations and drawings. A note or frame follows its paragraph."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from edge_rag.readers import (
    block_tables,
    compound,
    equations,
    inline,
    number_formats,
    numbering,
    slides,
    symbols,
    wording,
)
from edge_rag.readers.document import About, Block, Cell, Merged, Note, Paragraph, Table, useful_title
from edge_rag.readers.package import Element, Package, attribute, integer, name_of, parsed
from edge_rag.readers.runs import PLAIN, Look, Runs
from edge_rag.readers.source import Source

_CHARACTERS = {"s": " ", "tab": "\t", "line-break": "\n"}
_DROPPED = {"tracked-changes", "note-citation", "ruby-text", "page-number", "forms", "number", "script", "notes"}
_DROPPED |= {"binary-data", "meta", "automatic-styles", "styles", "master-styles", "settings"}
_FURNITURE = {"page-number", "header", "page"}
_DRAWING = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_SPACES = re.compile(r"[ \t\r\n]+")
_LENGTH = re.compile(r"(-?\d*\.?\d+)(cm|mm|in|pt|pc|px)")
_POINTS = {"cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72, "pt": 1, "pc": 12, "px": 0.75}
_MOST_REPEATS = 64
_NO_FILL = ("", "transparent", "none", "#ffffff")

Settings = dict[str, str]
Levels = dict[int, numbering.Level]


def read(source: Source) -> Iterator[Block]:
    if not source.head().startswith(b"PK") and b"<" in source.head()[:8]:
        root = parsed(source.whole())
        yield About(useful_title(root.findtext("{*}meta/{*}title") or ""))
        yield from _Document(source, None, [root]).blocks()
        return
    package = Package(source)
    yield About(package.title())
    roots = [package.xml("styles.xml")] if "styles.xml" in package else []
    yield from _Document(source, package, [*roots, package.xml("content.xml")]).blocks()


class _Styles:
    """Two files may each have an automatic style of one name, so the headers and the body have their own."""

    def __init__(self, *holders: Element) -> None:
        self._styles: dict[tuple[str, str], Element] = {}
        self._settings: dict[tuple[str, str], Settings] = {}
        self._fonts: dict[str, str] = {}
        self.lists: dict[str, Levels] = {}
        self.outline: Levels = {}
        for item in (item for holder in holders for item in holder.iter("{*}style", "{*}font-face")):
            if name_of(item) == "style":
                self._styles[attribute(item, "family"), attribute(item, "name")] = item
            else:
                self._fonts[attribute(item, "name")] = attribute(item, "font-family")
        for item in (item for holder in holders for item in holder.iter("{*}list-style", "{*}outline-style")):
            levels = {integer(attribute(level, "level"), 1) - 1: _list_level(level) for level in item}
            self.lists[attribute(item, "name")] = levels
            self.outline = levels if name_of(item) == "outline-style" else self.outline

    def settings(self, family: str, name: str) -> Settings:
        """The attributes of a style and of its properties, with those that it inherits."""
        if (family, name) not in self._settings:
            self._settings[family, name] = {}  # Ends a circle of parents.
            if (style := self._styles.get((family, name), self._styles.get(("", name)))) is not None:
                own = _attributes(style, *style)
                if "font-name" in own:
                    own["font-family"] = self._fonts.get(own["font-name"]) or own["font-name"]
                self._settings[family, name] = self.settings(family, own.get("parent-style-name", "")) | own
        return self._settings[family, name]


class _Document:
    def __init__(self, source: Source, package: Package | None, roots: list[Element]) -> None:
        self._source, self._package, self._roots = source, package, roots
        self._styles = _Styles(roots[0])
        self._numbering = numbering.Numbering()
        self._list_count = 0
        # The key under which a list is counted: by its id, and for the latest list of each style.
        self._keys: dict[tuple[str, str], int] = {}
        self._light_paragraphs = 0
        forms = (form for root in roots for form in root.iter("{*}form"))
        self._controls = {attribute(control, "id"): control for form in forms for control in form}
        self._is_on_paper = not any(map(_has_a_background, roots))

    def blocks(self) -> Iterator[Block]:
        content = self._roots[-1]
        if (chart := content.find("{*}body/{*}chart/{*}chart")) is not None:
            yield from _chart(content, chart)
            return
        pages = content.findall(f"{{*}}body/*/{_DRAWING}page")
        masters = () if pages else self._roots[0].iter("{*}master-page")
        margins = [margin for master in masters for margin in master if attribute(margin, "display") != "false"]
        yield from map(Paragraph, dict.fromkeys(wording.plain(self._blocks(margin)) for margin in margins))
        self._styles = _Styles(*self._roots)
        yield from map(self._slide, range(1, len(pages) + 1), pages) if pages else self._blocks(content)

    def _slide(self, number: int, page: Element) -> Block:
        notes = (
            block for holder in page.iterfind("{*}notes") for shape in self._shapes(holder) for block in shape.blocks
        )
        settings = self._styles.settings("drawing-page", attribute(page, "style-name"))
        comments = map(self._comment, page.iterfind("{*}annotation"))
        return slides.slide(number, list(self._shapes(page)), notes, comments, settings.get("visibility") == "hidden")

    def _shapes(self, parent: Element) -> Iterator[slides.Shape]:
        for shape in parent.iterchildren(f"{_DRAWING}*"):
            if attribute(shape, "class") in _FURNITURE or attribute(shape, "display") == "none":
                continue
            if attribute(shape, "class") == "date-time" and shape.find(".//{*}date") is not None:
                continue  # Today's date. One that was typed is the deck's own.
            if name_of(shape) in ("g", "a"):
                yield slides.grouped(self._shapes(shape))
                continue
            moved = _LENGTH.finditer(attribute(shape, "transform").rpartition("translate")[2])
            left, top = [
                *(_points(length[0]) for length in moved),
                *(_points(attribute(shape, name)) for name in "xy"),
            ][:2]
            bounds = (left, top, left + _points(attribute(shape, "width")), top + _points(attribute(shape, "height")))
            yield slides.Shape(list(self._blocks([shape])), bounds, attribute(shape, "class") == "title")

    def _blocks(self, elements: Iterable[Element]) -> Iterator[Block]:
        for child in elements:
            name = name_of(child)
            if name in ("p", "h"):
                yield from self._paragraph(child)
            elif name in ("list", "numbered-paragraph"):
                yield from self._list(child, "", None, 0)
            elif name == "table":
                yield from self._table(child)
            elif name in ("object", "object-ole"):
                yield from (Paragraph(shown) if isinstance(shown, str) else shown for shown in self._object(child))
            elif name == "control":
                yield Paragraph(self._control(child))
            elif name not in _DROPPED and not _is_hidden(child):
                yield from self._blocks(child)

    def _paragraph(self, element: Element, item: tuple[str | None, int] | None = None) -> Iterator[Block]:
        """`item` is the label and depth that a list gives the paragraph."""
        settings = self._styles.settings("paragraph", attribute(element, "style-name"))
        if any(map(_is_hidden, element.iterfind("{*}hidden-paragraph"))):
            return
        self._source.reading.sign_of_life()  # A table is yielded only when it is whole.
        runs = Runs()
        asides: list[Block] = []
        self._runs(element, runs, asides, settings, "")
        self._light_paragraphs += runs.has_light_type
        level = max(1, integer(attribute(element, "outline-level"), 1)) if name_of(element) == "h" else 0
        is_counted = attribute(element, "is-list-header") != "true" and settings.get("list-style-name") != ""
        if level and item is None and is_counted:
            restart = _start(element) if attribute(element, "restart-numbering") == "true" else None
            item = self._numbering.label("outline", self._styles.outline, level - 1, restart), 0
        yield numbering.labelled(runs.take(), *(item or (None, 0)), level)
        yield from asides

    def _list(self, element: Element, style: str, key: object, depth: int) -> Iterator[Block]:
        if not (style := attribute(element, "style-name") or style):
            first = element.find(".//{*}p")
            style = self._styles.settings("paragraph", attribute(first, "style-name")).get("list-style-name", "")
        levels = self._styles.lists.get(style) or {depth: numbering.bullet("")}
        key = key or ("outline" if levels is self._styles.outline else self._key(element, style))
        is_alone = name_of(element) == "numbered-paragraph"
        depth = integer(attribute(element, "level"), 1) - 1 if is_alone else depth
        for item in [element] if is_alone else element:
            is_counted = name_of(item) != "list-header"
            for child in item:
                if name_of(child) == "list":
                    yield from self._list(child, style, key, depth + 1)
                elif name_of(child) in ("p", "h"):
                    label = self._numbering.label(key, levels, depth, _start(item)) if is_counted else None
                    yield from self._paragraph(child, (label, depth))
                else:
                    yield from self._blocks([child])
                    continue
                is_counted = False

    def _key(self, element: Element, style: str) -> int:
        own_id = attribute(element, "id") or attribute(element, "list-id")
        key = self._keys.get(("id", attribute(element, "continue-list") or attribute(element, "list-id")))
        if not key and attribute(element, "continue-numbering") == "true":
            key = self._keys.get(("style", style))
        self._list_count += 1
        self._keys["style", style] = key = key or self._list_count
        if own_id:
            self._keys["id", own_id] = key
        return key

    def _table(self, table: Element) -> Iterator[Block]:
        grid = [0]
        for column in _within(table, "table-column"):
            settings = self._styles.settings("table-column", attribute(column, "style-name"))
            width = max(1, round(20 * _points(settings.get("column-width", ""), 50)))
            grid += [grid[-1] + width * count for count in range(1, _repeats(column, "columns") + 1)]
        rows = []
        for row in _within(table, "table-row"):
            light_before = self._light_paragraphs
            columns, boxes = self._cells(row)
            edges = [grid[column] if column < len(grid) else grid[-1] + 1000 * column for column in columns]
            is_header = name_of(next(row.iterancestors())) == "table-header-rows"
            line = block_tables.Line(boxes, is_header, light_before == self._light_paragraphs)
            rows += [(edges, line)] * _repeats(row, "rows")
        return block_tables.table(block_tables.aligned(rows))

    def _cells(self, row: Element) -> tuple[list[int], list[block_tables.Box | Merged]]:
        """The columns at which a row's cells begin and end, and the cells."""
        columns, boxes = [0], list[block_tables.Box | Merged]()
        at = 0
        for cell in row:
            box = Merged.ABOVE if name_of(cell) == "covered-table-cell" else block_tables.Box(list(self._blocks(cell)))
            for _ in range(_repeats(cell, "columns")):
                if box is not Merged.ABOVE or at >= columns[-1]:
                    columns.append(columns[-1] + max(1, integer(attribute(cell, "number-columns-spanned"), 1)))
                    boxes.append(box)
                at += 1
        return columns, boxes

    def _runs(self, parent: Element, runs: Runs, asides: list[Block], settings: Settings, link: str) -> None:
        look = self._look(parent, settings, link)
        runs.add(_SPACES.sub(" ", parent.text or ""), look)
        for child in parent:
            name = name_of(child)
            if name in ("span", "a") and not str(child.tag).startswith(_DRAWING):
                inner = settings | self._styles.settings("text", attribute(child, "style-name"))
                self._runs(child, runs, asides, inner, attribute(child, "href") or link)
            elif look.hidden or _is_hidden(child) or (name in _DROPPED and name != "meta"):
                pass
            elif name in _CHARACTERS:
                runs.add_worded(_CHARACTERS[name], look)
            elif name == "note":
                asides.append(Note(wording.plain(self._blocks(child)), attribute(child, "note-class") or "footnote"))
            elif name == "annotation":
                asides.append(self._comment(child))
            elif name == "fieldmark":
                runs.add_worded(_form_value(child), look)
            elif name == "control":
                runs.add_worded(self._control(child), look)
            elif str(child.tag).startswith(_DRAWING):
                objects = child.findall(f"{_DRAWING}object") + child.findall(f"{_DRAWING}object-ole")
                for shown in self._object(objects[0]) if objects else self._blocks([child]):
                    runs.add_worded(shown, look) if isinstance(shown, str) else asides.append(shown)
            else:
                self._runs(child, runs, asides, settings, link)
            runs.add(_SPACES.sub(" ", child.tail or ""), look)

    def _look(self, element: Element, settings: Settings, link: str) -> Look:
        if not settings:
            return PLAIN._replace(link=link)
        is_white = settings.get("color", "").lower() == "#ffffff" and settings.get("use-window-font-color") != "true"
        is_bare = (
            is_white
            and self._is_on_paper
            and not any(True for _ in element.iterancestors("{*}table-cell", f"{_DRAWING}*"))
        )
        if is_bare:
            paragraph = next(element.iterancestors("{*}p", "{*}h"), element)
            around = self._styles.settings("paragraph", attribute(paragraph, "style-name"))
            is_bare = not _is_filled(settings) and not _is_filled(around)
        is_tiny = _points(settings.get("font-size", ""), 10) <= 1
        position = settings.get("text-position", "0")
        return Look(
            font=settings.get("font-family", ""),
            hidden=settings.get("display") == "none" or is_bare or is_tiny,
            struck=settings.get("text-line-through-style", "none") != "none",
            bold=settings.get("font-weight") == "bold",
            shift=-1 if position.startswith(("sub", "-")) else int(not position.startswith("0")),
            link=link,
        )

    def _comment(self, element: Element) -> Note:
        return Note(
            wording.plain(self._blocks(element)), inline.signed("comment", element.findtext("{*}creator") or "")
        )

    def _control(self, element: Element) -> str:
        if (control := self._controls.get(attribute(element, "control"))) is None:
            return ""
        if name_of(control) in ("checkbox", "radio"):
            state = attribute(control, "current-state") or attribute(control, "current-selected")
            return f" {inline.ticked(state in ('checked', 'true'))} {attribute(control, 'label')} "
        chosen = (option for option in control if attribute(option, "current-selected") == "true")
        texts = [attribute(option, "label") for option in chosen] or [attribute(control, "current-value")]
        return "" if name_of(control) in ("password", "hidden") else ", ".join(texts) or attribute(control, "label")

    def _object(self, element: Element) -> Iterator[str | Block]:
        """An equation's text, or the blocks of a chart or of another embedded document."""
        part = attribute(element, "href").removeprefix("./").rstrip("/")
        if self._package and f"{part}/content.xml" in self._package:
            root = self._package.xml(f"{part}/content.xml")
        elif self._package and part in self._package:
            yield compound.embedded(self._source, part, self._package.data(part))
            return
        elif (found := next(element.iterchildren("{*}math", "{*}document"), None)) is not None:
            root = found
        else:
            return
        if name_of(root) == "math":
            yield equations.mathml(root)
        else:
            yield from _Document(self._source, None, [root]).blocks()


def _chart(root: Element, chart: Element) -> Iterator[Block]:
    """A chart's titles, and the table that it keeps of its data."""
    styles = _Styles(root)
    shares = {attribute(style, "name") for style in root.iter("{*}percentage-style")}
    dates = {attribute(style, "name") for style in root.iter("{*}date-style")}

    def is_shown_as(kinds: set[str], holders: Iterable[Element]) -> bool:
        each = (styles.settings("chart", attribute(holder, "style-name")) for holder in holders)
        return any(settings.get("data-style-name") in kinds for settings in each)

    axes = {attribute(axis, "dimension"): [axis] for axis in reversed(list(chart.iter("{*}axis")))}
    is_stacked = (
        styles.settings("chart", attribute(chart.find("{*}plot-area"), "style-name")).get("percentage") == "true"
    )
    are_shares = not is_stacked and is_shown_as(shares, [*axes.get("y", ()), *chart.iter("{*}series")])
    codes = ["yyyy-mm-dd" if is_shown_as(dates, axes.get("x", ())) else "General", "0.##%" if are_shares else "General"]

    def shown(column: int, cell: Element) -> Cell:
        with suppress(ValueError):
            value = attribute(cell, "value")
            return Cell("") if value == "NaN" else number_formats.shown(float(value), codes[column > 0])
        return Cell(" ".join("".join(line.itertext()) for line in cell.iterfind("{*}p")))

    yield from (Paragraph("".join(title.itertext()).strip()) for title in chart.iter("{*}title", "{*}subtitle"))
    for table in chart.iterfind("{*}table"):
        yield Table(
            [[shown(*numbered) for numbered in enumerate(row)] for row in _within(table, "table-row")], header_rows=1
        )


def _list_level(level: Element) -> numbering.Level:
    if name_of(level) in ("list-level-style-bullet", "list-level-style-image"):
        properties = level.find("{*}text-properties")
        font = attribute(properties, "font-family") or attribute(properties, "font-name").rstrip("0123456789")
        return numbering.bullet(attribute(level, "bullet-char"), font if symbols.is_symbolic(font) else "")
    depth, kind = min(10, integer(attribute(level, "level"), 1)), attribute(level, "num-format")
    shown = range(max(1, depth + 1 - integer(attribute(level, "display-levels"), 1)), depth + 1)
    pattern = attribute(level, "num-prefix") + ".".join(f"%{at}" for at in shown) + attribute(level, "num-suffix")
    pattern = re.sub(r"(%\d+)%", r"\1", attribute(level, "num-list-format")) or pattern
    style = numbering.STYLES.get(kind.partition(",")[0], "decimal") if kind else "none"
    return numbering.Level(pattern if kind else "", style, integer(attribute(level, "start-value"), 1))


def _form_value(mark: Element) -> str:
    values = [(attribute(parameter, "name"), attribute(parameter, "value")) for parameter in mark]
    if attribute(mark, "type").endswith("FORMCHECKBOX"):
        return inline.ticked(("Checkbox_Checked", "true") in values)
    entries = dict(enumerate(value for name, value in values if name == "Dropdown_ListEntry"))
    return entries.get(integer(dict(values).get("Dropdown_Selected", ""), -1), "")


def _within(table: Element, name: str) -> Iterator[Element]:
    """A table's rows or columns, which may be in groups."""
    for child in table:
        if name_of(child) == name:
            yield child
        elif name_of(child) != "table-row":
            yield from _within(child, name)


def _repeats(element: Element, kind: str) -> int:
    return min(_MOST_REPEATS, integer(attribute(element, f"number-{kind}-repeated"), 1))


def _start(element: Element) -> int | None:
    return integer(start, 1) if (start := attribute(element, "start-value")) else None


def _is_hidden(element: Element) -> bool:
    return attribute(element, "is-hidden") == "true" or attribute(element, "display") == "none"


def _has_a_background(root: Element) -> bool:
    """Whether anything may lie behind the text, on which white letters would be seen."""
    if (
        any(True for _ in root.iterfind(f"{{*}}body/*/{_DRAWING}page"))
        or root.find(f".//{{*}}master-page//{_DRAWING}*") is not None
    ):
        return True
    holders = root.iter("{*}page-layout-properties", "{*}section-properties", "{*}drawing-page-properties")
    if any(
        _is_filled(_attributes(holder)) or attribute(holder.find("{*}background-image"), "href") for holder in holders
    ):
        return True
    return any(attribute(holder, "run-through") == "background" for holder in root.iter("{*}graphic-properties"))


def _attributes(*holders: Element) -> Settings:
    return {key.rpartition("}")[2]: value for holder in holders for key, value in holder.items()}


def _is_filled(settings: Settings) -> bool:
    return any(settings.get(name, "").lower() not in _NO_FILL for name in ("background-color", "fill"))


def _points(length: str, default: float = 0) -> float:
    return float(match[1]) * _POINTS[match[2]] if (match := _LENGTH.fullmatch(length)) else default
