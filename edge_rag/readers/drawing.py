"""DrawingML, which Office's formats share: text, tables, charts and SmartArt."""

from collections.abc import Iterator, Mapping, Sequence

from edge_rag.readers import block_tables, equations, inline, number_formats, numbering, slides, wording
from edge_rag.readers.document import Block, Cell, Item, Paragraph, Table
from edge_rag.readers.package import Element, Package, attribute, children, integer, is_on, name_of
from edge_rag.readers.runs import Look, Runs


def text_blocks(body: Element, links: Mapping[str, str], styles: Sequence[Element] = ()) -> Iterator[Block]:
    """The paragraphs within an element. `styles` are the list styles that it inherits, the nearest first."""
    numbers = slides.Numbers()
    styles = [*body.iterfind("{*}txBody/{*}lstStyle"), *styles]
    for paragraph in body.iter("{*}p"):
        depth = integer(attribute(paragraph.find("{*}pPr"), "lvl"), 0)
        holders = [paragraph.find("{*}pPr"), *(style.find(f"{{*}}lvl{depth + 1}pPr") for style in styles)]
        if text := _text(paragraph, links).strip():
            level = _list_level([holder for holder in holders if holder is not None])
            yield numbering.labelled(text, numbers.label(level, depth), depth)


def paragraphs(parent: Element) -> str:
    return wording.plain(text_blocks(parent, {}))


def table(element: Element, links: Mapping[str, str]) -> Iterator[Block]:
    def box(cell: Element) -> block_tables.Box:
        spans = (integer(cell.get(name, ""), 1) for name in ("gridSpan", "rowSpan"))
        return block_tables.Box(list(text_blocks(cell, links)), *spans)

    lines: list[block_tables.Line] = []
    for row in element.iterfind("{*}tr"):
        cells = [cell for cell in row.iterfind("{*}tc") if not is_on(cell.get("hMerge") or cell.get("vMerge") or "")]
        # Every new table has its first row styled as a header, so that is only a hint.
        is_styled = not lines and is_on(attribute(element.find("{*}tblPr"), "firstRow"))
        lines.append(block_tables.Line([box(cell) for cell in cells], emphasised=is_styled))
    return block_tables.table(lines)


def graphic(element: Element, package: Package, part: str) -> Iterator[Block]:
    """The chart or diagram that a `chart` or `relIds` element of a part points at."""
    if (relation := package.relations(part).get(attribute(element, "id") or attribute(element, "dm"))) is None:
        return
    root = package.xml(relation.part)
    if name_of(element) == "chart":
        yield from chart(root)
    else:
        yield from (Item(text) for point in root.iter("{*}pt") if (text := paragraphs(point)))


def chart(root: Element) -> Iterator[Block]:
    """A chart's title, and its numbers as tables: one for all the series that share their categories."""
    from_1904 = is_on(attribute(root.find("{*}date1904"), "val"))
    axes = {attribute(axis.find("{*}axId"), "val"): axis for axis in root.iter("{*}catAx", "{*}dateAx", "{*}valAx")}
    tables: dict[tuple[tuple[int, Cell], ...], list[tuple[str, dict[int, Cell]]]] = {}
    for series in root.iter("{*}ser"):
        plot = next(series.iterancestors())
        across, up = [*(axes.get(attribute(axis, "val")) for axis in plot.iterfind("{*}axId")), None, None][:2]
        name = " ".join(value.text or "" for value in series.iterfind("{*}tx//{*}v"))
        labels = _points(_first(series, "{*}cat", "{*}xVal"), None, across, from_1904)
        data_labels = next((found for holder in (series, plot) for found in holder.iterfind("{*}dLbls")), None)
        values = _points(_first(series, "{*}val", "{*}yVal"), data_labels, up, from_1904)
        columns = tables.setdefault(tuple(labels.items()), [(_title(across), labels)])
        columns.append((" ".join(dict.fromkeys(filter(None, [name, _title(up)]))), values))
        if (
            data_labels is not None
            and is_on(attribute(data_labels.find("{*}showPercent"), "val"))
            and "pie" in _kind(plot)
        ):
            columns.append((f"{name} share".lstrip(), _shares(values)))
        if sizes := _points(series.find("{*}bubbleSize"), None, None, from_1904):
            columns.append((f"{name} size".lstrip(), sizes))
    yield Paragraph(_title(root.find("{*}chart")))
    for columns in [*tables.values(), *map(_extended_data, root.iterfind("{*}chartData/{*}data"))]:
        indexes = sorted({index for _, points in columns[1:] for index in points})
        rows = [[points.get(index, "") for _, points in columns] for index in indexes]
        yield Table([[name for name, _ in columns], *rows], header_rows=1)


def _text(paragraph: Element, links: Mapping[str, str]) -> str:
    runs = Runs()
    for piece in children(paragraph):
        look = _look(piece.find("{*}rPr"), links)
        if name_of(piece) == "br":
            runs.add("\n")
        elif name_of(piece) == "m":
            runs.add(equations.office_math(piece[0]) if len(piece) else "")
        elif not (text := piece.findtext("{*}t") or "").isascii() and (font := piece.find("{*}rPr/{*}sym")) is not None:
            for character in text:  # Only the characters of the private range are set in the run's font for symbols.
                is_symbol = "\uf000" <= character <= "\uf0ff"
                runs.add(character, look._replace(font=attribute(font, "typeface")) if is_symbol else look)
        else:
            runs.add(text, look)
    return runs.take()


