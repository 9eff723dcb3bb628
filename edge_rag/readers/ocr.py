"""Text from pictures, with the `ocr` extra."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

from edge_rag.readers.layout import Line, arrange

NEEDED = 'needs OCR; install the ocr extra (in a clone of edge-rag: pip install ".[ocr]")'
# The recogniser's confidence: above which a page is taken to be upright, and below which a line is noise.
_SURE = 0.9
_LEGIBLE = 0.5


def available() -> bool:
    return find_spec("rapidocr") is not None


def recognise(image: Any) -> str:
    """The text in a Pillow image, whichever way up it was scanned."""
    found = _lines(image)
    upright = sum(len(line.text) * score for line, score in found if _is_level(line))
    if upright < _SURE * sum(len(line.text) for line, _ in found):
        turns = (180,) if sum(_is_level(line) for line, _ in found) * 2 > len(found) else (90, 270)
        found = max(found, *(_lines(image.rotate(turn, expand=True)) for turn in turns), key=_merit)
    return arrange([line for line, score in found if score >= _LEGIBLE])


def _lines(image: Any) -> list[tuple[Line, float]]:
    found = _engine()(image.convert("RGB"))
    if not getattr(found, "txts", None):
        return []
    boxes = zip(
        found.txts, found.boxes.min(axis=1).tolist(), found.boxes.max(axis=1).tolist(), found.scores, strict=True
    )
    return [(Line(text, *start, *end), score) for text, start, end, score in boxes if text.strip()]


def _is_level(line: Line) -> bool:
    return line.right - line.left > line.height or len(line.text) < 3


def _merit(found: list[tuple[Line, float]]) -> float:
    """Vertical lines are read too, as Chinese and Japanese need, but level ones are likelier."""
    return sum(len(line.text) * score**4 * (1 if _is_level(line) else 0.7) for line, score in found)


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from rapidocr import RapidOCR

    onnxruntime.disable_telemetry_events()
    # The default models come inside the rapidocr package, so nothing is downloaded.
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False, "Global.text_score": 0.0})
