"""Real PDFs against Poppler, which shares no code with PDFium."""

import re
import subprocess
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from edge_rag.readers import ocr
from edge_rag.readers.source import Reading
from tests.support.documents import sections_of

FILES = sorted((Path(__file__).parents[5] / "shared" / "data" / "real").glob("*/docs/**/*.pdf"))


def squeezed(text):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def lost_words(path, monkeypatch):
    """The words that Poppler finds on a page, and that are stored neither with it nor as a running header."""
    monkeypatch.setattr(ocr, "available", lambda: False)
    stored = defaultdict(str)
    for section in sections_of(path.name, path.read_bytes(), Reading()):
        first = section.locator.page or 0
        for page in range(first, (section.locator.last_page or first) + 1):
            stored[page] += squeezed(section.text) + " "
    printed = subprocess.run(["pdftotext", "-cropbox", "-layout", path, "-"], capture_output=True, check=True).stdout
    pages = [set(map(squeezed, re.findall(r"\S+", page))) for page in printed.decode().split("\f")]
    spread, whole = Counter(word for page in pages for word in page), "".join(stored.values())
    return {
        number: lost
        for number, words in enumerate(pages, 1)
        if (lost := sorted(w for w in words if w not in stored[number] and (spread[w] < 2 or w not in whole)))
    }
