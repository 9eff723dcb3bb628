"""Word processors' files: one document in five formats, and what only some formats can hold."""

import struct
from pathlib import Path

import pytest

from edge_rag.readers import equations
from edge_rag.readers.source import Reading, Unreadable
from tests.support.compound_files import compound_file
from tests.support.documents import docx, line_with, lines_of, paragraph, sections_of, text_of, zipped

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(params=["doc", "docx", "fodt", "odt", "rtf"])
def rules(request):
    name = f"rules.{request.param}"
    return name, (SAMPLES / name).read_bytes()


def test_formatting_is_put_into_words(rules):
    lines = lines_of(*rules)
    assert lines[lines.index("1. Doses") + 1 :][:4] == [
        "Give 50 μg and 20 μl at 10^6 cells. Café Привет 日本.",
        "[footnote: With food.]",
        "Price [struck out: £60] £45. Use this form <https://example.org/form>.",
        "[comment by Ann: Check the price]",
    ]
    assert {"Harbour Clinic", "Take 1/2 tablet.", "Boxed words"} < set(lines)


def test_boxes_and_choices(rules):
    # LibreOffice leaves the state of a form's boxes out of RTF.
    boxes = "Yes No" if rules[0] == "rules.rtf" else "[x] Yes [ ] No"
    line = " ".join(line_with(lines_of(*rules), "Parking").split())
    assert line == f"Parking: ☐ Yes ☑ No. Lift: {boxes}. Meal: Vegetarian"


def test_clauses_have_the_numbers_that_are_shown(rules):
    section = next(section for section in sections_of(*rules) if "Gates" in section.text)
    assert (section.title, section.locator.headings) == ("Clinic rules", ("1. Doses", "1.1 Rules"))
    assert [line.strip() for line in section.text.splitlines() if line] == [
        *("1.1 Rules", "6. Gates close.", "7. Dogs on a lead.", "(a) Small", "(b) Large"),
        *("9. Ninth.", "Between.", "10. Tenth.", "- Bullet"),
    ]


def test_merged_cells_keep_their_rows_and_columns(rules):
    lines = lines_of(*rules)
    assert line_with(lines, "Night") == "Grade: Grade A | Shift: Night | Bonus: 2"
    assert line_with(lines, "Total").endswith("Bonus: 3")
    assert "Early" in line_with(lines, "Rate: 13.10")


@pytest.mark.parametrize(
    ("name", "sample"),
    [("a.docx", "doc"), ("a.rtf", "doc"), ("a.dot", "doc"), ("a", "doc"), ("a.doc", "docx"), ("a.xml", "fodt")],
)
def test_the_content_counts_for_more_than_the_name(name, sample):
    assert "Take 1/2 tablet." in lines_of(name, (SAMPLES / f"rules.{sample}").read_bytes())


WORD_2003 = """<?xml version="1.0"?><?mso-application progid="Word.Document"?><w:wordDocument xmlns:w="urn:w"><w:body>
    <w:p><w:r><w:t>Rent is d</w:t></w:r><w:r><w:t>ue</w:t></w:r></w:p></w:body></w:wordDocument>"""
FLAT_PACKAGE = """<?mso-application progid="Word.Document"?><p:package xmlns:p="http://schemas.microsoft.com/office/2006/xmlPackage">
    <p:part p:name="/_rels/.rels"><p:xmlData><r><r Type="x/officeDocument" Target="d.xml"/></r></p:xmlData></p:part>
    <p:part p:name="/d.xml"><p:xmlData><d><p><r><t>Rent is due</t></r></p></d></p:xmlData></p:part></p:package>"""


@pytest.mark.parametrize("data", ["Rent is due", "<html><p>Rent is due", WORD_2003, FLAT_PACKAGE])
def test_what_programs_save_under_words_name(data):
    assert text_of("letter.doc", data) == "Rent is due"


@pytest.mark.parametrize(
    ("header", "reason"), [((0xA5EC, 0xC1, 0x100), "is encrypted"), ((0xA5DC, 0x68, 0), "Word 95 or earlier")]
)
def test_old_files_that_cannot_be_read_say_why(header, reason):
    with pytest.raises(Unreadable, match=reason):
        text_of("a.doc", compound_file({"WordDocument": struct.pack("<HH6xH", *header) + bytes(900)}))


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def field(code, result="", data=""):
    marks = [
        f'<w:r><w:fldChar w:fldCharType="{kind}">{data}</w:fldChar></w:r>' for kind in ("begin", "separate", "end")
    ]
    return f"{marks[0]}<w:r><w:instrText>{code}</w:instrText></w:r>{marks[1]}{result}{marks[2]}"


