"""Pictures and scans, through OCR."""

from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import ocr
from edge_rag.readers.source import Section, Skipped, Source


def read(source: Source) -> Iterator[Section]:
    if not ocr.available():
        raise Skipped(f"picture, which {ocr.NEEDED}")  # Most are photographs, so this is no failure.
    from PIL import Image, ImageOps

    with Image.open(source.stream) as image:
        # The frames of a TIFF are pages; those of other formats are an animation.
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        for index in range(pages):
            image.seek(index)
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
            yield Section(ocr.recognise(on_white), Locator(page=index + 1 if pages > 1 else None))
