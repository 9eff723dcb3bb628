"""Blocks of any format, in words."""

import datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.index.records import Locator
from edge_rag.readers import wording
from edge_rag.readers.document import About, Cell, Field, Heading, Item, Merged, Note, Paragraph, Part, Row, Table


def worded(*blocks):
    return list(wording.sections(blocks))


def lines(rows, **options):
    return wording.plain([Table(rows, **options)]).split("\n")


def test_each_kind_of_block():
    (section,) = worded(
        Heading("Terms"),
        Heading("Pets", 2),
        Paragraph("These apply:"),
        Item("No dogs", "3.1"),
        Item("Guide dogs are welcome", depth=1),
        Note("Ask first", "footnote"),
        Field("Parking:", True),
        Field("Meal", "Vegetarian"),
    )
    assert section.locator.headings == ("Terms", "Pets")
    assert section.text == (
        "Terms\n\nPets\n\nThese apply:\n\n3.1 No dogs\n  - Guide dogs are welcome\n\n[footnote: Ask first]\n\n"
        "Parking: [x]\nMeal: Vegetarian"
    )


def test_a_sentence_crosses_a_page_whole():
    text = "One ends. Two goes on and on. Three ends. Four."
    turns = [(text.index("on and"), 2), (text.index("Four"), 3)]
    assert [
        (one.text, one.locator.page, one.locator.last_page) for one in worded(Paragraph(text, Locator(1), turns))
    ] == [
        ("One ends. Two goes on and on.", 1, 2),
        ("Three ends.", 2, None),
        ("Four.", 3, None),
    ]


def test_a_part_has_its_own_headings_title_and_date():
    day, later = datetime.date(2024, 1, 2), datetime.datetime(2024, 5, 6, 7)
    inner = Part([About("Plan", later), Heading("Costs"), Paragraph("b", Locator(page=2))], Locator(part="plan.pdf"))
    found = worded(About("Mail", day), Paragraph("a"), Part([inner], Locator(part="all.zip")), Paragraph("c"))
    assert [(one.title, one.date, one.locator) for one in found[::2] + found[-1:]] == [
        ("Mail", day, Locator()),
        ("Plan", later.date(), Locator(page=2, headings=("Costs",), part="all.zip, plan.pdf")),
        ("Mail", day, Locator()),
    ]


def test_a_table_goes_on_over_pages_without_its_repeated_header():
    rows = [
        Row(["Item", "In", "Out"], 1),
        Row(["Pay", "9", ""], 1),
        Row(["Item", "In", "Out"], 2),
        Row(["Tea", "", "2"], 2),
    ]
    assert [(one.locator.page, one.text) for one in worded(Table(rows, 1, "Statement", Locator(page=1)))] == [
        (1, "Statement\n\nItem | In | Out\nItem: Pay | In: 9"),
        (2, "Item: Tea | Out: 2"),
    ]


def test_both_ways_to_merge_say_the_same():
    spans = [[Cell("Route", rows=2), Cell("Fare", columns=2)], ["Adult", "Child"], [Cell("Bus", rows=2), "3", "1"]]
    spans += [[Cell("None at night", columns=2)], [Cell("Boats", columns=3)]]
    left, above = Merged.LEFT, Merged.ABOVE
    marks = [["Route", "Fare", left], [above, "Adult", "Child"], ["Bus", "3", "1"], [above, "None at night", left]]
    marks += [["Boats", left, left]]
    assert lines(spans) == lines(marks) == lines(spans, header_rows=2)
    assert lines(spans)[2:] == [
        "Route: Bus | Fare Adult: 3 | Fare Child: 1",
        "Route: Bus | Fare Adult, Fare Child: None at night",
        "Boats",
    ]


def test_lines_within_a_cell_stay_apart():
    rows = [["Who", "Unit\nPrice"], ["Dr Okoro\nRoom 14", "1\n500"], ["Seen by\nappointment", "2"]]
    assert lines(rows, header_rows=1)[1:] == [
        "Who: Dr Okoro; Room 14 | Unit Price: 1; 500",
        "Who: Seen by appointment | Unit Price: 2",
    ]


def test_without_names_a_blank_cell_keeps_its_place():
    assert lines([["Pay", "9", "", "9"], ["Tea", "", "2", "7"]], header_rows=0) == ["Pay | 9 | | 9", "Tea | | 2 | 7"]


def test_a_long_file_comes_in_small_pieces(monkeypatch):
    monkeypatch.setattr(wording, "_PIECE_CHARACTERS", 100)
    blocks = [Heading("Long"), *(Paragraph(f"Paragraph {number}.") for number in range(100))]
    pieces = worded(*blocks)
    assert max(len(piece.text) for piece in pieces) < 120
    assert [piece.continues for piece in pieces] == [False] + [True] * (len(pieces) - 1)
    assert "".join(piece.text for piece in pieces) == "\n\n".join(block.text for block in blocks)


TEXTS = st.sampled_from(["", "", " ", "word", "Label:", "other\nLine", "7", "2024", "1.5%", "2024-03-05", "A-1", "²"])
SPANS = st.sampled_from([1, 1, 1, 2, 3])
CELLS = TEXTS | st.sampled_from(Merged) | st.builds(Cell, TEXTS, st.none(), SPANS, SPANS, TEXTS, st.booleans())
ROWS = st.builds(Row, st.lists(CELLS, max_size=5), st.none(), st.none(), st.booleans())


@settings(max_examples=200)
@given(st.lists(ROWS, max_size=9), st.sampled_from([None, None, 0, 1, 2]), st.sampled_from([None, 1]))
def test_any_table_keeps_its_words_and_marks_its_cells(rows, header_rows, first_row):
    found = worded(Table(rows, header_rows, place=Locator(row=first_row)))
    texts = [getattr(cell, "text", cell) for row in rows for cell in row.cells if not isinstance(cell, Merged)]
    assert all(word in " ".join(section.text for section in found) for text in texts for word in text.split())
    for section in found:
        for row in section.rows:
            assert section.text[row.start : row.end] in section.text.split("\n")
            cells = [section.text[span] for span in row.cell_spans()]
            assert len(cells) <= len(row.table.columns)
            assert set(cells) <= {"", *(text.strip().replace("\n", "; ") for text in texts)}
