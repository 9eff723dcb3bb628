"""One sheet in each kind of workbook, and numbers as they are shown."""

import datetime
import io
import shutil
import struct
import subprocess

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.chart import BarChart
from openpyxl.comments import Comment
from openpyxl.styles import Font

from edge_rag.readers.number_formats import shown
from edge_rag.readers.source import OLE_SIGNATURE, Unreadable
from tests.support.documents import rezipped, text_of, workbook, zipped

# As LibreOffice shows them.
NUMBERS = [
    (2.675, "0.00", "2.68"),
    (-1234.567, "£#,##0.00", "-£1,234.57"),
    (-1234.567, '"$"#,##0.00_);[Red]("$"#,##0.00)', "($1,234.57)"),
    (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
    (12.5, "#,##0.00 [$€-407]", "12.50 €"),
    (-0.004, "0.00", "0.00"),
    (0.0625, "0.00%", "6.25%"),
    (12.5, '0.0"%"', "12.5%"),
    (12.5, '0.0 "kg"', "12.5 kg"),
    (42, '"INV-"0000', "INV-0042"),
    (21340017, "00000\\-0000", "02134-0017"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (1234567.891, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "1.2M"),
    (-12.5, '#,##0.00 "CR";#,##0.00 "DR"', "12.50 DR"),
    (12.5, "0.0E+00", "1.3E+01"),
    (2.675, "# ?/?", "2 2/3"),
    (42, '0 "days"', "42 days"),
    (42, ";;;", ""),
]
# Where that would mislead, or depends on the locale.
OWN_FORMS = [
    (-3, "0.00;[Red]0.00", "-3.00"),
    (45292, "m/d/yy", "2024-01-01"),
    (45292, "mmm-yy", "January 2024"),
    (45292.5, "d/m/yy h:mm", "2024-01-01 12:00:00"),
    (0.395833333, "h:mm AM/PM", "09:30"),
    (1.5625, "[h]:mm", "37:30:00"),
    (1e300, "yyyy-mm-dd", "1e+300"),
    (0.1 + 0.2, "General", "0.3"),
]
FLEET = [
    "Depot: Ashgrove | Vehicle: Van 1 | Cost Fuel: £1,200.46 [note: A leak] | Cost Share: 6.25% | Bought: 2021-03-04",
    "Depot: Ashgrove | Vehicle: Van 2; Spare | Cost Fuel, Cost Share: Leased | Bought: [struck out: sold]",
    "Depot: Mill | Vehicle: Truck <https://example.org/t> | Cost Fuel: was [struck out: 60] 45 | Cost Share: 00052",
]


@pytest.mark.parametrize(("number", "code", "text"), NUMBERS + OWN_FORMS)
def test_numbers_as_they_are_shown(number, code, text):
    assert shown(number, code).text == text


def fleet():
    book, file = openpyxl.Workbook(), io.BytesIO()
    sheet = book.active
    price = CellRichText("was ", TextBlock(InlineFont(strike=True), "60"), " 45")
    for row in (
        ["Depot", "Vehicle", "Cost", None, "Bought"],
        [None, None, "Fuel", "Share"],
        ["Ashgrove", "Van 1", 1200.456, 0.0625, datetime.date(2021, 3, 4)],
        [None, "Van 2\nSpare", "Leased", None, "sold"],
        ["Mill", "Truck", price, 52],
    ):
        sheet.append(row)
    for area in ("A1:A2", "B1:B2", "C1:D1", "E1:E2", "A3:A4", "C4:D4"):
        sheet.merge_cells(area)
    for place, code in (("C3", "£#,##0.00"), ("D3", "0.00%"), ("D5", "00000")):
        sheet[place].number_format = code
    sheet["C3"].comment, sheet["E4"].font = Comment("A leak", "Ann"), Font(strike=True)
    sheet["B5"].hyperlink = "https://example.org/t"
    book.save(file)
    return file.getvalue()


def test_a_sheet_reads_as_it_looks():
    assert text_of("a.xlsx", fleet()).split("\n")[2:] == FLEET


def converted(path, kind):
    if not shutil.which("soffice"):
        pytest.skip("needs LibreOffice")
    profile = f"-env:UserInstallation={(path.parent / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", kind, "--outdir", "copy", path.name]
    subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    return (path.parent / "copy" / f"{path.stem}.{kind}").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods", "fods"])
def test_so_does_libreoffices_copy_of_it(tmp_path, kind):
    (tmp_path / "a.xlsx").write_bytes(fleet())
    assert text_of(f"a.{kind}", converted(tmp_path / "a.xlsx", kind)).split("\n")[2:] == FLEET


@pytest.mark.parametrize("result", [b"<v/>", b"<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_not_zero(result):
    data = workbook(S=[["Item", "Each", "Total"], ["Chairs", 35, "=B2*12"]])
    data = rezipped(data, lambda part: part.replace(b"<v />", result).replace(b"<v></v>", result))
    assert text_of("a.xlsx", data).endswith("Total: [formula with no saved result: =B2*12]")
    if b"0" in result:
        assert text_of("a.xlsx", rezipped(data, lambda part: part.replace(b'fullCalcOnLoad="1"', b""))).endswith(": 0")


def test_a_cell_far_from_the_rest_costs_no_blank_lines():
    data = rezipped(workbook(S=[["a"], ["far"]]), lambda part: part.replace(b'r="2"', b'r="1000000"'))
    assert text_of("a.xlsx", data) == "[S] a\n\nfar"


def test_excel_2003_xml():
    cell = '<Cell {}><Data ss:Type="{}">{}</Data></Cell>'.format
    rows = [
        "".join(cell("", "String", name) for name in ("Depot", "Share", "Day")),
        cell('ss:MergeDown="1"', "String", "Ash") + cell('ss:StyleID="p"', "Number", "0.0625"),
        cell('ss:Index="3"', "DateTime", "2024-02-29T00:00:00.000"),
    ]
    space = "urn:schemas-microsoft-com:office:spreadsheet"
    book = (
        f'<?xml version="1.0"?><Workbook xmlns="{space}" xmlns:ss="{space}"><Styles><Style ss:ID="p">'
        '<NumberFormat ss:Format="Percent"/></Style></Styles><Worksheet ss:Name="S"><Table><Row>'
        f"{'</Row><Row>'.join(rows)}</Row></Table></Worksheet></Workbook>"
    )
    for name in ("a.xls", "a.xml"):
        assert text_of(name, book).split("\n")[1:] == ["Depot: Ash | Share: 6.25%", "Depot: Ash | Day: 2024-02-29"]


def test_a_binary_workbook():
    def records(*items):
        heads = (bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7]) for kind, _ in items)
        return b"".join(head + bytes([len(data)]) + data for head, (_, data) in zip(heads, items, strict=True))

    def string(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    def relations(**targets):
        items = (f'<Relationship Id="{kind}" Type="x/{kind}" Target="{to}"/>' for kind, to in targets.items())
        return f"<Relationships>{''.join(items)}</Relationships>"

    sheet = records(
        (0, struct.pack("<I", 0)),
        (7, struct.pack("<3I", 0, 0, 0)),
        (6, struct.pack("<2I", 1, 0) + string("Rate")),
        (0, struct.pack("<I", 1)),
        (2, struct.pack("<3I", 0, 0, 1250 << 2 | 3)),
        (16, struct.pack("<Id", 1, 0.0625)),
    )
    parts = {
        "_rels/.rels": relations(officeDocument="book.bin"),
        "_rels/book.bin.rels": relations(sheet="sheet.bin", styles="styles.bin", sharedStrings="strings.bin"),
        "book.bin": records((156, bytes(8) + string("sheet") + string("S"))),
        "styles.bin": records((617, bytes(4)), (47, bytes(16)), (47, struct.pack("<3H", 0, 10, 0))),
        "strings.bin": records((19, b"\0" + string("Mass"))),
        "sheet.bin": sheet,
    }
    assert text_of("a.xlsb", zipped(parts)) == "[S] Mass | Rate\nMass: 12.5 | Rate: 6.25%"


@pytest.mark.parametrize("data", [b"", fleet()[:900], OLE_SIGNATURE + bytes(900), bytes(900)], ids=range(4))
def test_a_damaged_workbook_says_so(data):
    with pytest.raises(Unreadable, match=r"damaged|empty"):
        text_of("a.xlsx", data)


@pytest.mark.parametrize(
    "kind", [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("xlsx", "xls", "ods"))]
)
def test_a_cells_font_and_colour_say_what_they_show(tmp_path, kind):
    book = openpyxl.Workbook()
    book.active.append(["Paid", "Mixed", "Dose", "Loss", "Lap"])
    mixed = CellRichText("û", TextBlock(InlineFont(rFont="Arial"), " late"))
    book.active.append(["ü", mixed, CellRichText("5 ", TextBlock(InlineFont(rFont="Symbol"), "m"), "g"), -5, 0.00105])
    book.active["A2"].font = book.active["B2"].font = Font(name="Wingdings")
    book.active["D2"].number_format, book.active["E2"].number_format = "0.00;[Red]0.00", "mm:ss.0"
    book.save(path := tmp_path / "a.xlsx")
    text = text_of(f"a.{kind}", converted(path, kind)) if kind else text_of("a.xlsx", path.read_bytes())
    assert "Paid: ✓ | Mixed: ✗ late | Dose: 5 μg | Loss: -5.00 | Lap: " in text
    assert text.endswith("01:30.7")


def test_a_charts_titles_are_read():
    book, chart, file = openpyxl.Workbook(), BarChart(), io.BytesIO()
    chart.title, chart.y_axis.title = "Sales by quarter", "£ million"
    book.active.add_chart(chart)
    book.save(file)
    assert text_of("a.xlsx", file.getvalue()).endswith("[chart: Sales by quarter; £ million]")
