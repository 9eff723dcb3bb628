"""Word documents, as they read with all changes accepted. A note or text box follows its paragraph."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from edge_rag import readers
from edge_rag.readers import block_tables, compound, drawing, equations, inline, numbering, word, wording
from edge_rag.readers.document import About, Block, Merged, Note, Paragraph
from edge_rag.readers.package import Element, Package, attribute, children, integer, is_on, name_of
from edge_rag.readers.runs import PLAIN, Look, Runs
from edge_rag.readers.source import Source

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_DROPPED = {"del", "moveFrom", "pPr", "rPr", "sdtPr", "sdtEndPr", "rt", "styles", "lists", "fonts"}
_HEADING_STYLE = re.compile(r"heading ?([1-9])", re.I)
_VML = "{urn:schemas-microsoft-com:vml}"
_NO_FILL = ("", "auto", "none", "ffffff")

Settings = dict[str, str]


def read(source: Source) -> Iterator[Block]:
    package = Package(source)
    yield About(package.title())
    main = package.main_part()
    yield from _Document(source, package, main, package.xml(main)).blocks()


def read_flat(source: Source, root: Element) -> Iterator[Block]:
    """Word 2003's XML, which has the same names in one file."""
    return _Document(source, None, "", root).blocks()


class _Document:
    def __init__(self, source: Source, package: Package | None, main: str, root: Element) -> None:
        self._source, self._package, self._main, self._root = source, package, main, root
        styles = (style for _, part in self._related("styles") for style in part)
        self._styles = _Styles([*styles, *root.iterfind("{*}styles/{*}style")])
        self._lists = _Lists([item for _, part in self._related("numbering") for item in part])
        self._notes = {
            (f"{name_of(note)}Reference", attribute(note, "id")): (name, note)
            for name, part in self._related("footnotes", "endnotes", "comments")
            for note in part
        }
        self._margins = list(self._related("header", "footer"))
        # White text is unseen only if nothing can lie behind it.
        self._is_on_paper = not any(map(_is_behind, root.iter("{*}background", "{*}anchor", f"{_VML}*"))) and not any(
            True for _, margin in self._margins for _ in margin.iter("{*}anchor", "{*}pict")
        )
        self._links: dict[str, dict[str, str]] = {}
        self._part = main
        self._fields = word.Fields()
        self._light_paragraphs = 0

    def blocks(self) -> Iterator[Block]:
        yield from map(Paragraph, dict.fromkeys(wording.plain(self._story(*margin)) for margin in self._margins))
        yield from self._blocks(self._root)

    def _related(self, *kinds: str) -> Iterator[tuple[str, Element]]:
        if self._package:
            yield from ((part, self._package.xml(part)) for part in self._package.related(self._main, *kinds))

    def _story(self, part: str, parent: Element) -> list[Block]:
        """The blocks of a header, note or text box, which has fields of its own."""
        outer = self._part, self._fields
        self._part, self._fields = part, word.Fields()
        blocks = list(self._blocks(parent))
        self._part, self._fields = outer
        return blocks

    def _blocks(self, parent: Element) -> Iterator[Block]:
        runs = Runs()
        asides: list[Block] = []
        for child in _within(parent, "p", "tbl", "altChunk"):
            if name_of(child) == "p":
                yield from self._paragraph(child, runs, asides)
                continue
            yield Paragraph(runs.take())
            if name_of(child) == "tbl":
                yield from self._table(child)
            elif self._package and (relation := self._package.relations(self._part).get(attribute(child, "id"))):
                name = posixpath.basename(relation.part)
                yield readers.attachment(self._source, name, self._package.data(relation.part))
        yield from [Paragraph(runs.take()), *asides]

    def _paragraph(self, paragraph: Element, runs: Runs, asides: list[Block]) -> Iterator[Block]:
        self._source.reading.sign_of_life()  # A table is yielded only when it is whole.
        own = paragraph.find("{*}pPr")
        style_id = _value(own, "pStyle") or self._styles.default
        formats = [paragraph, *self._styles.chain(style_id)]
        settings = self._styles.settings(style_id)
        self._runs(paragraph, runs, asides, settings, PLAIN)
        if own is not None and any(True for mark in own.iterfind("{*}rPr/*") if name_of(mark) in ("del", "moveFrom")):
            return  # Its end is deleted, so it runs on into the next.
        self._light_paragraphs += runs.has_light_type
        text = runs.take()
        # An empty paragraph still takes a number.
        if text.strip() or not _is_set(settings | _settings(paragraph.find("{*}pPr/{*}rPr")), "vanish"):
            label, depth = self._lists.label(formats)
            yield numbering.labelled(text, label or _value(own, "listPr/{*}t") or label, depth, _level(formats))
        yield from asides
        asides.clear()

    def _table(self, table: Element) -> Iterator[Block]:
        widths = [integer(attribute(column, "w"), 0) for column in table.iterfind("{*}tblGrid/{*}gridCol")]
        grid = list(accumulate((max(1, width) for width in widths), initial=0))
        rows = []
        for row in _within(table, "tr"):
            settings, light_before = _settings(row.find("{*}trPr")), self._light_paragraphs
            if "del" in settings:
                continue
            cells = [cell for cell in _within(row, "tc") if cell.find("{*}tcPr/{*}cellDel") is None]
            spans = (max(1, integer(_value(cell, "tcPr/{*}gridSpan"), 1)) for cell in cells)
            columns = accumulate(spans, initial=max(0, integer(settings.get("gridBefore", ""), 0)))
            edges = [grid[column] if column < len(grid) else grid[-1] + column * 1000 for column in columns]
            boxes = [self._box(cell) for cell in cells]
            is_filled = all(_is_filled(cell.find("{*}tcPr")) for cell in cells)
            emphasised = is_filled or light_before == self._light_paragraphs
            rows.append((edges, block_tables.Line(boxes, _is_set(settings, "tblHeader"), emphasised)))
        return block_tables.table(block_tables.aligned(rows))

    def _box(self, cell: Element) -> block_tables.Box | Merged:
        settings = {name.lower(): value for name, value in _settings(cell.find("{*}tcPr")).items()}
        blocks = list(self._blocks(cell))
        if settings.get("vmerge", "restart") != "restart":
            return Merged.ABOVE
        return Merged.LEFT if settings.get("hmerge", "restart") != "restart" else block_tables.Box(blocks)

    def _runs(self, parent: Element, runs: Runs, asides: list[Block], settings: Settings, look: Look) -> None:
        for child in children(parent):
            name = name_of(child)
            if name == "r":
                self._runs(child, runs, asides, settings, self._look(child, settings, look.link))
            elif name == "fldChar":
                self._field_mark(child, runs, look)
            elif name == "instrText" or (name == "t" and self._fields.hides):
                self._fields.add_code(child.text or "")
            elif name == "fldSimple":
                self._fields.begin()
                self._fields.add_code(attribute(child, "instr"))
                self._fields.separate()
                self._runs(child, runs, asides, settings, look)
                runs.add_worded(self._fields.end(), look)
            elif name == "sdt" and (box := child.find("{*}sdtPr/{*}checkbox")) is not None:
                runs.add_worded(inline.ticked(is_on(_value(box, "checked"))), look)
            elif name in ("hyperlink", "hlink"):
                self._runs(child, runs, asides, settings, look._replace(link=self._address(child)))
            elif name in _DROPPED or self._add(child, runs, asides, look):
                continue
            else:
                self._runs(child, runs, asides, settings, look)

    def _add(self, element: Element, runs: Runs, asides: list[Block], look: Look) -> bool:
        """Adds what an element shows. Returns false if it only holds others."""
        name = name_of(element)
        if look.hidden or self._fields.hides or is_on(element.get("hidden", "")):
            return True
        look = look if look.link else look._replace(link=self._fields.link)
        if name == "t":
            runs.add(element.text or "", look)
        elif name in _CHARACTERS:
            runs.add_worded(_CHARACTERS[name], look)
        elif name == "sym":
            code = attribute(element, "char")
            character = chr(int(code, 16)) if re.fullmatch("[0-9a-fA-F]{1,4}", code) else ""
            runs.add(character, look._replace(font=attribute(element, "font")))
        elif name in ("oMath", "oMathPara"):
            runs.add_worded(equations.office_math(element), look)
        elif name == "txbxContent":
            asides += self._story(self._part, element)
        elif name == "textpath":
            asides.append(Paragraph(element.get("string", "")))
        elif name in ("footnote", "endnote"):
            asides.append(Note(wording.plain(self._story(self._part, element)), name))
        elif name.endswith("Reference"):
            if found := self._notes.pop((name, attribute(element, "id")), None):
                kind = inline.signed(name_of(found[1]), attribute(found[1], "author"))
                asides.append(Note(wording.plain(self._story(*found)), kind))
        elif name in ("chart", "relIds") and self._package:
            asides += drawing.graphic(element, self._package, self._part)
        elif name == "OLEObject" and self._package:
            if relation := self._package.relations(self._part).get(attribute(element, "id")):
                shown = compound.embedded(
                    self._source, posixpath.basename(relation.part), self._package.data(relation.part)
                )
                runs.add_worded(shown, look) if isinstance(shown, str) else asides.append(shown)
        else:
            return name in ("anchor", "inline") and is_on(attribute(element.find("{*}docPr"), "hidden"))
        return True

    def _field_mark(self, mark: Element, runs: Runs, look: Look) -> None:
        match attribute(mark, "fldCharType"):
            case "begin":
                self._fields.begin()
                self._fields.set_value(_form_value(mark.find("{*}ffData")))
            case "separate":
                self._fields.separate()
            case "end":
                runs.add_worded(self._fields.end(), look)

    def _address(self, link: Element) -> str:
        if self._package and self._part not in self._links:
            self._links[self._part] = self._package.links(self._part)
        address = self._links.get(self._part, {}).get(attribute(link, "id")) or attribute(link, "dest")
        return f"{address}#{anchor}" if address and (anchor := attribute(link, "anchor")) else address

    def _look(self, run: Element, inherited: Settings, link: str) -> Look:
        own = _settings(run.find("{*}rPr"))
        settings = inherited | self._styles.settings(own.get("rStyle", "")) | own
        is_unseen = settings.get("color", "").lower() == "ffffff" and self._is_bare(run, settings)
        is_unseen |= (
            settings.get("color", "auto").lower() == settings.get("shd") != "auto" and "highlight" not in settings
        )
        is_unseen |= settings.get("textFill") == "none" and settings.get("textOutline", "none") == "none"
        height = integer(settings.get("position", ""), 0)
        return Look(
            font=settings.get("rFonts", ""),
            hidden=_is_set(settings, "vanish") or is_unseen or 0 <= integer(settings.get("sz", ""), 20) <= 2,
            struck=_is_set(settings, "strike") or _is_set(settings, "dstrike"),
            bold=_is_set(settings, "b"),
            shift={"superscript": 1, "subscript": -1}.get(
                settings.get("vertAlign", ""), (height >= 6) - (height <= -6)
            ),
            link=link,
        )

    def _is_bare(self, run: Element, settings: Settings) -> bool:
        """Whether a run stands on white paper."""
        if not self._is_on_paper or any(settings.get(name, "") not in _NO_FILL for name in ("shd", "highlight")):
            return False
        if any(True for _ in run.iterancestors("{*}tc", "{*}txbxContent")):
            return False
        paragraph = next(run.iterancestors("{*}p"))
        formats = [paragraph, *self._styles.chain(_value(paragraph, "pPr/{*}pStyle") or self._styles.default)]
        return not any(_is_filled(holder.find("{*}pPr")) for holder in formats)


