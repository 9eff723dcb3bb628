"""Pictures and scans, through OCR."""

from collections.abc import Iterator

from edge_rag.readers import ocr
from edge_rag.readers.document import Block
from edge_rag.readers.pdf import flow
from edge_rag.readers.pdf.page import Page
from edge_rag.readers.source import Skipped, Source


def read(source: Source) -> Iterator[Block]:
    if not ocr.available():
        raise Skipped(f"picture, which {ocr.NEEDED}")  # Most are photographs, so this is no failure.
    yield from flow.blocks(_pages(source))


def _pages(source: Source) -> Iterator[Page]:
    from PIL import Image, ImageOps

    with Image.open(source.stream) as image:
        # The frames of a TIFF are pages; those of other formats are an animation.
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        for index in range(pages):
            image.seek(index)
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
            yield ocr.recognise(on_white, index + 1 if pages > 1 else None)
