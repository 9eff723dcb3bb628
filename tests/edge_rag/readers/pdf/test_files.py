import pytest

from edge_rag.readers import ocr
from edge_rag.readers.source import Reading, Skipped, Unreadable
from tests.support.documents import PDF_PICTURE, pdf, placed, sections_of, text_of

COLUMNS = [
    [
        "The tenant pays the rent on",
        "the first day of each month",
        "and keeps the garden tidy",
        "in summer and in winter,",
    ],
    [
        "while the landlord mends",
        "the roof and the gutters as",
        "soon as they are found to",
        "leak or to be blocked, and",
    ],
    [
        "either of them may end the",
        "lease with two months of",
        "notice given in writing to",
        "the address of the other.",
    ],
]


def painted(cells):
    return "".join(placed(40 + 180 * column, 700 - 12 * row, COLUMNS[column][row]) for column, row in cells)


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        ([(column, row) for column in range(3) for row in range(4)], 3),
        ([(column, row) for row in range(4) for column in range(3)], 3),
        ([(column, row) for row in range(4) for column in range(2)], 2),
        ([(column, row) for column in (1, 0) for row in range(4)], 2),
    ],
    ids=["in order", "across three", "across two", "back to front"],
)
@pytest.mark.parametrize(("turn", "keys"), [("", ""), ("0 .7 -.7 0 600 0 cm\n", "/Rotate 90"), ("", "/Rotate 180")])
def test_columns_are_read_one_after_another(cells, count, turn, keys):
    heading = "The terms of the lease, as they were agreed between both of the parties in the spring of that year"
    text = text_of("a.pdf", pdf(turn + placed(40, 740, heading) + painted(cells), page_keys=keys))
    assert text.split() == " ".join([heading, *(line for column in COLUMNS[:count] for line in column)]).split()


def test_pages_count_blank_ones_and_bookmarks_give_headings():
    bookmarks = ["<< /First 4 0 R /Last 4 0 R >>", "<< /Title (Notice) /Parent 3 0 R /Dest [9 0 R /Fit] >>"]
    last = placed(40, 700, "The rest of the chapter before this one, which runs on for quite a while.")
    last += placed(40, 660, "2 Notice") + placed(40, 640, "Two months.")
    data = pdf(placed(40, 700, "First"), "", last, catalog_keys="/Outlines 3 0 R", objects=bookmarks)
    places = [(section.locator.page, section.locator.headings, section.text[:8]) for section in sections_of("x", data)]
    assert places == [(1, (), "First"), (3, (), "The rest"), (3, ("2 Notice",), "2 Notice")]


def test_scans_are_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(ocr, "available", lambda: False)
    for name, data in (
        ("a.pdf", pdf(PDF_PICTURE)),
        ("a.pdf", pdf(PDF_PICTURE + placed(9, 9, "Scanned"))),
    ):
        with pytest.raises(Unreadable, match="needs OCR"):
            text_of(name, data)
    with pytest.raises(Skipped, match="needs OCR"):
        text_of("a.PNG", b"")
    reading = Reading()
    assert text_of("a.pdf", pdf(placed(40, 700, "Typed"), PDF_PICTURE), reading) == "Typed"
    assert reading.warnings == [f"page 2 {ocr.NEEDED}"]


@pytest.mark.slow
@pytest.mark.parametrize("turn", [0, 90, 180])
def test_ocr_reads_a_picture_of_columns(tmp_path, turn):
    pytest.importorskip("rapidocr")
    import pypdfium2

    page = pypdfium2.PdfDocument(pdf(painted((column, row) for column in range(2) for row in range(4))))[0]
    page.render(scale=2.5, crop=(0, 600, 200, 50)).to_pil().rotate(turn, expand=True).save(tmp_path / "a.png")
    assert text_of("a.png", (tmp_path / "a.png").read_bytes()).split() == " ".join(COLUMNS[0] + COLUMNS[1]).split()


def test_a_damaged_page_does_not_cost_the_others():
    whole = pdf(*(placed(50, 700, word) for word in ("one", "two", "three")))
    reading = Reading()
    found = sections_of("a.pdf", whole.replace(b" 5 0 R 7", b" 0 0 R 7"), reading)
    assert [(item.locator.page, item.text) for item in found] == [(1, "one"), (3, "three")]
    assert reading.warnings == ["page 2 is damaged"]
