"""What people are shown of an ingestion's faults."""

from edge_rag import FileNote, IngestReport
from edge_rag.cli.summary import faults, print_report
from edge_rag.readers.ocr import NEEDED


def test_thousands_of_pictures_take_two_lines_and_hide_nothing_else():
    photos = [FileNote(f"{number}.jpg", f"picture, which {NEEDED}") for number in range(3000)]
    others = [FileNote("scan.pdf", NEEDED), FileNote("locked.pdf", "needs a password")]
    mail = [FileNote(f"{n}.eml", f"{n}.jpg: {NEEDED}; page {n} {NEEDED}; and {n} more") for n in range(500)]
    mixed = FileNote("odd.eml", f"a.jpg: {NEEDED}; b.docx: is damaged; c.jpg: {NEEDED}")
    lines = []
    print_report(IngestReport(skipped=photos, failed=others, incomplete=[mixed, *mail]), lines.append)
    assert lines[1:] == [
        f"Skipped, picture, which {NEEDED}: 0.jpg, 1.jpg, 2.jpg and 2,997 more",
        f"Incomplete: 0.eml, 1.eml, 2.eml and 497 more: a page or attachment {NEEDED}",
        f"Incomplete: odd.eml: a.jpg: needs OCR; b.docx: is damaged; c.jpg: {NEEDED}",
        f"Failed: scan.pdf: {NEEDED}",
        "Failed: locked.pdf: needs a password",
    ]


def test_a_few_partly_read_files_keep_their_page_numbers():
    notes = [FileNote(f"{number}.pdf", f"page {number} {NEEDED}") for number in (2, 3)]
    assert list(faults(notes)) == [f"2.pdf: page 2 {NEEDED}", f"3.pdf: page 3 {NEEDED}"]