WHITE = '<w:color w:val="FFFFFF"/>'


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (run("a") + run("b", '<w:sz w:val="2"/>') + run("c", WHITE) + run("d", '<w:vanish w:val="0"/>'), "ad"),
        (
            run("a", WHITE + '<w:shd w:val="clear" w:fill="000080"/>') + run("b", WHITE + '<w:highlight w:val="red"/>'),
            "ab",
        ),
        ('<w:pPr><w:shd w:val="clear" w:fill="000080"/></w:pPr>' + run("Banner", WHITE), "Banner"),
        ('<w:r><w:drawing><w:anchor behindDoc="1"/></w:drawing></w:r>' + run("On a picture", WHITE), "On a picture"),
        (run("th", "<w:strike/>") + run("irty", "<w:dstrike/>") + run(" sixty"), "[struck out: thirty] sixty"),
        (field(' HYPERLINK "https://example.org/a" \\l "b"', run("here")), "here <https://example.org/a#b>"),
        (field('HYPERLINK \\l "_Toc1"', run("Rent") + field("PAGEREF _Toc1", run(" 3"))), "Rent 3"),
        (field("IF " + "</w:instrText></w:r>" + field("REF a", run("code")) + "<w:r><w:instrText>", run("yes")), "yes"),
        (run("50 ") + field('SYMBOL 109 \\f "Symbol" \\s 10') + run("g"), "50 μg"),
        (run("1") + field("EQ \\f(1,2)") + run(" cups"), "1 1/2 cups"),
        (field("FORMCHECKBOX", data='<w:ffData><w:checkBox><w:default w:val="1"/></w:checkBox></w:ffData>'), "[x]"),
        (f'<w:sdt><w:sdtPr><w:checkbox><w:checked w:val="1"/></w:checkbox></w:sdtPr>{run("☒")}</w:sdt>', "[x]"),
        (run("at ") + '<w:r><w:sym w:font="Symbol" w:char="F02D"/></w:r>' + run("20"), "at -20"),
        (f"<w:pPr><w:rPr><w:del/></w:rPr></w:pPr>{run('One sen')}</w:p><w:p>{run('tence')}", "One sentence"),
    ],
)
def test_docx_runs(content, expected):
    assert text_of("a.docx", docx(f"<w:p>{content}</w:p>")) == expected