def _look(properties: Element | None, links: Mapping[str, str]) -> Look:
    if properties is None:
        return Look()
    baseline = integer(properties.get("baseline", "").rstrip("%"), 0)
    is_clear = attribute(properties.find("{*}solidFill/*/{*}alpha"), "val") in ("0", "0%")
    is_unfilled = (is_clear or properties.find("{*}noFill") is not None) and properties.find(
        "{*}ln/{*}solidFill"
    ) is None
    return Look(
        font=attribute(properties.find("{*}latin"), "typeface"),
        hidden=is_unfilled or integer(properties.get("sz", ""), 1000) <= 100,
        struck=properties.get("strike", "noStrike") != "noStrike",
        shift=(baseline > 0) - (baseline < 0),
        link=links.get(attribute(properties.find("{*}hlinkClick"), "id"), ""),
    )


def _list_level(holders: list[Element]) -> numbering.Level | None:
    for holder in holders:
        for setting in holder:
            match name_of(setting):
                case "buNone":
                    return None
                case "buAutoNum":
                    return slides.automatic(setting.get("type", ""), integer(setting.get("startAt", ""), 1))
                case "buChar" | "buBlip":
                    return numbering.bullet(setting.get("char", ""), attribute(holder.find("{*}buFont"), "typeface"))
    return None


def _first(parent: Element, *paths: str) -> Element | None:
    return next((found for path in paths for found in parent.iterfind(path)), None)


def _kind(plot: Element) -> str:
    return name_of(plot).lower().replace("doughnut", "pie")


def _title(parent: Element | None) -> str:
    if parent is None or (title := parent.find("{*}title")) is None:
        return ""
    return inline.one_line(title.findtext(".//{*}v") or paragraphs(title))


def _points(data: Element | None, labels: Element | None, axis: Element | None, from_1904: bool) -> dict[int, Cell]:
    """A series' values or categories by their index, as its labels or else its cells show them."""
    if data is None:
        return {}
    if levels := data.findall(".//{*}lvl"):
        return _nested_categories(levels)
    is_numeric = _first(data, "{*}numRef", "{*}numLit") is not None
    code = data.findtext(".//{*}formatCode") or "General"
    of_labels, of_axis = (_own_format(holder) for holder in (labels, axis))
    # An axis rounds its marks, which says nothing of the values. It does say that they are shares or dates.
    if code == "General" and axis is not None and name_of(axis) == "dateAx":
        code = "yyyy-mm-dd"
    elif "%" in of_axis and "%" not in code and not _is_stacked_to_100(data):
        code = "0.##%"
    points = {}
    for point in data.iter("{*}pt"):
        text = point.findtext("{*}v") or ""
        cell = _number(text, of_labels or point.get("formatCode") or code, from_1904) if is_numeric else Cell(text)
        points[integer(point.get("idx", ""), 0)] = cell
    return points


def _own_format(holder: Element | None) -> str:
    setting = None if holder is None else holder.find("{*}numFmt")
    return "" if is_on(attribute(setting, "sourceLinked")) else attribute(setting, "formatCode")


def _is_stacked_to_100(data: Element) -> bool:
    return any(attribute(plot.find("{*}grouping"), "val") == "percentStacked" for plot in data.iterancestors())


def _number(text: str, code: str, from_1904: bool) -> Cell:
    try:
        return number_formats.shown(float(text), code, from_1904)
    except ValueError:
        return Cell(text)


def _nested_categories(levels: list[Element]) -> dict[int, Cell]:
    """Each outer category, such as a year over its quarters, is given only where it begins."""
    names = [{integer(point.get("idx", ""), 0): point.findtext("{*}v") or "" for point in level} for level in levels]
    current, points = [""] * len(names), {}
    for index in sorted(names[0]):
        current = [level.get(index, name) for level, name in zip(names, current, strict=True)]
        points[index] = Cell(" ".join(filter(None, reversed(current))))
    return points


def _shares(values: dict[int, Cell]) -> dict[int, Cell]:
    sizes = {index: abs(cell.value) for index, cell in values.items() if isinstance(cell.value, int | float)}
    total = sum(sizes.values())
    return {index: number_formats.shown(size / total, "0%") for index, size in sizes.items() if total}


def _extended_data(data: Element) -> list[tuple[str, dict[int, Cell]]]:
    """The data of the kinds of chart that came with Office 2016, such as waterfalls."""
    columns = []
    for level in [*reversed(data.findall("{*}strDim/{*}lvl")), *data.findall("{*}numDim/{*}lvl")]:
        code = level.get("formatCode")
        cells = (_number(point.text or "", code, False) if code else Cell(point.text or "") for point in level)
        indexes = (integer(point.get("idx", ""), 0) for point in level)
        columns.append((level.get("name", ""), dict(zip(indexes, cells, strict=True))))
    return columns if len(columns) > 1 else [("", {}), *columns]