class _Styles:
    def __init__(self, styles: Iterable[Element]) -> None:
        self._styles = {attribute(style, "styleId"): style for style in styles if name_of(style) == "style"}
        self._settings: dict[str, Settings] = {}
        defaults = (key for key, style in self._styles.items() if is_on(attribute(style, "default")))
        self.default = next((key for key in defaults if attribute(self._styles[key], "type") == "paragraph"), "")

    def chain(self, style_id: str) -> list[Element]:
        """A style, and those on which it is based."""
        chain: list[Element] = []
        while style_id in self._styles and len(chain) < 20:
            chain.append(self._styles[style_id])
            style_id = _value(chain[-1], "basedOn")
        return chain

    def settings(self, style_id: str) -> Settings:
        """How a style sets its text."""
        if style_id not in self._settings:
            each = (_settings(style.find("{*}rPr")) for style in reversed(self.chain(style_id)))
            self._settings[style_id] = {name: value for settings in each for name, value in settings.items()}
        return self._settings[style_id]


class _Lists:
    def __init__(self, definitions: list[Element]) -> None:
        schemes = {attribute(item, "abstractNumId"): item for item in definitions if name_of(item) == "abstractNum"}
        # A scheme may only name a list style, whose levels another scheme holds.
        of_styles = {_value(scheme, "styleLink"): key for key, scheme in schemes.items()}
        of_styles.pop("", None)
        self._numbering = numbering.Numbering()
        self._lists: dict[str, tuple[str, dict[int, Element]]] = {}
        self._restarts: dict[tuple[str, int], int] = {}
        self._levels: dict[str, dict[int, numbering.Level]] = {}
        for item in (item for item in definitions if name_of(item) == "num"):
            list_id, key = attribute(item, "numId"), _value(item, "abstractNumId")
            key = of_styles.get(_value(schemes.get(key), "numStyleLink"), key)
            overrides = item.findall("{*}lvlOverride")
            holders = [schemes[key], *overrides] if key in schemes else overrides
            levels = {_depth(level): level for holder in holders for level in holder.findall("{*}lvl")[:9]}
            self._lists[list_id] = key, levels
            starts = ((_depth(override), _value(override, "startOverride")) for override in overrides)
            self._restarts |= {(list_id, depth): integer(start, 1) for depth, start in starts if start}

    def label(self, formats: list[Element]) -> tuple[str | None, int]:
        """Counts a paragraph, given with its styles. Returns its label and depth."""
        list_id, own_depth = (
            next(filter(None, (_value(holder, f"pPr/{{*}}numPr/{{*}}{name}") for holder in formats)), "")
            for name in ("numId", "ilvl")
        )
        if list_id not in self._lists:
            return None, 0
        key, levels = self._lists[list_id]
        if list_id not in self._levels:
            self._levels[list_id] = {depth: _list_level(level) for depth, level in levels.items()}
        names = {attribute(style, "styleId") for style in formats[1:]}
        of_style = (depth for depth, level in levels.items() if _value(level, "pStyle") in names)
        depth = integer(own_depth, 0) if own_depth else next(of_style, 0)
        # Lists of one scheme count on from each other, unless one restarts at its first item.
        return self._numbering.label(
            key, self._levels[list_id], depth, self._restarts.pop((list_id, depth), None)
        ), depth


