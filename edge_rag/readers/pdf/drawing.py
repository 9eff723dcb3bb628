"""The shapes of a PDF page, from PDFium's page objects: rules, filled areas, pictures and boxes to tick."""

from collections.abc import Iterator
from ctypes import c_float, c_int, c_uint
from itertools import pairwise
from typing import Any

import pypdfium2.raw as pdfium

from edge_rag.readers.pdf.page import Box, Drawing, Fill, bounds, turned

Matrix = tuple[float, float, float, float, float, float]
Point = tuple[float, float]

# In points. A filled shape that is no thicker than this is a rule.
_THICKNESS = 2.5
_SQUARE_SIDES = (5.0, 20.0)
# A path with more is a plot, a map or outlined letters, unless it is all rectangles.
_SEGMENTS = 40
_NESTING = 16
_IDENTITY = (1.0, 0.0, 0.0, 1.0, 0.0, 0.0)


class Painting:
    """Walks a page's objects. `texts` has each text object's turn in the painting and its clip, by its address."""

    def __init__(self, page: Any, turns: int) -> None:
        self.drawing = Drawing()
        self.texts: dict[bytes, tuple[int, Box | None]] = {}
        self._clips: dict[bytes, Box | None] = {}
        self._turns = turns
        self._floats = c_float(), c_float(), c_float(), c_float()
        self._channels = c_uint(), c_uint(), c_uint(), c_uint()
        self._modes = c_int(), c_int()
        self._count = 0
        count = pdfium.FPDFPage_CountObjects(page)
        self._walk((pdfium.FPDFPage_GetObject(page, index) for index in range(count)), None, None, 0)
        self.drawing.rules = _merged(self.drawing.rules)
        upright = _merged([Box(bar.top, bar.left, bar.bottom, bar.right) for bar in self.drawing.bars])
        self.drawing.bars = [Box(bar.top, bar.left, bar.bottom, bar.right) for bar in upright]

    def _walk(self, objects: Iterator[Any], outer: Matrix | None, clip: Box | None, depth: int) -> None:
        for item in objects:
            self._count += 1
            kind = pdfium.FPDFPageObj_GetType(item)
            if kind == pdfium.FPDF_PAGEOBJ_TEXT:
                self.texts[bytes(item)] = self._count, self._clip(item, outer, clip)
            elif kind == pdfium.FPDF_PAGEOBJ_PATH:
                self._path(item, outer, self._clip(item, outer, clip))
            elif kind == pdfium.FPDF_PAGEOBJ_FORM:
                if depth < _NESTING:
                    count = pdfium.FPDFFormObj_CountObjects(item)
                    inner = [pdfium.FPDFFormObj_GetObject(item, index) for index in range(count)]
                    self._walk(iter(inner), _matrix(item, outer), self._clip(item, outer, clip), depth + 1)
            else:
                box = self._bounds(item, outer)
                self.drawing.fills.append(Fill(*box.edges, None, self._count))
                if kind == pdfium.FPDF_PAGEOBJ_IMAGE:
                    self.drawing.pictures.append(box)

    def _clip(self, item: Any, outer: Matrix | None, clip: Box | None) -> Box | None:
        """The box outside which nothing of an object is painted, within its form's."""
        paths = pdfium.FPDFPageObj_GetClipPath(item)
        for path in range(pdfium.FPDFClipPath_CountPaths(paths)):
            # Objects share a path, so the address of its first point stands for it.
            key = bytes(pdfium.FPDFClipPath_GetPathSegment(paths, path, 0))
            if key not in self._clips:
                count = pdfium.FPDFClipPath_CountPathSegments(paths, path)
                segments = (pdfium.FPDFClipPath_GetPathSegment(paths, path, index) for index in range(count))
                points = [self._point(segment, outer or _IDENTITY) for segment in segments] if count < _SEGMENTS else []
                self._clips[key] = bounds(Box(x, y, x, y) for x, y in points) if points else None
            if own := self._clips[key]:
                clip = clip or own
                clip = Box(
                    max(own.left, clip.left),
                    max(own.top, clip.top),
                    min(own.right, clip.right),
                    min(own.bottom, clip.bottom),
                )
        return clip

    def _point(self, segment: Any, matrix: Matrix) -> Point:
        x, y = self._floats[:2]
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        return self._placed(x.value, y.value, matrix)

    def _path(self, item: Any, outer: Matrix | None, clip: Box | None) -> None:
        drawing = self.drawing
        drawing.shapes += 1
        box = self._bounds(item, outer)
        if clip and (clip.overlap(box) < 0 or clip.bottom < box.top or box.bottom < clip.top):
            return
        width, height = box.right - box.left, box.bottom - box.top
        if min(width, height) <= _THICKNESS:
            self._add_rule(box)
            return
        pdfium.FPDFPath_GetDrawMode(item, *self._modes)
        is_filled, is_stroked = (bool(mode.value) for mode in self._modes)
        colour = None
        if is_filled:
            pdfium.FPDFPageObj_GetFillColor(item, *self._channels)
            red, green, blue, alpha = (channel.value for channel in self._channels)
            colour = red, green, blue
            if alpha:
                drawing.fills.append(Fill(*box.edges, colour, self._count))
        count = pdfium.FPDFPath_CountSegments(item)
        is_small = max(width, height) <= _SQUARE_SIDES[1]
        if not is_stroked and (count in (4, 5) or count < 2):
            return
        outlines = self._outlines(item, count, outer)
        if is_small and (outlines is None or any(map(_has_slant, outlines))):
            drawing.ticks.append(box)
            return
        is_empty = colour is None or min(colour) > 240
        if is_small and is_stroked and is_empty and width > _SQUARE_SIDES[0] and abs(width - height) < 1.5:
            drawing.squares.append(box)
            return
        for points in outlines or ():
            xs, ys = zip(*points, strict=True)
            if is_stroked:
                for (x0, y0), (x1, y1) in pairwise(points):
                    if min(abs(x1 - x0), abs(y1 - y0)) < 1:
                        self._add_rule(Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)))
            elif min(max(xs) - min(xs), max(ys) - min(ys)) <= _THICKNESS:
                self._add_rule(Box(min(xs), min(ys), max(xs), max(ys)))

    def _outlines(self, item: Any, count: int, outer: Matrix | None) -> list[list[Point]] | None:
        """The straight stretches of a path, or None for a figure."""
        matrix = _matrix(item, outer)
        outlines: list[list[Point]] = []
        bent = 0
        for index in range(count):
            segment = pdfium.FPDFPath_GetPathSegment(item, index)
            point = self._point(segment, matrix)
            kind = pdfium.FPDFPathSegment_GetType(segment)
            if kind == pdfium.FPDF_SEGMENT_LINETO and outlines:
                outlines[-1].append(point)
                bent += _has_slant(outlines[-1][-2:])
            else:
                outlines.append([point])
                bent += kind == pdfium.FPDF_SEGMENT_BEZIERTO
            if bent > (12 if count <= _SEGMENTS else 2):
                return None
        return outlines

    def _add_rule(self, box: Box) -> None:
        width, height = box.right - box.left, box.bottom - box.top
        if width > height and width > _THICKNESS:
            self.drawing.rules.append(Box(box.left, box.middle, box.right, box.middle))
        elif height > _THICKNESS:
            self.drawing.bars.append(Box(box.centre, box.top, box.centre, box.bottom))

    def _bounds(self, item: Any, outer: Matrix | None) -> Box:
        left, bottom, right, top = self._floats
        pdfium.FPDFPageObj_GetBounds(item, left, bottom, right, top)
        if outer is None:
            return Box(*turned(left.value, -top.value, right.value, -bottom.value, self._turns))
        (x0, y0), (x1, y1) = self._placed(left.value, bottom.value, outer), self._placed(right.value, top.value, outer)
        return Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))

    def _placed(self, x: float, y: float, matrix: Matrix) -> Point:
        a, b, c, d, e, f = matrix
        x, y = a * x + c * y + e, -(b * x + d * y + f)
        return turned(x, y, x, y, self._turns)[:2]


