"""Real PDFs against Poppler, which shares no code with PDFium."""

import re
import shutil
import subprocess
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from edge_rag.readers import ocr
from edge_rag.readers.source import Reading
from tests.support.documents import sections_of

FILES = sorted((Path(__file__).parents[5] / "shared" / "data" / "real").glob("*/docs/**/*.pdf"))


PAGE_NUMBER = re.compile(r"page|[ivx]+|\d{1,4}")
# What Poppler gives and no reader sees, as the pages' pictures show: a hidden address, the names of clipped
# illustrations, and dingbats taken for letters.
UNSEEN = re.compile(r"http.*africanamerican.*|.*d[is]0\d{7}|0[14]00|4make|wuser")
# Their fonts do not say which characters they hold, so that they are reported as needing OCR.
GARBLED = {"Godfrey Phillips India annual report 2003.pdf": range(1, 8)}


def squeezed(text):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def printed_words(path):
    """Each page's words, but for its number; and those of its first and last lines."""
    printed = subprocess.run(["pdftotext", "-cropbox", "-layout", path, "-"], capture_output=True, check=True).stdout
    for page in printed.decode().split("\f"):
        lines = [list(map(squeezed, line.split())) for line in page.splitlines() if line.strip()]
        edges = {word for line in lines[:2] + lines[-2:] for word in line if not PAGE_NUMBER.fullmatch(word)}
        yield edges.union(*lines[2:-2]), {word for line in lines[:4] + lines[-4:] for word in line}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
@pytest.mark.parametrize("path", FILES, ids=[path.name for path in FILES])
def test_no_visible_word_is_lost(path, monkeypatch):
    """A word is stored with its page, or with the one before, where its sentence began. A header's, anywhere."""
    monkeypatch.setattr(ocr, "available", lambda: False)
    stored, reading = defaultdict(str), Reading()
    for section in sections_of(path.name, path.read_bytes(), reading):
        first = section.locator.page or 0
        for page in range(first, (section.locator.last_page or first) + 1):
            stored[page] += squeezed(section.text) + " "
    pages = list(printed_words(path))
    spread, whole = Counter(word for _, edges in pages for word in edges), "".join(stored.values())
    running = {word for word, count in spread.items() if count > 1}
    lost = [
        (number, word)
        for number, (words, _) in enumerate(pages, 1)
        for word in words
        if word not in (whole if word in running else stored[number - 1] + stored[number])
        and not UNSEEN.fullmatch(word)
        and number not in GARBLED.get(path.name, ())
    ]
    assert not lost
    assert reading.warnings or path.name not in GARBLED