def _list_level(level: Element) -> numbering.Level:
    formats = (attribute(setting, "val") for setting in level.iter("{*}numFmt"))
    style, pattern = next((style for style in formats if style != "custom"), "decimal"), _value(level, "lvlText")
    if style == "bullet":
        return numbering.bullet(pattern, _settings(level.find("{*}rPr")).get("rFonts", ""))
    start, restarted_by = integer(_value(level, "start"), 1), integer(_value(level, "lvlRestart"), 10)
    return numbering.Level(pattern, style, start, _is_set(_settings(level), "isLgl"), restarted_by)


def _depth(level: Element) -> int:
    return integer(attribute(level, "ilvl"), 0)


def _level(formats: list[Element]) -> int:
    for holder in formats:
        if (depth := _value(holder, "pPr/{*}outlineLvl")).isdecimal():
            return (int(depth) + 1) % 10  # Outline level 9 is body text.
        if match := _HEADING_STYLE.fullmatch(_value(holder, "name")):
            return int(match[1])
    return 0


def _form_value(data: Element | None) -> str | None:
    if data is not None and (box := data.find("{*}checkBox")) is not None:
        settings = _settings(box)
        return inline.ticked(_is_set(settings, "checked" if "checked" in settings else "default"))
    if data is not None and (choices := data.find("{*}ddList")) is not None:
        entries = dict(enumerate(attribute(entry, "val") for entry in choices.iterfind("{*}listEntry")))
        return entries.get(integer(_value(choices, "result") or _value(choices, "default"), 0))
    return None