def test_docx_lists_follow_list_styles_restarts_and_deletions():
    numbering = """<w:abstractNum w:abstractNumId="0"><w:numStyleLink w:val="Legal"/></w:abstractNum>
      <w:abstractNum w:abstractNumId="1"><w:styleLink w:val="Legal"/>
      <w:lvl w:ilvl="0"><w:lvlText w:val="%1."/></w:lvl><w:lvl w:ilvl="1"><w:lvlText w:val="%1.%2"/></w:lvl>
      </w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num><w:num w:numId="2">
      <w:abstractNumId w:val="0"/><w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num>"""

    def item(text, depth=0, list_id=1, more=""):
        return paragraph(text, f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>{more}')

    body = item("A") + item("") + item("", more="<w:rPr><w:del/></w:rPr>") + item("C") + item("D", 1) + item("E", 0, 2)
    assert lines_of("a.docx", docx(body, numbering=numbering)) == ["1. A", "3. C", "3.1 D", "1. E"]


def table(*rows, widths=()):
    grid = "".join(f'<w:gridCol w:w="{width}"/>' for width in widths)
    return f"<w:tbl><w:tblGrid>{grid}</w:tblGrid>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"


def cell(text, span=1):
    content = text if text.startswith("<") else paragraph(text)
    return f'<w:tc><w:tcPr><w:gridSpan w:val="{span}"/></w:tcPr>{content}</w:tc>'


def test_docx_rows_with_dragged_edges_or_missing_cells_stay_under_their_columns():
    rows = [
        cell("Item") + cell("Qty", 2) + cell("Price"),
        cell("Tea", 2) + cell("4") + cell("12"),
        cell("Total", 3) + cell("90"),
        '<w:trPr><w:gridBefore w:val="3"/></w:trPr>' + cell("7"),
    ]
    lines = lines_of("a.docx", docx(table(*rows, widths=(3000, 40, 3000, 3000))))
    assert line_with(lines, "Tea") == "Item: Tea | Qty: 4 | Price: 12"
    assert line_with(lines, "Total").endswith("Price: 90")
    assert lines[-1] == "Price: 7"


def test_a_row_of_data_that_is_marked_to_repeat_names_no_column():
    repeated = "<w:trPr><w:tblHeader/></w:trPr>"
    rows = [repeated + cell("Item") + cell("Price"), repeated + cell("Tea") + cell("3"), cell("Milk") + cell("4")]
    assert lines_of("a.docx", docx(table(*rows)))[-2:] == ["Item: Tea | Price: 3", "Item: Milk | Price: 4"]


def test_a_table_that_lays_out_the_page_keeps_its_headings_and_inner_tables():
    inner = table(cell("Item") + cell("Price"), cell("Tea") + cell("3"))
    side = paragraph("Menu", '<w:outlineLvl w:val="0"/>') + inner
    section = sections_of("a.docx", docx(table(cell(side) + cell("Open daily"))))[0]
    assert section.locator.headings == ("Menu",)
    assert "Item: Tea | Price: 3" in section.text.splitlines()


def test_embedded_files_are_read_or_reported():
    def dragged(name, data):
        native = b"\0\0\0\0\2\0%s\0C:\\a\0\0\0\3\0\5\0\0\0C:\\a\0" % name + struct.pack("<I", len(data)) + data
        return compound_file({"\x01Ole10Native": native})

    objects = {"a": dragged(b"keys.txt", b"Under the mat"), "b": dragged(b"song.mp3", b"1"), "c": compound_file({})}
    relations = "".join(f'<r Id="{key}" Target="{key}.bin"/>' for key in objects)
    parts = {
        "_rels/.rels": '<r><r Type="x/officeDocument" Target="d.xml"/></r>',
        "_rels/d.xml.rels": f"<r>{relations}</r>",
        "d.xml": "<d><p>" + "".join(f'<OLEObject id="{key}"/>' for key in objects) + "</p></d>",
    }
    reading = Reading()
    (section,) = sections_of("a.docx", zipped(parts | {f"{key}.bin": data for key, data in objects.items()}), reading)
    assert (section.locator.part, section.text) == ("keys.txt", "Under the mat")
    assert sorted(warning.split()[0] for warning in reading.warnings) == ["an", "song.mp3:"]


FONTS = r"{\fonttbl{\f0\fcharset0 Arial;}{\f1\fcharset2 Symbol;}{\f2\fcharset134 SimSun;}}"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (rf"\ansicpg1251{FONTS}\f0 Caf\'e9 M\'fcller", "Café Müller"),
        (rf"\ansicpg1251{FONTS}\f0 \'cf\'f0\'e8\'e2\'e5\'f2", "Привет"),
        (rf"\ansicpg936{FONTS}\f0 It\'92s {{\f2 \'d6\'d0}}", "It’s 中"),
        (rf"{FONTS}\f0 50 {{\f1 m}}g {{\f1\'a3}} 8", "50 μg ≤ 8"),
        (r"a{\v b}{\fs2 c}\v d\v0 e{\v f\plain g}", "aeg"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}} Yes", "[x] Yes"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres0\ffdefres1}}}{\fldrslt}} Yes", "[ ] Yes"),
        (r"{\pntext 3.\tab}{\*\pn\pndec{\pntxta .}}Third\par", "3. Third"),
        (r"{\stylesheet{Normal;}{\s1 heading 1;}}\s1 Rent\par\pard Due", "Rent\n\nDue"),
        (r"{\mmath{\*\moMath{\msSup{\msSupPr{\mctrlPr\i}}{\me{\mr\mscr0\msty2 10}}{\msup{\mr 3}}}}}", "10^3"),
        (r"a {\object\objemb{\*\objclass Equation.3}{\*\objdata 01}{\result{\pict 00}}} b", "a [equation] b"),
    ],
)
def test_rtf_runs(content, expected):
    assert text_of("a.rtf", rf"{{\rtf1\ansi{content if content[0] in '{' + chr(92) else ' ' + content}}}") == expected


