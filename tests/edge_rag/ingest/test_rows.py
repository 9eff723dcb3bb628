"""Tables from their files into a library, and out again as passages and as typed cells."""

import datetime
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.index import Store, cells
from tests.index.stand_in import VOCABULARY, BagOfWords
from tests.support.documents import separated, workbook
from tests.support.ingesting import write


def rows_of(library, path):
    with Store(library.path, None) as store:
        return list(store.rows(str(path)))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"1,234.50": 1234.5, "1.234,50 €": 1234.5, "1 234": 1234, "12,34,567": 1234567, "1'234.5": 1234.5}.items(),
        *{"-£5.00": -5, "$(874)": -874, "(29 )": -29, "−3": -3, "12-": -12, "USD 7": 7, "12.5 kg": 12.5}.items(),
        *{
            "6.25%": 0.0625,
            "1.5E+03": 1500,
            ".5": 0.5,
            "0": 0,
            "１２５０．５": 1250.5,
            "TRUE": True,
            "[ ]": False,
        }.items(),
        ("5 March 2024", datetime.date(2024, 3, 5)),
        ("2024-03-05 09:30:00", datetime.datetime(2024, 3, 5, 9, 30)),
        ("37:30:00", datetime.timedelta(hours=37.5)),
        *((text, None) for text in ("00052", "INV-42", "12A", "5 May", "3 High Street", "1.2.3", "4" * 16, "-", "")),
        *((text, None) for text in ("03/04/2024", "1939/40", "020 7946 0000", "$1.2m", "2021-2022", "1.2 bn")),
    ],
)
def test_the_value_of_a_text(text, value):
    assert cells.parse(text) == value


def test_typed_cells_outlast_their_file_and_go_with_their_document(library, folder):
    day = datetime.date(2024, 2, 29)
    data = workbook(
        Costs=[["Day", "Item", "Cost", "Share"], [day, "a | Cost: 9", (1200.456, "£#,##0"), (0.5, "0%")], [day, "", 3]],
        Staff=[["Our staff"], ["Name", "Born", "Pay"], ["Ann", (day, "mmm-yy"), 7]],
    )
    library.ingest(write(folder, {"a.xlsx": data}))
    (path := folder / "a.xlsx").unlink()
    first, second, third = rows_of(library, path)
    assert first.table == (1, "", ("Day", "Item", "Cost", "Share"))
    assert (first.texts, first.values) == (("2024-02-29", "a | Cost: 9", "£1,200", "50%"), (day, None, 1200.456, 0.5))
    assert (second.texts, second.values) == (("2024-02-29", "", "3", ""), (day, None, 3, None))
    assert (third.table[:2], third.values, third.locator.sheet, third.locator.row) == (
        (2, "Our staff"),
        (None, day, 7),
        "Staff",
        3,
    )
    assert library.text(path, third.start, third.end) == "Name: Ann | Born: February 2024 | Pay: 7"
    with Store(library.path, None) as store:
        store.reindex(BagOfWords(window=20, seed=1))
    assert rows_of(library, path) == [first, second, third]
    library.remove(path)
    assert rows_of(library, path) == []


def test_a_table_settles_its_own_decimals_and_dates(library, folder):
    files = {
        "de.csv": "Tag;Betrag\n03/04/2024;1.250\n25/04/2024;3,50",
        "us.csv": "Day;Sum\n03/04/2024;1.250\n04/25/2024;3.50",
        "either.csv": "Day;Sum\n03/04/2024;1,250",
    }
    library.ingest(write(folder, files))
    assert [rows_of(library, folder / name)[0].values for name in files] == [
        (datetime.date(2024, 4, 3), 1250),
        (datetime.date(2024, 3, 4), 1.25),
        (None, 1250),
    ]
    assert {hit.date for hit in library.search("2024", mode="keyword")} == {datetime.date.today().isoformat()}


def test_a_merged_amount_is_marked_so_that_it_is_summed_once(library, folder):
    page = "<table><tr><th>Who<th>Net<th>Tax<tr><td>Al<td rowspan=2>5<td>1<tr><td>Bo<td>2<tr><td>Cy<td colspan=2>7"
    library.ingest(write(folder, {"a.html": page}))
    assert [(row.values, tuple(row.repeated)) for row in rows_of(library, folder / "a.html")] == [
        ((None, 5, 1), ()),
        ((None, 5, 2), (1,)),
        ((None, 7, 7), (2,)),
    ]


