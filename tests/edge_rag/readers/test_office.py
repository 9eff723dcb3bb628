import io
import random
from pathlib import Path

import pptx
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from edge_rag import readers
from edge_rag.readers import limits
from edge_rag.readers.document import Table
from edge_rag.readers.source import Reading, Skipped, Source, Unreadable
from tests.support.compound_files import compound_file, outlook_item
from tests.support.documents import docx, paragraph, pdf, placed, sections_of, text_of, zipped

SAMPLES = Path(__file__).parent / "samples"


def test_word_changes_are_accepted_and_notes_follow_their_paragraph():
    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    body = f"""<w:p><w:r><w:t>Notice is </w:t></w:r><w:del><w:r><w:delText>one</w:delText></w:r></w:del>
      <w:moveFrom><w:r><w:t>moved</w:t></w:r></w:moveFrom><w:ins><w:r><w:t>two</w:t></w:r></w:ins>
      <w:r><w:footnoteReference w:id="2"/><w:instrText>PAGEREF</w:instrText>
      <mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent>
      <w:t> months.</w:t></w:r></w:p>
      <w:tbl><w:tr><w:tc>{paragraph("a")}</w:tc><w:sdt><w:sdtContent><w:tc>{paragraph("b")}</w:tc></w:sdtContent></w:sdt>
      </w:tr><w:tr><w:trPr><w:del/></w:trPr><w:tc>{paragraph("gone")}</w:tc></w:tr></w:tbl>"""
    data = docx(body, footnotes=f'<w:footnote w:id="2">{paragraph("In writing.")}</w:footnote>')
    assert text_of("a.docx", data) == "Notice is two months.\n\n[footnote: In writing.]\n\nBoxed\n\na | b"


def test_word_headings_and_clause_numbers():
    styles = """<w:style w:styleId="Titre1"><w:name w:val="heading 1"/><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr>
      </w:pPr></w:style><w:style w:styleId="Mine"><w:basedOn w:val="Titre1"/></w:style>"""
    numbering = """<w:abstractNum w:abstractNumId="0">
      <w:lvl w:ilvl="0"><w:start w:val="4"/><w:numFmt w:val="upperRoman"/><w:lvlText w:val="%1."/></w:lvl>
      <w:lvl w:ilvl="1"><w:numFmt w:val="lowerLetter"/><w:lvlText w:val="%1(%2)"/></w:lvl></w:abstractNum>
      <w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>"""
    heading, clause = '<w:pStyle w:val="Mine"/>', '<w:numPr><w:ilvl w:val="1"/><w:numId w:val="1"/></w:numPr>'
    items = [("Rent", heading), ("Due", clause), ("Late", clause), ("Keys", heading), ("Two", clause)]
    sections = sections_of(
        "a.docx", docx("".join(paragraph(*item) for item in items), styles=styles, numbering=numbering)
    )
    assert [(section.locator.headings, section.text) for section in sections] == [
        (("IV. Rent",), "IV. Rent\n\n  IV(a) Due\n  IV(b) Late"),
        (("V. Keys",), "V. Keys\n\n  V(a) Two"),
    ]


def test_slides_come_in_their_order_with_groups_tables_charts_and_notes():
    deck, file = pptx.Presentation(), io.BytesIO()
    slide, opening = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    opening.shapes.title.text, slide.shapes.title.text = "Welcome", "Sales"
    slide.shapes.add_group_shape().shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    table = slide.shapes.add_table(1, 2, 0, 0, 9, 9).table
    table.cell(0, 0).text, table.cell(0, 1).text = "a", "b"
    figures = CategoryChartData()
    figures.categories = ["May", "June"]
    figures.add_series("Tea", (3, 4.5))
    slide.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, 9, 9, figures)
    slide.notes_slide.notes_text_frame.text = "Speak slowly"
    order = deck.slides._sldIdLst
    order.insert(0, order[1])
    deck.save(file)
    assert [
        (item.locator.slide, item.locator.headings, item.text) for item in sections_of("a.pptx", file.getvalue())
    ] == [
        (1, ("Welcome",), "Welcome"),
        (
            2,
            ("Sales",),
            "Sales\n\nGrouped\n\na | b\n\nTea\nMay | Tea: 3\nJune | Tea: 4.5\n\n[speaker notes: Speak slowly]",
        ),
    ]


ODT = zipped(
    {
        "content.xml": """<content xmlns:t="urn:text"><t:tracked-changes><t:p>deleted</t:p></t:tracked-changes>
        <t:h t:outline-level="1">Lease</t:h><t:p>Two<t:note><t:note-citation>1</t:note-citation><t:note-body>
        <t:p>Or more.</t:p></t:note-body></t:note><t:s/><t:span>months</t:span>.</t:p><t:table><t:table-row>
        <t:table-cell><t:p>a</t:p></t:table-cell>
        <t:table-cell><t:p>b</t:p></t:table-cell></t:table-row>
        </t:table></content>"""
    }
)
BOOK = {
    "META-INF/container.xml": '<container><rootfile full-path="OPS/book.opf"/></container>',
    "OPS/book.opf": """<package><title>Tales</title><item id="a" href="a%20b.xhtml"/><item id="z" href="../z.xhtml"/>
        <itemref idref="z"/><itemref idref="a"/></package>""",
    "OPS/a b.xhtml": "<html><head><title/></head><body><h1>Two</h1><p>Later</p></body></html>",
    "z.xhtml": "<h1>One</h1><p>Sooner</p>",
}
RTF = (
    rb"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Arial;}{\f1\fcharset128 Mincho;}}{\*\generator X;}"
    rb"\pard\outlinelevel0 Lease\par"
    rb"\pard Caf\'e9 {\deleted old }{\f1 \'83e\'83X\'83g} \u-10179?\u-8704?{\footnote Note\par}\{x\}"
    rb"{\pict\bin3 }}}}{\field{\*\fldinst PAGE}{\fldrslt  7}}\par\intbl a\cell b\cell\row}"
)