def test_rtf_tables_within_tables():
    inner = r"\pard\intbl\itap2 {}\nestcell {}\nestcell"
    inner += r"{{\*\nesttableprops\trowd\cellx5\cellx9\nestrow}}{{\nonesttables\par}}"
    rows = inner.format("Item", "Price") + inner.format("Tea", "3")
    data = rf"{{\rtf1\trowd\cellx99{rows}\pard\intbl\cell\row\pard After\par}}"
    assert lines_of("a.rtf", data)[-2:] == ["Item: Tea | Price: 3", "After"]


def office(name, **parts):
    slots = (f"<w:{slot}>{text if '<' in text else run(text)}</w:{slot}>" for slot, text in parts.items())
    return f"<w:{name}>{''.join(slots)}</w:{name}>"


def mathml(name, *parts):
    return f"<{name}>{''.join(part if '<' in part else f'<mn>{part}</mn>' for part in parts)}</{name}>"


@pytest.mark.parametrize(
    ("as_office", "as_mathml", "expected"),
    [
        (run("2") + office("f", num="1", den="2"), "<mn>2</mn>" + mathml("mfrac", "1", "2"), "2 1/2"),
        (office("f", num="a+b", den="2c"), mathml("mfrac", "a+b", "2c"), "(a+b)/(2c)"),
        (office("sSup", e="10", sup="3") + run("5"), mathml("msup", "10", "3") + "<mn>5</mn>", "10^3 5"),
        (office("sSubSup", e="𝑥", sub="i", sup="n-1"), mathml("msubsup", "𝑥", "i", "n-1"), "x_i^(n-1)"),
        (run("sin", '<w:sty w:val="p"/>') + run("x"), "<mi>sin</mi><mi>x</mi>", "sin x"),
        (office("rad", e="b+1"), mathml("msqrt", "b+1"), "√(b+1)"),
        (office("rad", deg="3", e="8"), mathml("mroot", "8", "3"), "8^(1/3)"),
        (office("sSup", e=office("d", e="a+b"), sup="2"), mathml("msup", mathml("mfenced", "a+b"), "2"), "(a+b)^2"),
        (
            office("f", num=office("f", num="1", den="2"), den="3"),
            mathml("mfrac", mathml("mfrac", "1", "2"), "3"),
            "(1/2)/3",
        ),
    ],
)
def test_equations(as_office, as_mathml, expected):
    math = f'<math>{as_mathml}<annotation encoding="TeX">twice</annotation></math>'
    assert text_of("a.docx", docx(f"<w:p><w:oMath>{as_office}</w:oMath></w:p>")) == expected
    assert text_of("a.html", f"<p>{math}") == expected
    frame = '<d:frame xmlns:d="urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"><d:object href="./O"/></d:frame>'
    content = f"<c><p>{frame}</p></c>"
    assert text_of("a.odt", zipped({"content.xml": content, "O/content.xml": math})) == expected


@pytest.mark.parametrize("data", [b"", bytes(28) + b"\5\1\0\6\0", bytes(28) + b"\3\1\1\3\n\1\3\x0e"])
def test_an_equation_that_cannot_be_read_leaves_a_mark(data):
    assert equations.mtef(data) == "[equation]"


@pytest.mark.parametrize(
    ("properties", "text"),
    [
        ("<w:textFill><w:noFill/></w:textFill>", "10"),
        ('<w:textFill><w:solidFill><w:srgbClr><w:alpha w:val="100000"/></w:srgbClr></w:solidFill></w:textFill>', "10"),
        ("<w:textOutline><w:solidFill/></w:textOutline><w:textFill><w:noFill/></w:textFill>", "102"),
        ('<w:color w:val="1F3864"/><w:shd w:val="clear" w:fill="1f3864"/>', "10"),
        ('<w:color w:val="auto"/><w:shd w:val="clear" w:fill="auto"/>', "102"),
        ('<w:position w:val="-6"/>', "10_2"),
    ],
)
def test_a_run_that_is_transparent_or_of_its_shadings_colour_is_unseen_and_a_lowered_one_stands_apart(properties, text):
    body = f"<w:p><w:r><w:t>10</w:t></w:r><w:r><w:rPr>{properties}</w:rPr><w:t>2</w:t></w:r></w:p>"
    assert text_of("a.docx", docx(body)) == text
