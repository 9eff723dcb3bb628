"""Text that nobody can see: off the page, too small, transparent, in the colour of its ground, clipped or painted over.

Colours, layers and the order of painting only raise a suspicion. The page is then drawn with the suspects and without
them, and a word is hidden if that makes no difference. The invisible text over a scan is its OCR layer, and is kept.
"""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import pypdfium2.raw as pdfium

from edge_rag.readers.pdf.drawing import Painting
from edge_rag.readers.pdf.page import Box, Fill, bounds, turned
from edge_rag.readers.pdf.text import Characters, Painted

Colour = tuple[int, int, int]

_ILLEGIBLE_POINTS = 1.0
# Of 255, in any channel.
_CONTRAST = 12
_WHITE = (255, 255, 255)
_UNPAINTED = {pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP}
_BAND_POINTS = 16
_PIXELS = 1400


def visible(page: Any, box: Box, characters: Characters, painting: Painting, words: list[Painted]) -> list[Painted]:
    drawing = painting.drawing
    bands = _by_band(drawing.fills, box)
    grounds = {_WHITE, *(fill.colour for fill in drawing.fills if fill.colour)}
    is_faint = cache(lambda colour: any(_contrast(colour, ground) < _CONTRAST for ground in grounds))
    last_fill = max((fill.order for fill in drawing.fills if fill.colour), default=0)
    shown: list[Painted] = []
    unpainted: set[Painted] = set()
    suspects: list[tuple[Painted, Box]] = []
    style = None
    for word in words:
        if word.style is not style:
            style = word.style
            colour, is_optional = _ink(style.item)
            order, clip = painting.texts.get(bytes(style.item), (0, None))
            is_doubtful = colour is None or is_optional or order < last_fill or is_faint(colour)
        place = word if style.turns == characters.turns else Box(*turned(*word.edges, characters.turns - style.turns))
        is_outside = (
            place.right < box.left or place.left > box.right or place.bottom < box.top or place.top > box.bottom
        )
        if is_outside or style.size <= _ILLEGIBLE_POINTS:
            continue
        shown.append(word)
        if colour is None:
            if not any(picture.holds(place) for picture in drawing.pictures):
                unpainted.add(word)
        elif (clip and not clip.holds(place)) or (
            is_doubtful and (is_optional or _may_be_hidden(place, colour, order, bands))
        ):
            suspects.append((word, place))
    # Letters that were turned into outlines may have their text laid over them too.
    if len(unpainted) == len(shown) and drawing.shapes > len(shown):
        return shown
    gone = unpainted | (_without_effect(page, characters, suspects) if suspects else set())
    return [painted for painted in shown if painted not in gone] if gone else shown


def _ink(item: Any) -> tuple[Colour | None, bool]:
    """A text object's colour, or None if it has none; and whether it is in a layer, which may be switched off."""
    mode = pdfium.FPDFTextObj_GetTextRenderMode(item)
    red, green, blue, alpha = channels = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint()
    is_outline = mode in (pdfium.FPDF_TEXTRENDERMODE_STROKE, pdfium.FPDF_TEXTRENDERMODE_STROKE_CLIP)
    if not (pdfium.FPDFPageObj_GetStrokeColor if is_outline else pdfium.FPDFPageObj_GetFillColor)(item, *channels):
        alpha.value = 255
    if mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE or alpha.value < 3:
        return None, False
    is_optional = mode in _UNPAINTED
    for index in range(pdfium.FPDFPageObj_CountMarks(item)):
        name, length = (ctypes.c_ushort * 3)(), ctypes.c_ulong()
        pdfium.FPDFPageObjMark_GetName(pdfium.FPDFPageObj_GetMark(item, index), name, 6, length)
        is_optional |= bytes(name) == "OC\0".encode("utf-16-le")
    return (red.value, green.value, blue.value), is_optional


def _by_band(fills: list[Fill], page: Box) -> dict[int, list[Fill]]:
    """The fills that reach into each horizontal band of the page, the topmost first."""
    bands = defaultdict(list)
    for fill in reversed(fills):
        top, bottom = max(fill.top, page.top), min(fill.bottom, page.bottom)
        for band in range(int(top // _BAND_POINTS), int(bottom // _BAND_POINTS) + 1):
            bands[band].append(fill)
    return bands


def _may_be_hidden(place: Box, colour: Colour, order: int, bands: dict[int, list[Fill]]) -> bool:
    x, y = place.centre, place.middle
    ground: Colour | None = _WHITE
    for fill in bands.get(int(y // _BAND_POINTS), ()):
        if fill.left < x < fill.right and fill.top < y < fill.bottom:
            if fill.order > order and fill.colour:
                return True
            ground = fill.colour
            break
    return ground is not None and (colour == ground or _contrast(colour, ground) < _CONTRAST)


def _contrast(one: Sequence[int], other: Sequence[int]) -> int:
    return max(abs(one[0] - other[0]), abs(one[1] - other[1]), abs(one[2] - other[2]))


def _without_effect(page: Any, characters: Characters, suspects: list[tuple[Painted, Box]]) -> set[Painted]:
    """The suspects that change no pixel."""
    import numpy as np

    # PDFium draws the page as it is shown, which is turned by its /Rotate.
    turns = page.get_rotation() // 90 - characters.turns
    left, bottom, right, top = page.get_bbox()
    whole = Box(*turned(left, -top, right, -bottom, page.get_rotation() // 90))
    places = [Box(*turned(*place.edges, turns)) for _, place in suspects]
    area = bounds(places)
    margins = area.left - whole.left, whole.bottom - area.bottom, whole.right - area.right, area.top - whole.top
    crop = [max(0.0, margin - 4) for margin in margins]
    scale = min(1.5, _PIXELS / max(area.width, area.height, 1))

    def drawn() -> Any:
        return page.render(scale=scale, crop=crop, draw_annots=False, may_draw_forms=False).to_numpy().astype(np.int16)

    items = {address: item for painted, _ in suspects for address, item in characters.items(painted).items()}
    before = drawn()
    for item in items.values():
        pdfium.FPDFPageObj_SetIsActive(item, False)
    changed = np.abs(before - drawn()).max(axis=2) >= _CONTRAST
    for item in items.values():
        pdfium.FPDFPageObj_SetIsActive(item, True)
    x, y = whole.left + crop[0], whole.top + crop[3]

    def span(start: float, end: float) -> slice:
        return slice(max(0, int(start * scale)), max(0, int(end * scale)) + 1)

    return {
        painted
        for (painted, _), place in zip(suspects, places, strict=True)
        if not changed[span(place.top - y, place.bottom - y), span(place.left - x, place.right - x)].any()
    }
