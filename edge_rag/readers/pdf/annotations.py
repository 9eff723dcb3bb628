"""What is laid over a PDF page: the values of its form, comments, marks that strike out, and links."""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import pypdfium2.raw as pdfium

from edge_rag.index.records import Locator
from edge_rag.readers import inline
from edge_rag.readers.document import Block, Field, Note
from edge_rag.readers.pdf.page import Box, Line, Word, line_of, turned, type_size, word_at

_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_BOXES = (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)
# A pop-up repeats the comment that it belongs to, and a link's contents describe it to a screen reader.
_SILENT = (pdfium.FPDF_ANNOT_POPUP, pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_WIDGET)
_QUOTED_WORDS = 12


class Annotations:
    """`strokes` are the lines of the marks that strike text out."""

    def __init__(self, document: Any, page: Any, turns: int, place: Locator) -> None:
        self.strokes: list[Box] = []
        self._turns, self._place = turns, place
        self._links: list[tuple[str, Box]] = []
        self._fields: list[tuple[str, str | bool, Box]] = []
        self._comments: list[tuple[str, list[Box]]] = []
        self._typed: list[tuple[str, Box]] = []
        for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
            annotation = pdfium.FPDFPage_GetAnnot(page, index)
            if annotation and not pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                self._add(document, annotation)
            pdfium.FPDFPage_CloseAnnot(annotation)

    def has_field_at(self, box: Box) -> bool:
        return any(area.holds(box) for *_, area in self._fields)

    def comments(self, words: Sequence[Word]) -> Iterator[Block]:
        """Each comment, with the words that it marks."""
        for text, areas in self._comments:
            marked = [word.text for word in words if any(area.holds(word) for area in areas)] if areas else []
            quoted = " ".join(marked[:_QUOTED_WORDS]) + " …" * (len(marked) > _QUOTED_WORDS)
            yield Note(text, f'comment on "{quoted}"' if quoted else "comment", self._place)

    def add_addresses(self, words: Sequence[Word]) -> None:
        """Writes each link's address after its last word. A link that wraps is one annotation a line."""
        for address, links in groupby(self._links, lambda link: link[0]):
            linked = [word for _, area in links for word in words if area.holds(word)]
            if text := "".join(word.text for word in linked):
                last = linked[-1]
                word = last.text.rstrip(".,;:") or last.text
                last.text = word + inline.linked(text, address)[len(text) :] + last.text[len(word) :]

    def add_values(self, lines: list[Line]) -> Iterator[Block]:
        """Prints the form's values among the lines. Those with no label near them are yielded, by their own names."""
        printed = list(lines)
        size = type_size(printed) if printed else 10
        order = max((line.order for line in printed), default=0)
        for name, value, box in [*self._fields, *(("", text, box) for text, box in self._typed)]:
            if label := _label(box, printed, is_box=isinstance(value, bool)):
                text = inline.ticked(value) if isinstance(value, bool) else inline.one_line(value)
                height = min(label.height, 1.2 * size)
                top = (
                    label.bottom - height
                    if (label.overlap(box) < box.width / 2 and label.bottom > box.top) or label.is_level_with(box)
                    else max(box.top, label.bottom)
                )
                right = min(box.right, box.left + 0.5 * height * len(text))
                order += 1
                lines.append(line_of([word_at(box.left, top, right, top + height, text)], order))
            elif value:
                yield Field(name, value, self._place)

    def _add(self, document: Any, annotation: Any) -> None:
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        rectangle = pdfium.FS_RECTF()
        pdfium.FPDFAnnot_GetRect(annotation, rectangle)
        box = self._box([rectangle.left, rectangle.right], [rectangle.top, rectangle.bottom])
        if kind == pdfium.FPDF_ANNOT_WIDGET:
            self._fields += [(name, value, box) for name, value in _field(document.formenv, annotation)]
        elif kind == pdfium.FPDF_ANNOT_LINK:
            action = pdfium.FPDFLink_GetAction(pdfium.FPDFAnnot_GetLink(annotation))
            if action and (size := pdfium.FPDFAction_GetURIPath(document, action, None, 0)):
                buffer = ctypes.create_string_buffer(size)
                pdfium.FPDFAction_GetURIPath(document, action, buffer, size)
                self._links.append((buffer.value.decode(errors="replace").strip(), box))
        if kind in _SILENT:
            return
        areas = list(self._marked_areas(annotation))
        if kind == pdfium.FPDF_ANNOT_STRIKEOUT:
            self.strokes += [Box(area.left, area.middle, area.right, area.middle) for area in areas or [box]]
        if text := _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents").replace("\r", "\n"):
            # Forms without fields are filled in with the typewriter tool.
            intent = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"IT")
            if intent.lower() == "freetexttypewriter":
                self._typed.append((text, box))
            else:
                self._comments.append((text, areas))

    def _marked_areas(self, annotation: Any) -> Iterator[Box]:
        quad = pdfium.FS_QUADPOINTSF()
        for index in range(pdfium.FPDFAnnot_CountAttachmentPoints(annotation)):
            if pdfium.FPDFAnnot_GetAttachmentPoints(annotation, index, quad):
                yield self._box([quad.x1, quad.x2, quad.x3, quad.x4], [quad.y1, quad.y2, quad.y3, quad.y4])

    def _box(self, xs: list[float], ys: list[float]) -> Box:
        return Box(*turned(min(xs), -max(ys), max(xs), -min(ys), self._turns))


def _label(box: Box, lines: list[Line], is_box: bool) -> Line | None:
    """The nearest line that is level with a field and before it, or else just above it. A box's may come after it."""
    level = [line for line in lines if line.is_level_with(box) and (is_box or line.left < box.left)]
    level = level or [
        line for line in lines if line.left < box.left and line.top < box.bottom and box.top < line.bottom
    ]
    if level:
        return min(level, key=lambda line: (max(0, -line.overlap(box)) // line.height, line.top))
    above = [line for line in lines if line.overlap(box) > 0 and -0.5 < (box.top - line.bottom) / line.height < 1.5]
    return max(above, key=lambda line: line.bottom, default=None)


def _field(form: Any, widget: Any) -> Iterator[tuple[str, str | bool]]:
    if form and (kind := pdfium.FPDFAnnot_GetFormFieldType(form, widget)) >= 0:
        name = _string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        name = name or _string(pdfium.FPDFAnnot_GetFormFieldName, form, widget)
        if kind in _BOXES:
            yield name, bool(pdfium.FPDFAnnot_IsChecked(form, widget))
            return
        value = _string(pdfium.FPDFAnnot_GetFormFieldValue, form, widget)
        # A choice is stored as a code, and shown as its option's label.
        options = range(pdfium.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [index for index in options if pdfium.FPDFAnnot_IsOptionSelected(form, widget, index)]
        value = ", ".join(_string(pdfium.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen) or value
    else:
        # Merging PDFs often keeps the widgets and loses the form that they belong to.
        name, value, state = (_string(pdfium.FPDFAnnot_GetStringValue, widget, key) for key in (b"T", b"V", b"AS"))
        if state or _string(pdfium.FPDFAnnot_GetStringValue, widget, b"FT") == "Btn":
            if state or value:
                yield name, (state or value) != "Off"
            return
    if value:
        yield name, value


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()
