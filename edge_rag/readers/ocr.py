"""Text from pictures, with the `ocr` extra."""

import os
import re
from functools import cache
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

from edge_rag.readers.pdf.page import Box, Line, Page, Word, line_of, turned, word_at

NEEDED = 'needs OCR; install the ocr extra (in a clone of edge-rag: pip install ".[ocr]")'
# The recogniser's confidence: above which a page is taken to be upright, and below which a line is noise.
_SURE = 0.9
_LEGIBLE = 0.5
# A picture is measured as if its longer side were that of a sheet of paper.
_PAGE_POINTS = 800
_TYPE_SHARE = 0.8


class _Found(NamedTuple):
    """Whole lines, each with its box in pixels and the recogniser's confidence; and the picture's size."""

    lines: list[tuple[Word, float]]
    size: tuple[int, int]


def available() -> bool:
    return find_spec("rapidocr") is not None


def recognise(image: Any, number: int | None) -> Page:
    """A Pillow image as a page, whichever way up it was scanned."""
    found = _read(image)
    upright = sum(len(line.text) * score for line, score in found.lines if _is_level(line))
    if upright < _SURE * sum(len(line.text) for line, _ in found.lines):
        turns = (180,) if sum(_is_level(line) for line, _ in found.lines) * 2 > len(found.lines) else (90, 270)
        found = max(found, *(_read(image.rotate(turn, expand=True)) for turn in turns), key=_merit)
    legible = [line for line, score in found.lines if score >= _LEGIBLE]
    scale = _PAGE_POINTS / max(found.size)
    page = Page(number, Box(0, 0, found.size[0] * scale, found.size[1] * scale), [])
    level = [line for line in legible if _is_level(line)]
    size = median(line.height for line in level) if level else 0
    for order, line in enumerate(legible):
        if _is_level(line):
            page.lines.append(_line(line, scale, size, order))
        else:
            upright_line = word_at(*turned(*line.edges, 3), line.text)
            page.sideways.setdefault(1, []).append(_line(upright_line, scale, upright_line.height, order))
    return page


def _line(found: Word, scale: float, usual: float, order: int) -> Line:
    """The words of a recognised line, spread evenly over its box.

    A box is higher than its type, and by how much depends on the letters, so heights near the usual one are made equal.
    """
    size = _TYPE_SHARE * (usual if 0.65 < found.height / usual < 1.45 else found.height) * scale
    top, step = found.middle * scale - size / 2, found.width * scale / len(found.text)
    words = [
        word_at(
            found.left * scale + step * word.start(), top, found.left * scale + step * word.end(), top + size, word[0]
        )
        for word in re.finditer(r"\S+", found.text)
    ]
    return line_of(words, order)


def _read(image: Any) -> _Found:
    found = _engine()(image.convert("RGB"))
    if not getattr(found, "txts", None):
        return _Found([], image.size)
    boxes = zip(
        found.txts, found.boxes.min(axis=1).tolist(), found.boxes.max(axis=1).tolist(), found.scores, strict=True
    )
    lines = [(word_at(x0, y0, x1, y1, text), score) for text, (x0, y0), (x1, y1), score in boxes if text.strip()]
    return _Found(lines, image.size)


def _is_level(line: Word) -> bool:
    return line.width > line.height or len(line.text) < 3


def _merit(found: _Found) -> float:
    """Vertical lines are read too, as Chinese and Japanese need, but level ones are likelier."""
    return sum(len(line.text) * score**4 * (1 if _is_level(line) else 0.7) for line, score in found.lines)


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from rapidocr import RapidOCR

    onnxruntime.disable_telemetry_events()
    # The default models come inside the rapidocr package, so nothing is downloaded.
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False, "Global.text_score": 0.0})