def test_opendocument_text():
    (section,) = sections_of("a.odt", ODT)
    assert (section.locator.headings, section.text) == (
        ("Lease",),
        "Lease\n\nTwo months.\n\n[footnote: Or more.]\n\na | b",
    )


def test_books_follow_their_spine_and_drm_is_named():
    sections = sections_of("a.epub", zipped(BOOK))
    assert [(section.title, section.text) for section in sections] == [
        ("Tales", "One\n\nSooner"),
        ("Tales", "Two\n\nLater"),
    ]
    with pytest.raises(Unreadable, match="DRM"):
        text_of("a.epub", zipped(BOOK | {"META-INF/encryption.xml": '<e><CipherReference URI="z.xhtml"/></e>'}))


@pytest.mark.parametrize("name", ["a.rtf", "saved-by-wordpad.doc"])
def test_rich_text(name):
    (section,) = sections_of(name, RTF)
    assert section.locator.headings == ("Lease",)
    assert section.text == "Lease\n\nCafé テスト 😀{x} 7\n\n[footnote: Note]\n\na | b"


def test_rich_text_written_in_utf8():
    assert text_of("a.rtf", r"{\rtf1\ansi Caf\'e9 Köln 😀 1\par}") == "Café Köln 😀 1"


def test_files_that_cannot_be_read_say_why(monkeypatch):
    old_office = b"\xd0\xcf\x11\xe0" + bytes(600)
    with pytest.raises(Unreadable, match="is damaged"):
        text_of("a.doc", old_office)
    with pytest.raises(Unreadable, match="encrypted"):
        text_of("a.docx", old_office)
    assert (
        text_of("a.docx", docx("<w:tbl><w:tr><w:tc>" * 50 + paragraph("deep") + "</w:tc></w:tr></w:tbl>" * 50))
        == "deep"
    )
    with pytest.raises(Unreadable, match="nested too deeply"):
        text_of("a.docx", docx("<w:sdt>" * 1500 + paragraph("deep") + "</w:sdt>" * 1500))
    monkeypatch.setattr(limits, "PIECE_BYTES", 10_000)
    with pytest.raises(Unreadable, match=r"word/document\.xml is larger than the limit of 10 KB"):
        text_of("a.docx", docx(paragraph("a" * 10_000)))


@pytest.mark.parametrize(
    ("name", "data"),
    {
        "a.docx": docx(f"<w:tbl>{f'<w:tr><w:tc>{paragraph(1)}</w:tc><w:tc>{paragraph(2)}</w:tc></w:tr>' * 50}</w:tbl>"),
        "a.html": "<table>" + "<tr><td>1<td>2" * 50,
        "a.rtf": r"{\rtf1" + r"\intbl 1\cell 2\cell\row" * 50 + "}",
        "a.xml": "<a>" + '<r b="1" c="2"/>' * 50 + "</a>",
    }.items(),
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_a_long_table_shows_signs_of_life_before_it_is_whole(name, data):
    data, signs = data.encode() if isinstance(data, str) else data, []
    source = Source(name, io.BytesIO(data), len(data), Reading(sign_of_life=lambda: signs.append(1)))
    next(block for block in readers.blocks(source) if isinstance(block, Table))
    assert len(signs) >= 50


def test_xml_entities_read_no_other_file(tmp_path):
    (tmp_path / "private").write_text("secret")
    content = f'<!DOCTYPE c [<!ENTITY e SYSTEM "{(tmp_path / "private").as_uri()}">]><c><p>open&e;</p></c>'
    assert text_of("a.odt", zipped({"content.xml": content})) == "open&e;"


@pytest.mark.parametrize(
    ("name", "data"),
    {
        "a.docx": docx(paragraph("a")),
        "a.odt": ODT,
        "a.epub": zipped(BOOK),
        "a.rtf": RTF,
        "a.pdf": pdf(placed(9, 9, "a")),
        "a.zip": zipped({"a.txt": "a", "b.docx": docx(paragraph("b"))}),
        "a.msg": compound_file(outlook_item({0x37: "Keys", 0x1000: "Under the mat"})),
        **{name: (SAMPLES / name).read_bytes() for name in ("rules.doc", "rules.rtf", "rules.fodt", "deck.ppt")},
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_gives_clean_text_or_a_reason(name, data):
    generator = random.Random(5)
    for _ in range(60):
        damaged = bytearray(data[: generator.choice([len(data), generator.randrange(1, len(data))])])
        for _ in range(3):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        try:
            assert b"\0" not in text_of(name, bytes(damaged)).encode()
        except (Unreadable, Skipped) as fault:
            assert str(fault)


@pytest.mark.parametrize("name", ["a.docx", "a.xlsx", "a.pdf", "a.epub"])
def test_a_file_of_no_bytes_is_called_empty(name):
    with pytest.raises(Unreadable, match=r"^is empty$"):
        sections_of(name, b"")
