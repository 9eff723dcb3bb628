import itertools
import random

import pytest

from edge_rag.readers.document import Field, Item, Paragraph, Table
from tests.support.documents import pdf, sections_of, text_of
from tests.support.printing import blocks_of, cells_of, lines, rectangle, stroke, table, text, wrapped

LOOKS = ["plain", "rules", "bars", "grid", "stripes"]
LEDGER = [
    ["Date", "Details", "Debit", "Credit", "Balance"],
    ["03 Jun", "Hall hire", "120.00", "", "880.00"],
    ["04 Jun", "Raffle and cake stall at the summer fair on the green", "", "64.50", "944.50"],
    ["11 Jun", "Printing", "18.20", "", "926.30"],
    ["19 Jun", "Subscriptions for the second quarter", "", "300.00", "1,226.30"],
    ["30 Jun", "Bank charge", "5.00", "", "1,221.30"],
]
EDGES = [40, 100, 240, 310, 380, 460]
ALIGNS = ["left", "left", "right", "right", "right"]
WORDS = [
    "amber",
    "birch",
    "cedar",
    "delta",
    "ember",
    "fjord",
    "grove",
    "heath",
    "inlet",
    "juniper",
    "kestrel",
    "larch",
    "meadow",
    "nettle",
    "orchard",
]


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("settle", ["top", "middle", "bottom"])
@pytest.mark.parametrize("by_columns", [False, True], ids=["by rows", "by columns"])
def test_blank_and_wrapped_cells_keep_their_places(look, settle, by_columns):
    (found,) = blocks_of(table(LEDGER, EDGES, aligns=ALIGNS, look=look, settle=settle, by_columns=by_columns))
    assert cells_of(found) == LEDGER
    assert found.header_rows == 1


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("seed", range(30))
def test_any_table_is_read_back(look, seed):
    chance = random.Random(seed)
    kinds = ["words", *chance.choices(["words", "figure", "figure"], k=chance.randint(1, 3)), "figure"]
    edges = list(itertools.accumulate([30, *(chance.randint(100, 135) if kind == "words" else 75 for kind in kinds)]))

    def cell(kind, may_be_blank):
        if may_be_blank and chance.random() < 0.25:
            return ""
        if kind == "figure":
            return f"{chance.randint(1, 10 ** chance.randint(1, 5)):,}.{chance.randint(0, 99):02}"
        return " ".join(chance.choices(WORDS, k=chance.choice([1, 2, 2, 6]))).capitalize()

    rows = [[word.title() for word in chance.sample(WORDS, len(kinds))]]
    rows += [
        [cell(kind, 0 < at < len(kinds) - 1) for at, kind in enumerate(kinds)] for _ in range(chance.randint(3, 9))
    ]
    aligns = ["left" if kind == "words" else chance.choice(["right", "centre", "left"]) for kind in kinds]
    style = {"padding": chance.choice([0, 2, 5]), "bold_rows": chance.randint(0, 1)}
    before = lines(30, 60, wrapped(" ".join(WORDS * 2).capitalize() + ".", 480))
    found = blocks_of(before + table(rows, edges, 110, aligns, look, **style) + text(30, 700, "The end."))
    assert [type(block) for block in found] == [Paragraph, Table, Paragraph]
    assert (cells_of(found[1]), found[1].header_rows) == (rows, 1)


@pytest.mark.parametrize("look", ["plain", "rules", "grid", "stripes"])
@pytest.mark.parametrize("padding", [0, 4])
def test_a_table_of_words(look, padding):
    rows = [
        ["Fault", "Cause", "Remedy"],
        ["No light", "The fuse has blown or the plug is loose", "Change the fuse and push the plug home"],
        ["A smell of burning from the vents", "Dust", "Switch off and call the number on the lid"],
        ["Noise", "The fan is worn", "None"],
    ]
    (found,) = blocks_of(table(rows, [40, 160, 300, 440], look=look, padding=padding))
    assert (cells_of(found), found.header_rows) == (rows, 1)


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("repeats", [False, True], ids=["header once", "header repeated"])
def test_a_table_goes_on_over_pages(look, repeats):
    """The second page has no debit at all, and the third has one row."""
    parts = [LEDGER[1:4], [LEDGER[4], ["22 Jun", "Gift", "", "40.00", "1,266.30"]], LEDGER[5:]]
    pages = []
    for number, part in enumerate(parts):
        header = LEDGER[:1] if repeats or not number else []
        rows = table(header + part, EDGES, 70, ALIGNS, look, bold_rows=len(header))
        pages.append(text(40, 30, "Village hall accounts") + rows + text(500, 770, f"Page {number + 1} of 3"))
    found, header = blocks_of(*pages)
    assert cells_of(found) == [LEDGER[0], *itertools.chain(*parts)]
    assert [row.page for row in found.rows] == [1, 1, 1, 1, 2, 2, 3]
    assert header.text == "Village hall accounts"
    (gift,) = [section for section in sections_of("a.pdf", pdf(*pages)) if "Gift" in section.text]
    assert gift.locator.page == 2 and "Credit: 40.00" in gift.text


