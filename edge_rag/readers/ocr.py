"""Text from pictures, with the `ocr` extra."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

NEEDED = 'needs OCR; install the ocr extra (in a clone of edge-rag: pip install ".[ocr]")'


def available() -> bool:
    return find_spec("rapidocr") is not None


def recognise(image: Any) -> str:
    """The lines of text in a Pillow image."""
    from edge_rag.readers.layout import Line, arrange

    found = _engine()(image.convert("RGB"))
    if not getattr(found, "txts", None):
        return ""
    corners = zip(found.txts, found.boxes.min(axis=1).tolist(), found.boxes.max(axis=1).tolist(), strict=True)
    return arrange([Line(text, left, top, right, bottom) for text, (left, top), (right, bottom) in corners])


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from rapidocr import RapidOCR

    onnxruntime.disable_telemetry_events()
    # The default models come inside the rapidocr package, so nothing is downloaded.
    return RapidOCR(params={"Global.log_level": "critical"})