def test_totals_are_known_by_their_arithmetic(library, folder):
    table = "Firm,Paid\nOak,1\nElm,2\nSubtotal,3\nAsh,3\nTotal Energies,9\n,12\nGrand total,15"
    library.ingest(write(folder, {"a.csv": table}))
    assert [row.values[1] for row in rows_of(library, folder / "a.csv") if not row.is_total] == [1, 2, 3, 9]


def test_every_cell_of_a_long_table_comes_back(library, folder):
    choices = random.Random(0)
    rows = [(choices.choice(VOCABULARY), str(number), choices.choice(["", "é😀"])) for number in range(5000)]
    library.ingest(write(folder, {"a.csv": separated([("who", "count", "mark"), *rows])}))
    found = rows_of(library, folder / "a.csv")
    assert [row.texts for row in found] == rows and [row.locator.row for row in found] == list(range(2, 5002))
    assert sum(row.values[1] for row in found) == sum(range(5000)) and library.check() == []


@settings(max_examples=10)
@given(st.lists(st.integers(1, 16), min_size=2, max_size=30), st.sampled_from(["a.csv", "a.md", "a.html"]))
def test_no_passage_cuts_a_row(library, folder, lengths, name):
    """The stand-in's window is 40 tokens, and these rows have up to 55, with full stops inside."""
    rows = [["Key", "Remark"], *([str(key), "So. Then " * length] for key, length in enumerate(lengths))]
    forms = {
        "a.csv": separated(rows),
        "a.md": "Some words first.\n\n" + "".join(f"|{a}|{b}|\n" for a, b in [rows[0], "--", *rows[1:]]) + "\nEnd.",
        "a.html": "<p>Some words first.<table>" + "".join(f"<tr><td>{a}<td>{b}" for a, b in rows) + "</table><p>End.",
    }
    library.ingest(write(folder, {name: forms[name]}))
    lines = [line for passage in library.passages(str(folder / name)) for line in passage.text.split("\n")]
    assert all(f"Key: {key} | Remark: {remark.strip()}" in lines for key, remark in rows[1:])


def test_a_row_too_long_for_any_passage_is_cut_between_cells_and_keeps_its_key(library, folder):
    rows = [["Name", *(f"measure{number}" for number in range(60))], ["Kelstead", *map(str, range(100, 160))]]
    library.ingest(write(folder, {"a.csv": separated(rows)}))
    first, *later = [passage for passage in library.passages(str(folder / "a.csv")) if passage.row == 2]
    assert first.text.startswith("Name: Kelstead") and len(later) > 3
    assert all(piece.headings == ("Name: Kelstead",) and piece.text.startswith("| measure") for piece in later)
    assert "measure59: 159" in library.search("Kelstead measure59", 1, mode="keyword")[0].text


def test_a_library_lists_its_documents_and_gives_their_rows(library, folder):
    table = "Item,Cost\nDesk,120.50\nLamp,30\nTotal,150.50\n"
    write(folder, {"office/costs_2024-03.csv": table, "notes.md": "# Plans\n\nPaint the hall."})
    library.ingest(folder)
    notes, costs = library.documents()
    assert (notes.name, notes.title, notes.is_date_stated, notes.chunks) == ("notes.md", "", False, 1)
    assert (costs.name, costs.date, costs.is_date_stated) == ("office/costs_2024-03.csv", "2024-03", True)
    assert library.documents(["*.csv"]) == [costs]

    rows = list(library.rows(costs.path))
    assert [(row.texts[0], row.values[1], row.is_total, row.hit.row) for row in rows] == [
        ("Desk", 120.5, False, 2),
        ("Lamp", 30, False, 3),
        ("Total", 150.5, True, 4),
    ]
    assert {(row.table, row.columns, row.hit.name) for row in rows} == {(1, ("Item", "Cost"), costs.name)}
    assert all(library.text(costs.path, row.hit.start, row.hit.end) == row.hit.text for row in rows)
    assert list(library.rows(notes.path)) == list(library.rows("absent")) == []