def test_a_row_that_a_page_cuts_is_whole():
    rows = [["Item", "Terms", "Fee"], ["Keys", "On loan", "5.00"], ["Hall", "To be left clean and", "40.00"]]
    rest = [["", "locked by ten. No candles.", ""], ["Urn", "Free", "0.00"]]
    edges = [40, 140, 340, 420]
    (found,) = blocks_of(table(rows, edges, look="grid"), table(rest, edges, look="grid", bold_rows=0))
    hall = ["Hall", "To be left clean and locked by ten.", "40.00"]
    assert cells_of(found)[2:] == [hall, ["^", "No candles.", ""], rest[1]]
    assert [row.page for row in found.rows] == [1, 1, 1, 2, 2]


def test_another_table_on_the_next_page_keeps_its_own_header():
    other = [["Day", "Event", "Adults", "Children", "Total"], ["Monday", "Quiz", "30", "4", "34"]]
    first, second = blocks_of(table(LEDGER, EDGES, aligns=ALIGNS), table(other, EDGES, aligns=ALIGNS))
    assert (cells_of(first), cells_of(second)) == (LEDGER, other)


@pytest.mark.parametrize("ruled", [False, True], ids=["centred", "underlined"])
def test_names_that_span_columns_and_signs_set_apart(ruled):
    page = text(300, 100, "North", align="centre") + text(460, 100, "South", align="centre")
    page += (stroke(225, 103, 375, 103) + stroke(385, 103, 535, 103)) * ruled
    rows = [
        ("", "2023", "2022", "2023", "2022"),
        ("Sales", "1,410", "980", "77", "(12)"),
        ("Cost", "905", "-", "8", "3"),
    ]
    for number, (label, *figures) in enumerate(rows):
        page += text(40, 116 + 14 * number, label)
        for at, figure in enumerate(figures):
            page += text(230 + 80 * at, 130, "$") * (number == 1)
            page += text(290 + 80 * at, 116 + 14 * number, figure, align="right")
    (found,) = blocks_of(page)
    assert found.header_rows == 2
    assert cells_of(found)[:3] == [
        ["", "North", "<", "South", "<"],
        list(rows[0]),
        ["Sales", "$ 1,410", "$ 980", "$ 77", "$ (12)"],
    ]


def test_paragraphs_in_cells_between_rules():
    cause = "The pump draws air when the tank is low, and then it runs on without lifting any water at all to the roof."
    remedy = "Fill the tank to the upper mark and open the small screw on the pump until the hissing has stopped."
    rows = [["Fault", "Cause", "Remedy"], *([name, cause, remedy] for name in ("Noise", "Heat", "Leak"))]
    found = blocks_of(stroke(40, 100, 400, 100) + table(rows, [40, 100, 250, 400], look="rules", bold_rows=0))
    assert [(cells_of(block), block.header_rows) for block in found] == [(rows, 1)]


def test_a_footnote_does_not_end_a_table():
    prose = lines(40, 50, wrapped(" ".join(WORDS * 3).capitalize() + ".", 480))
    first = prose + table(LEDGER[:4], EDGES, 120, ALIGNS) + text(40, 700, "Sums are in pounds.", size=7)
    _, found, note = blocks_of(first, table(LEDGER[4:], EDGES, 70, ALIGNS, bold_rows=0))
    assert (cells_of(found), note.text) == (LEDGER, "Sums are in pounds.")


def test_a_wrapped_name_spans_the_columns_of_its_last_line():
    page = "".join(
        lines(x, 100, name, align="centre", font="B") + stroke(x - 70, 115, x + 70, 115)
        for x, name in ((290, ["June 30,", "2024"]), (450, ["June 30,", "2023"]))
    )
    rows = [["Sales", "9,100", "100%", "8,000", "100%"], ["Cost", "4,550", "50%", "4,400", "55%"]]
    (found,) = blocks_of(page + table(rows, [40, 210, 290, 370, 450, 530], 117, ["left", *["right"] * 4], bold_rows=0))
    assert cells_of(found) == [["", "June 30, 2024", "<", "June 30, 2023", "<"], *rows]


@pytest.mark.parametrize("look", ["plain", "grid"], ids=["outside the frame", "over a double rule"])
def test_a_header_that_is_set_apart_from_the_grid(look):
    page = table(LEDGER[:1], EDGES, 80.5, ALIGNS, look) + table(LEDGER[1:], EDGES, 100, ALIGNS, "grid", bold_rows=0)
    assert [(cells_of(block), block.header_rows) for block in blocks_of(page)] == [(LEDGER, 1)]