def _matrix(item: Any, outer: Matrix | None) -> Matrix:
    own = pdfium.FS_MATRIX()
    pdfium.FPDFPageObj_GetMatrix(item, own)
    a, b, c, d, e, f = outer or _IDENTITY
    return (
        own.a * a + own.b * c,
        own.a * b + own.b * d,
        own.c * a + own.d * c,
        own.c * b + own.d * d,
        own.e * a + own.f * c + e,
        own.e * b + own.f * d + f,
    )


def _has_slant(points: list[Point]) -> bool:
    return any(min(abs(x1 - x0), abs(y1 - y0)) >= 1 for (x0, y0), (x1, y1) in pairwise(points))


def _merged(rules: list[Box]) -> list[Box]:
    """Horizontal rules from the top down, with those that are drawn cell by cell, or double, made one."""
    levels: list[list[Box]] = []
    for rule in sorted(rules, key=lambda rule: rule.top):
        if levels and rule.top - levels[-1][0].top <= _THICKNESS:
            levels[-1].append(rule)
        else:
            levels.append([rule])
    merged: list[Box] = []
    for level in levels:
        start = len(merged)
        for rule in sorted(level, key=lambda rule: rule.left):
            if len(merged) > start and rule.left <= merged[-1].right + 1.6:
                merged[-1].right = max(merged[-1].right, rule.right)
            else:
                merged.append(rule)
    return sorted(merged, key=lambda rule: rule.top)
