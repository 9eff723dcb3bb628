import csv
import datetime
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.documents import rezipped, sections_of, separated, text_of, workbook, zipped

ROWS = [["name", "pay", "note"], ["Zoë", "1,5", 'says "hi"; waves'], ["José", "2,25", "two\nlines"]]
LINES = ['name: Zoë | pay: 1,5 | note: says "hi"; waves', "name: José | pay: 2,25 | note: two lines"]


def by_row(name, data):
    return {
        section.locator.row + offset: line
        for section in sections_of(name, data)
        for offset, line in enumerate(section.text.split("\n"))
        if line
    }


@pytest.mark.parametrize("above", [[], [["Staff, 2024"], []], [["Staff", "", ""], ["Exported", "2024-05-01"]]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t|")
def test_rows_keep_their_column_names(separator, quoting, above):
    data = separated(above + ROWS, delimiter=separator, quoting=quoting).encode("cp1252")
    lines = by_row("a.CSV", data)
    assert [lines[len(above) + 2], lines[len(above) + 3]] == LINES


@pytest.mark.parametrize(
    ("data", "last"),
    [
        ("sep=:\na:b\nx:1", "a: x | b: 1"),
        ("item;price\ntea;1,5\nrye;2,5", "item: rye | price: 2,5"),
        ('a, b\nx, "y, z"', "a: x | b: y, z"),
        ("Ann,31\nBob,42", "Bob: 42"),
        ("1,Ann,a,b,c\n2,Bob,d,e,f", "2 | Bob | d | e | f"),
        ("Land,2022,2023\nPeru,5,6", "Land: Peru | 2022: 5 | 2023: 6"),
        (",x,y\n0,5,6", "0 | x: 5 | y: 6"),
        ("a,b\nx,1\ny,2,extra", "a: y | b: 2 | extra"),
        ("only\none, or two", "one, or two"),
        ("Prices, spring\n\nitem,cost\ntea,3", "item: tea | cost: 3"),
        ("From,2024-01-01\nTo,2024-02-01\n\nitem,cost\ntea,3", "item: tea | cost: 3"),
        ('a\tb\n"stray\t1\nnext\t2', "a: next | b: 2"),
        ("Who,Score,\n,Low,High\nAnn,1,2", "Who: Ann | Score Low: 1 | Score High: 2"),
        (
            "Person,,Score,\nfirst,last,low,high\nA,B,1,2",
            "Person first: A | Person last: B | Score low: 1 | Score high: 2",
        ),
        ("item,mass\n,kg\nrye,5", "item: rye | mass kg: 5"),
        ("item,price\ntea,3\n\nCosts\nplace,rent\nLeeds,900", "place: Leeds | rent: 900"),
        ("item,price\ntea,3\n\nrye,n/a\noat,4", "item: oat | price: 4"),
        ("item,price\n\ntea,3\n\nrye,4\n\noat,5", "item: oat | price: 5"),
        ("item,size,price\ntea,S,3\n\nrye,M,4\noat,L,5\n\nTotal,,12", "item: Total | price: 12"),
        ("Loss,1939/40,1940/41\nWar,360,183", "Loss: War | 1939/40: 360 | 1940/41: 183"),
        ("Player,1,2,3\nAnn,4,4,5", "Player: Ann | 1: 4 | 2: 4 | 3: 5"),
        (
            ",Home,,Abroad,\n,2019,2018,2019,2018\nRate,4,3,2,1",
            "Rate | Home 2019: 4 | Home 2018: 3 | Abroad 2019: 2 | Abroad 2018: 1",
        ),
        # No header.
        ("Ann,ann@example.org,Leeds\nBob,bob@example.org,York", "Bob | bob@example.org | York"),
        ("Ann,Nurse,Leeds\nBob,Nurse,York", "Bob | Nurse | York"),
        ("2024-01-05,Tea,3.20\n2024-01-06,Rye,4.10", "2024-01-06 | Rye | 4.10"),
        # Labels and values.
        ("Owner,Ann Lee\nAgent,Birch\nStart,2024-03-01\nRent,925", "Rent: 925"),
        ("Name:,Ann,Town:,Leeds\nRole:,Nurse,Ward:,East", "Role: Nurse | Ward: East"),
        ("Client,Ann\nDate,2024-03-01\nTerms,Net\n\nItem,Qty,Cost\nTea,2,3", "Item: Tea | Qty: 2 | Cost: 3"),
        # Words after a gap are another table or the same, and only a value that recurs can tell.
        ("Name,Role,Site\nInes,Warden,North\n\nFirm,Goods,Terms\nOak,Posts,Cash", "Oak | Posts | Cash"),
        ("Name,Role,Site\nInes,Warden,North\n\nAl,Cook,East\nBo,Warden,West", "Name: Bo | Role: Warden | Site: West"),
    ],
)
def test_headers(data, last):
    lines = by_row("a.csv", data)
    assert lines[max(lines)] == last


@given(st.lists(st.lists(st.sampled_from(["", "", "word", "other", "7", "2024"]), max_size=4), max_size=130))
def test_no_cell_is_lost_and_every_row_keeps_its_number(rows):
    lines = by_row("a.tsv", "sep=\t\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert set(lines) == {number for number, row in enumerate(rows, 1) if any(row)}
    for number, line in lines.items():
        words = iter(line.replace(":", "").split())
        assert all(cell in words for cell in filter(None, rows[number - 1]))
        assert len(re.findall(r"\w+(?=$| \|)", line)) in (
            len(cells := list(filter(None, rows[number - 1]))),
            len(cells) - 1,
        )


def test_a_long_table_comes_in_parts_that_keep_their_names_and_rows():
    data = "item,cost\n" + "".join(f"tea,{row}\n" for row in range(2, 12_001))
    assert by_row("a.csv", data)[12_000] == "item: tea | cost: 12000"


def test_workbooks_show_values_as_people_see_them():
    names = ["day", "at", "share", "zip", "price", "sum", "ok"]
    day, at = datetime.date(2024, 2, 29), datetime.datetime(2024, 3, 1, 9, 30)
    row = [day, at, (0.345, "0.0%"), (501, "00000"), (9.5, '#,##0.00 "€"'), 0.1 + 0.2, True]
    notes, staff = sections_of("a.xlsx", workbook(Notes=[["Read me"]], Staff=[[], ["Our staff"], names, row]))
    assert (notes.text, staff.locator.sheet, staff.locator.headings) == (
        "[Notes] Read me",
        "Staff",
        ("Staff", "Our staff"),
    )
    assert staff.text.split("\n")[4 - staff.locator.row] == (
        "day: 2024-02-29 | at: 2024-03-01 09:30:00 | share: 34.5% | zip: 00501 | price: 9.50 € | sum: 0.3 | ok: TRUE"
    )


def test_a_workbook_with_styles_of_an_exporters_own_is_still_read():
    data = rezipped(workbook(S=[["a", "b"], ["x", 1]]), lambda part: part.replace(b"<font>", b'<font unheard="of">'))
    assert text_of("a.xlsx", data).endswith("a: x | b: 1")


def test_opendocument_spreadsheets():
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    date = '<table:table-cell office:value-type="date" office:date-value="2024-02-29"/>'
    rows = "".join(
        f"<table:table-row>{row}</table:table-row>" for row in (cell("who") + cell("day"), cell("Al") + date)
    )
    content = (
        f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="S">{rows}'
        "</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    data = zipped({"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})
    assert text_of("a.ods", data) == "[S] who | day\nwho: Al | day: 2024-02-29"


def test_exports_that_only_claim_to_be_excel():
    assert text_of("a.xls", "<table><tr><td>a<td>b</table>") == "a | b"
    assert text_of("a.xls", "a\tb\nx\t1") == "a | b\na: x | b: 1"


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (datetime.datetime(9999, 12, 31, 23, 59, 59, 997000), "9999-12-31 23:59:59"),  # databases' "no end"
        (datetime.timedelta(hours=37, minutes=30), "37:30:00"),
        (datetime.timedelta(minutes=-90), "-1:30:00"),
    ],
)
def test_the_last_date_and_long_durations(value, shown):
    assert text_of("a.xlsx", workbook(S=[["who", "time"], ["Ann", value]])).endswith(f"time: {shown}")