def test_a_year_over_the_tables_of_two_pages_is_no_running_header():
    def sheet(*quarters):
        top = text(40, 50, "(In pounds)") + text(325, 50, "2022", align="centre") + stroke(40, 54, 450, 54)
        rows = [["", *quarters], ["Sales", "910", "880"], ["Cost", "455", "440"]]
        return top + table(rows, [40, 200, 325, 450], 66, ["left", "centre", "centre"])

    prose = [text(40, 300, word) for word in WORDS[:4]]
    assert "2022 Q4: 880" in text_of("a.pdf", pdf(*prose, sheet("Q1", "Q2"), sheet("Q3", "Q4")))


def test_names_of_several_lines_in_narrow_columns():
    names = [["June", "30,", "2024"], ["June", "30,", "2023"], ["Change"], ["Change", "without", "the sale", "of land"]]
    page = "".join(lines(240 + 60 * at, 100, name, align="centre", font="B") for at, name in enumerate(names))
    rows = [["Sales", "910", "800", "110", "7"], ["Cost", "455", "440", "15", "2"]]
    (found,) = blocks_of(page + table(rows, [40, 215, 275, 335, 395, 455], 142, ["left", *["right"] * 4], bold_rows=0))
    assert cells_of(found) == [["", *map(" ".join, names)], *rows]


def test_a_grid_round_the_figures_alone():
    rows = [["", "2024", "2023"], ["Rent", "700", "650"], ["Rates", "90", "85"], ["Water", "31", "29"]]
    page = table([row[:1] for row in rows[1:]], [40, 200], 116, bold_rows=0) + table(
        [row[1:] for row in rows], [200, 280, 360], look="grid"
    )
    assert list(map(cells_of, blocks_of(page))) == [rows]


def test_a_title_on_the_next_page_begins_another_table():
    prose = lines(40, 50, wrapped(" ".join(WORDS * 3).capitalize() + ".", 480))
    second = text(40, 60, "The same for the other account", size=8) + table(LEDGER, EDGES, 70, ALIGNS)
    _, first, title, other = blocks_of(prose + table(LEDGER, EDGES, 120, ALIGNS), second)
    assert (cells_of(first), title.place.page, cells_of(other)) == (LEDGER, 2, LEDGER)


def test_merged_cells_of_a_ruled_table():
    page = rectangle(40, 100, 300, 80) + stroke(140, 100, 140, 180) + stroke(240, 100, 240, 160)
    page += stroke(40, 120, 340, 120) + stroke(140, 140, 340, 140) + stroke(40, 160, 340, 160)
    rows = [
        ("Floor", "Room", "Seats"),
        ("", "Oak", "12"),
        ("", "Elm", "30"),
        ("Attic", "Closed for repairs until May", ""),
    ]
    page += "".join(
        text(45 + 100 * at, 114 + 20 * n, cell) for n, row in enumerate(rows) for at, cell in enumerate(row)
    )
    (found,) = blocks_of(page + text(45, 144, "Ground"))
    assert cells_of(found)[1:] == [["Ground", "Oak", "12"], ["^", "Elm", "30"], ["Attic", rows[3][1], "<"]]


def test_a_table_typed_with_spaces():
    rows = [
        "Part      In stock  Ordered",
        "Hinge           40",
        "Latch                    12",
        "Bolt           300      500",
    ]
    (found,) = blocks_of(lines(40, 100, rows, font="C"))
    assert cells_of(found) == [
        ["Part", "In stock", "Ordered"],
        ["Hinge", "40", ""],
        ["Latch", "", "12"],
        ["Bolt", "300", "500"],
    ]


@pytest.mark.parametrize("turn", ["0 1 -1 0 700 0 cm\n", "-1 0 0 -1 612 792 cm\n"])
@pytest.mark.parametrize("look", ["plain", "grid"])
def test_a_turned_table(turn, look):
    (found,) = blocks_of(turn + table(LEDGER, EDGES, 300, ALIGNS, look))
    assert cells_of(found) == LEDGER


def test_a_table_in_one_column_of_two():
    prose = "The hall was built by the village and has been kept up by it ever since, " * 5 + "as all know."
    rows = [["Year", "Hires", "Income"], ["2021", "40", "900"], ["2022", "65", "1,400"], ["2023", "71", "1,620"]]
    left, right = blocks_of(lines(40, 100, wrapped(prose, 240)) + table(rows, [320, 400, 480, 560], 101, padding=0))
    assert (left.text, cells_of(right)) == (prose, rows)