def _value(parent: Element | None, path: str) -> str:
    return "" if parent is None else attribute(parent.find("{*}" + path), "val")


def _settings(properties: Element | None) -> Settings:
    """The value of each property. One that is merely present is on."""
    settings: Settings = {}
    for setting in () if properties is None else properties:
        match name := name_of(setting):
            case "rFonts":
                if font := attribute(setting, "asciiTheme") or attribute(setting, "ascii"):
                    settings[name] = font
            case "shd":
                is_plain = attribute(setting, "val") in ("", "clear", "nil")
                settings[name] = attribute(setting, "fill").lower() if is_plain else "pattern"
            case "textFill" | "textOutline":
                # Word's "alpha" is transparency, in thousandths of a percent.
                is_clear = setting.find("{*}noFill") is not None or _value(setting, "solidFill/*/{*}alpha") == "100000"
                settings[name] = "none" if is_clear else "1"
            case _:
                settings[name] = attribute(setting, "val") or "1"
    return settings


def _is_set(settings: Settings, name: str) -> bool:
    return is_on(settings.get(name, ""))


def _is_behind(drawing: Element) -> bool:
    return (
        name_of(drawing) == "background"
        or is_on(drawing.get("behindDoc", ""))
        or "z-index:-" in drawing.get("style", "")
    )


def _is_filled(properties: Element | None) -> bool:
    return _settings(properties).get("shd", "") not in _NO_FILL


def _within(parent: Element, *names: str) -> Iterator[Element]:
    """The nearest descendants of those names: content controls may wrap paragraphs, rows and cells."""
    for child in children(parent):
        if name_of(child) in names:
            yield child
        elif name_of(child) not in _DROPPED:
            yield from _within(child, *names)
