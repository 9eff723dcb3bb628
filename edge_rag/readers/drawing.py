"""DrawingML, which Word and PowerPoint share: paragraphs, tables, charts and SmartArt."""

import re
from collections.abc import Iterator

from edge_rag.readers import outline, superscripts, tables
from edge_rag.readers.package import Element, Package, Relation, attribute, name_of

_FRACTION = re.compile(r"-?\d+\.\d{12,}(E-?\d+)?")
_ABOVE_ZERO = re.compile("[1-9]")


def paragraphs(parent: Element) -> str:
    lines = ("".join(map(_run, paragraph.iter("{*}t", "{*}br"))) for paragraph in parent.iter("{*}p"))
    return "\n".join(line for line in lines if line.strip())


def _run(piece: Element) -> str:
    if name_of(piece) == "br":
        return "\n"
    is_raised = _ABOVE_ZERO.match(attribute(piece.getprevious(), "baseline"))
    return superscripts.marked(piece.text or "") if is_raised else piece.text or ""


def table(element: Element) -> str:
    return outline.table(map(paragraphs, row.iterfind("{*}tc")) for row in element.iterfind("{*}tr"))


def linked_text(element: Element, package: Package, relations: dict[str, Relation]) -> str:
    """The text of the chart or diagram that a `chart` or `relIds` element points at."""
    relation = relations.get(attribute(element, "id") or attribute(element, "dm"))
    if relation is None:
        return ""
    root = package.xml(relation.part)
    return "\n".join(filter(None, [paragraphs(root), *_series(root)]))


def _series(chart: Element) -> Iterator[str]:
    for series in chart.iter("{*}ser"):
        labels = _points(series, "cat") or _points(series, "xVal")
        values = _points(series, "val") or _points(series, "yVal")
        cells = (f"{labels[index]}: {value}" if index in labels else value for index, value in values.items())
        yield " | ".join([*_points(series, "tx").values(), *cells])


def _points(series: Element, kind: str) -> dict[str, str]:
    points: dict[str, str] = {}
    for point in series.iterfind(f"{{*}}{kind}//{{*}}pt"):
        value = point.findtext("{*}v") or ""
        points.setdefault(point.get("idx", ""), tables.cell_text(float(value)) if _FRACTION.fullmatch(value) else value)
    return points