@pytest.mark.parametrize("leader", ["", " . . . . . . . . . . . .", " ________"])
@pytest.mark.parametrize("values_last", [False, True])
def test_labels_keep_their_values(leader, values_last):
    pairs = [
        ("Name", "Ida Marsh"),
        ("Pay by", "2 May 2024"),
        ("Town", "Dunmere"),
        ("eMail", "None"),
        ("Rent", "640.00"),
    ]
    labels = [text(40, 100 + 18 * n, label + leader) for n, (label, _) in enumerate(pairs)]
    values = [text(160, 99 + 18 * n, value, font="C") for n, (_, value) in enumerate(pairs)]
    page = labels + values if values_last else itertools.chain(*zip(labels, values, strict=True))
    assert [(field.label, field.value) for field in blocks_of("".join(page))] == pairs


def test_two_pairs_of_label_and_value_in_a_row():
    rows = [["Name:", "Ida Marsh", "Phone:", "555 0101"], ["Town:", "Dunmere", "Code:", "DM4"]]
    found = text_of("a.pdf", pdf(table(rows, [40, 100, 260, 320, 480], bold_rows=0)))
    assert found.split("\n") == ["Name: Ida Marsh", "Phone: 555 0101", "Town: Dunmere", "Code: DM4"]


def test_labels_in_brackets_under_their_values():
    page = table([["Dunmere", "DM4"], ["(Town)", "(Postal code)"]], [40, 240, 440], aligns=["centre"] * 2)
    assert text_of("a.pdf", pdf(page)) == "Town: Dunmere\nPostal code: DM4"


def test_two_tables_side_by_side():
    left = [["Crop", "Tons"], *([word.title(), f"{n}.5"] for n, word in enumerate(WORDS[:7]))]
    right = [["Field", "Acres"], *([word.title(), f"{n}0"] for n, word in enumerate(WORDS[7:12], 1))]
    found = blocks_of(table(left, [40, 140, 220]) + table(right, [320, 420, 500]))
    assert list(map(cells_of, found)) == [left, right]


def test_an_invoice():
    page = lines(40, 100, ["Marsh Pottery", "4 Kiln Lane", "Dunmere"], pitch=14)
    page += table(
        [["Invoice", "A-17"], ["Issued", "3 May 2024"], ["Due", "2 June 2024"]],
        [330, 430, 560],
        90,
        padding=1,
        bold_rows=0,
    )
    items = [["Item", "Qty", "Price", "Amount"], ["Jug", "2", "15.00", "30.00"], ["Mug", "6", "5.00", "30.00"]]
    page += table(items, [33, 330, 400, 480, 560], 190, ["left", "right", "right", "right"])
    page += table([["VAT", "12.00"], ["Total", "72.00"]], [400, 480, 560], 258, ["right", "right"], bold_rows=0)
    address, *fields, goods, tax, total = blocks_of(page)
    assert address.text == "Marsh Pottery\n4 Kiln Lane\nDunmere"
    assert [(field.label, field.value) for field in [*fields, tax, total]] == [
        ("Invoice", "A-17"), ("Issued", "3 May 2024"), ("Due", "2 June 2024"), ("VAT", "12.00"), ("Total", "72.00")
    ]  # fmt: skip
    assert cells_of(goods) == items


def test_lists_frames_and_justified_prose_are_no_tables():
    page = rectangle(30, 80, 400, 200) + "".join(
        text(40, 100 + 14 * n, f"{n + 1}.") + text(70, 100 + 14 * n, step)
        for n, step in enumerate(["Open it", "Fill it", "Shut it"])
    )
    page += lines(40, 180, ["words set very far", "apart make wide white", "rivers run right down"], state="11 Tw")
    found = blocks_of(page)
    assert [type(block) for block in found] == [Item, Item, Item, Paragraph]
    assert not any(isinstance(block, Field) for block in found)
    assert found[3].text == "words set very far apart make wide white rivers run right down"


@pytest.mark.parametrize("gap", [2, 3.5])
def test_a_printed_spreadsheets_figures_stay_apart_from_the_words_beside_them(gap):
    rows = [("2024-01-01", "42.10", "Tesco"), ("2024-01-02", "1,200.00", "Rent for May"), ("2024-01-03", "3.50", "Tea")]
    page = "".join(text(50 + 100 * at + gap, 80, name) for at, name in enumerate(("Date", "Amount", "Payee")))
    for y, (day, amount, payee) in zip(itertools.count(95, 15), rows):
        page += text(150, y, day, align="right") + text(250, y, amount, align="right") + text(250 + gap, y, payee)
    worded = [f"Date: {day} | Amount: {amount} | Payee: {payee}" for day, amount, payee in rows]
    assert text_of("a.pdf", pdf(page)).split("\n")[1:] == worded
