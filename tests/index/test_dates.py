import datetime

import pytest

from edge_rag.index import Locator, Section, dates
from tests.index.stand_in import document


@pytest.mark.parametrize(
    ("opening", "date"),
    [
        ("Acme Ltd\nDue date: 1 May 2024\nInvoice date: 2 April 2024", "2024-04-02"),
        ("Invoice no: 7 | Date: 25/12/2023", "2023-12-25"),
        ("Date\nMarch 5th, 2024\nAmount", "2024-03-05"),
        ("Subject: Hello\nDate: Tue, 01 Oct 2024 12:34:56 +0000", "2024-10-01"),
        ("Erika Muster\nKöln, den 3. März 2024\n\nSehr geehrte Frau Roth,", "2024-03-03"),
        ("Acme Ltd" + " " * 900 + "Date:" + " " * 30 + "2024-04-03", "2024-04-03"),
        ("Datum: 03.04.2024", "2024-04-03"),
        ("通知\n日期：2024年3月5日", "2024-03-05"),
        ("Lease\nThis agreement is made on 20 August 2024 between A and B.", "2024-08-20"),
        ("Policy\n\nEffective 1 March 2025. It replaces the last.", "2025-03-01"),
        ("Review\nJuly 2025\n\nSales rose.", "2025-07"),
        ("Minutes of 12 March 2024\nPresent: all", "2024-03-12"),
        # None of these is the document's own, or can be read in only one way.
        ("Date: 03/04/2024", None),
        ("Date of birth: 5 March 1980\nExpiry date: 1 May 2030", None),
        ("Car\nMOT due 17 March 2026\nThe war ended on 8 May 1945.", None),
        ("Pay by:\n28 April 2024", None),
        ("Effective December 15, 2023, bookings are limited.", None),
        ("1 May 2024\nRain\n2 May 2024\nSun\n3 May 2024\nFog", None),
        ("Date: 31 February 2024", None),
    ],
)
def test_a_stated_date(opening, date):
    assert dates.stated(opening) == date


@pytest.mark.parametrize(
    ("path", "date"),
    [
        ("/2020-01-01/2024-03-05 notes.md", "2024-03-05"),
        ("C:\\scans\\scan_20240305_1200.pdf", "2024-03-05"),
        ("bill_2025-01.pdf", "2025-01"),
        ("Payslip March 2024.pdf", "2024-03"),
        ("letter 25-12-2023.doc", "2023-12-25"),
        ("expenses_2025.xlsx", "2025"),
        ("IMG_2024.jpg", None),
        ("order 120245.pdf", None),
        ("/2020-01-01/notes.md", None),
    ],
)
def test_a_date_in_a_name(path, date):
    assert dates.named(path) == date


def test_each_document_and_message_has_the_best_date_there_is(store):
    noon = int(datetime.datetime(2021, 6, 7, 12).timestamp())
    sent = datetime.date(2019, 1, 2)
    messages = [Section(0, 3, Locator(part="message 1"), date=sent), Section(4, 7, Locator(part="message 2019"))]
    for path, text, sections in (
        ("2020-01-01.eml", "Date: 5 March 2018", [Section(0, 18, date=sent)]),
        ("2020-01-01.txt", "Date: 5 March 2018", ()),
        ("2020-01-01.md", "No date", ()),
        ("box.mbox", "one two", messages),
    ):
        store.add(document(path, text, sections, mtime=noon))
    assert store.dates() == {
        "2020-01-01.eml": ("2019-01-02", "content"),
        "2020-01-01.txt": ("2018-03-05", "content"),
        "2020-01-01.md": ("2020-01-01", "name"),
        "box.mbox": ("2021-06-07", "file"),
    }
    assert [passage.date for passage in store.passages("box.mbox")] == ["2019-01-02", "2021-06-07"]
    assert store.search("one", mode="keyword")[0].date == "2019-01-02"


@pytest.mark.parametrize("label", ["Date of Birth", "Born", "Payment due", "Due date", "Valid until", "Start date"])
def test_a_date_beneath_another_things_label_is_not_the_documents(label):
    assert dates.stated(f"Ann Lee\n{label}\n3 March 1980") is None
    assert dates.stated(f"Ann Lee\n{label}\n3 March 1980\nLeeds, 2 April 2024") == "2024-04-02"
