"""Presentations, and the charts in them."""

import datetime
import io
import random
import struct
from pathlib import Path

import pptx
import pytest
from lxml import etree
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Inches

from edge_rag.readers.source import Unreadable
from tests.support.compound_files import compound_file
from tests.support.documents import line_with, lines_of, sections_of, text_of

SAMPLES = Path(__file__).parent / "samples"
BLANK, TITLE_ONLY = 6, 5


def saved(presentation):
    file = io.BytesIO()
    presentation.save(file)
    return file.getvalue()


def one_slide(layout=BLANK):
    presentation = pptx.Presentation()
    return presentation, presentation.slides.add_slide(presentation.slide_layouts[layout])


def box(slide, text, *bounds):
    shape = slide.shapes.add_textbox(*map(Inches, bounds))
    shape.text = text
    return shape


def deck():
    presentation, slide = one_slide(1)
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Rules", "Speak slowly"
    slide.placeholders[1].text = "Gates close\nDogs on lead\nNo fires"
    for paragraph in slide.placeholders[1].text_frame.paragraphs:
        settings = paragraph._p.get_or_add_pPr()
        etree.SubElement(settings, settings.tag.replace("pPr", "buAutoNum"), type="arabicPeriod", startAt="6")

    slide = presentation.slides.add_slide(presentation.slide_layouts[BLANK])
    for text, top in ("Catering", 2), ("Lighting", 4), ("Led by Quentin", 4.6), ("Led by Rosalind", 2.6):
        box(slide, text, 1, top, 3, 0.5)
    line = box(slide, "", 1, 6, 8, 0.5).text_frame.paragraphs[0]
    runs = {text: line.add_run() for text in ("Price ", "£60", "£45 10", "6", " 50 ", "m", "g ", "this form")}
    for text, run in runs.items():
        run.text = text
    runs["£60"].font._element.set("strike", "sngStrike")
    runs["6"].font._element.set("baseline", "30000")
    runs["m"].font.name, runs["this form"].hyperlink.address = "Symbol", "https://example.org/form"

    slide = presentation.slides.add_slide(presentation.slide_layouts[TITLE_ONLY])
    slide.shapes.title.text = "Rates"
    table = slide.shapes.add_table(4, 3, *map(Inches, (1, 2, 6, 2))).table
    for at, text in enumerate("Grade,Shift,Rate,Grade A,Day,13.10,,Night,15.75,Total,,28.85".split(",")):  # noqa: SIM905
        table.cell(*divmod(at, 3)).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(3, 0).merge(table.cell(3, 1))

    presentation.slides.add_slide(presentation.slide_layouts[BLANK])
    slide = presentation.slides.add_slide(presentation.slide_layouts[TITLE_ONLY])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Chart", "Last note"
    figures = CategoryChartData(number_format="0%")
    figures.categories = [datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)]
    figures.add_series("Returned", (0.12, 0.07))
    figures.add_series("Kept", (0.88, 0.93))
    slide.shapes.add_chart(XL_CHART_TYPE.LINE, *map(Inches, (1, 2, 6, 4)), figures)
    return saved(presentation)


@pytest.mark.parametrize("name", ["deck.pptx", "deck.odp", "deck.ppt"])
def test_one_deck_reads_alike_in_every_format(name):
    slides = {}
    for section in sections_of(name, deck() if name == "deck.pptx" else (SAMPLES / name).read_bytes()):
        slides.setdefault(section.locator.slide, []).extend(filter(None, section.text.splitlines()))
    assert list(slides) == [1, 2, 3, 5]
    assert slides[1] == ["Rules", "6. Gates close", "7. Dogs on lead", "8. No fires", "[speaker notes: Speak slowly]"]
    assert slides[2][:4] == ["Catering", "Led by Rosalind", "Lighting", "Led by Quentin"]
    # PPT cannot strike text out.
    price = "£60£45" if name == "deck.ppt" else "[struck out: £60] £45"
    assert slides[2][4] == f"Price {price} 10^6 50 μg this form <https://example.org/form>"
    assert line_with(slides[3], "Night") == "Grade: Grade A | Shift: Night | Rate: 15.75"
    assert line_with(slides[3], "Total").endswith("Rate: 28.85")
    # LibreOffice dropped the chart's percentage format.
    values = "Returned: 7% | Kept: 93%" if name == "deck.pptx" else "Returned: 0.07 | Kept: 0.93"
    assert line_with(slides[5], "2024-02-01").endswith(values)


LAYOUTS = {
    "cards side by side": [(x, y, 2.5, height) for x in (0.5, 3.5, 6.5) for y, height in ((2, 0.5), (2.55, 3))],
    "labels far from their values": [(x, y, 2, 0.5) for y in (2, 2.6, 3.2, 3.8) for x in (1, 6)],
    "two columns under a banner": [
        (0, 0, 10, 1),
        (0, 2, 4, 1),
        (0, 3.1, 4, 2),
        (5, 2, 4, 2),
        (5, 4.1, 4, 1),
        (0, 6, 10, 1),
    ],
    "boxes that overlap a little": [(0, 1, 4.2, 1), (0, 1.9, 4.2, 3), (4, 1.02, 4.2, 2), (4, 3, 4.2, 2)],
    "a row that is not quite level": [(0, 2.05, 2, 1), (3, 2, 2, 1), (6, 1.95, 2, 1)],
    "text on a panel": [(0, 0, 9, 7), (1, 1, 3, 0.5), (1, 1.6, 3, 2), (5, 1, 3, 0.5), (5, 1.6, 3, 2)],
}
SHAPES = {name: list(enumerate(bounds)) for name, bounds in LAYOUTS.items()}


@pytest.mark.parametrize("layout", SHAPES)
def test_shapes_are_read_by_their_places(layout):
    presentation, slide = one_slide()
    for number, bounds in random.Random(3).sample(SHAPES[layout], len(SHAPES[layout])):
        box(slide, f"box {number}", *bounds)
    assert lines_of("a.pptx", saved(presentation)) == [f"box {number}" for number, _ in SHAPES[layout]]


def test_placeholders_take_their_places_and_bullets_from_the_layout():
    presentation, slide = one_slide(4)
    for shape, text in zip(slide.placeholders, ["Plans", "Basic", "Ten a month", "Plus", "Twenty"], strict=True):
        shape.text = text
    tree = slide.shapes._spTree
    tree.append(slide.placeholders[1]._element)
    assert lines_of("a.pptx", saved(presentation)) == ["Plans", "Basic", "- Ten a month", "Plus", "- Twenty"]


def test_hidden_shapes_are_not_read_and_hidden_slides_say_so():
    presentation, slide = one_slide()
    box(slide, "Seen", 1, 1, 1, 1)
    box(slide, "Hidden", 1, 2, 1, 1)._element.nvSpPr.cNvPr.set("hidden", "1")
    box(slide, "Tiny", 1, 3, 1, 1).text_frame.paragraphs[0].runs[0].font.size = 12700
    slide._element.set("show", "0")
    assert lines_of("a.pptx", saved(presentation)) == ["[note: This slide is hidden in the show.]", "Seen"]


def charted(kind, figures, change=lambda chart: None):
    presentation, slide = one_slide()
    change(slide.shapes.add_chart(kind, 0, 0, 9, 9, figures).chart)
    return lines_of("a.pptx", saved(presentation))


def figures(*values):
    data = CategoryChartData()
    data.categories = ["May", "June"]
    data.add_series("Tea", values)
    return data


def on_axis(code):
    return lambda chart: setattr(chart.value_axis.tick_labels, "number_format", code)


def test_a_chart_gives_its_numbers_as_they_are_shown():
    def with_labels(chart):
        chart.plots[0].has_data_labels = True
        chart.plots[0].data_labels.number_format = '"£"#,##0'

    bars = XL_CHART_TYPE.COLUMN_CLUSTERED
    assert charted(bars, figures(None, 4500), with_labels)[-1] == "June | Tea: £4,500"
    assert charted(bars, figures(0.1, 0.125), on_axis("0%"))[-1] == "June | Tea: 12.5%"
    assert charted(bars, figures(3, 4.5), on_axis("0"))[-1] == "June | Tea: 4.5"
    assert charted(XL_CHART_TYPE.COLUMN_STACKED_100, figures(3, 4), on_axis("0%"))[-1] == "June | Tea: 4"


def test_a_pie_gives_the_shares_that_it_shows():
    def with_shares(chart):
        chart.plots[0].has_data_labels = True
        chart.plots[0].data_labels.show_percentage = True

    assert charted(XL_CHART_TYPE.PIE, figures(10, 30), with_shares)[-1] == "June | Tea: 30 | Tea share: 75%"


def test_nested_categories_and_scattered_points():
    nested, scattered = CategoryChartData(), XyChartData()
    for year in ("2023", "2024"):
        category = nested.add_category(year)
        category.add_sub_category("H1"), category.add_sub_category("H2")
    nested.add_series("Tea", (1, 2, 3, 4))
    assert charted(XL_CHART_TYPE.LINE, nested)[-1] == "2024 H2 | Tea: 4"
    scattered.add_series("Tea").add_data_point(1.5, 2)
    scattered.add_series("Milk").add_data_point(7, 8)
    assert {"1.5 | Tea: 2", "7 | Milk: 8"} <= set(charted(XL_CHART_TYPE.XY_SCATTER, scattered))


def record(kind, *parts, instance=0, is_container=False):
    data = b"".join(parts)
    return struct.pack("<HHI", instance << 4 | 15 * is_container, kind, len(data)) + data


def container(kind, *parts, instance=0):
    return record(kind, *parts, instance=instance, is_container=True)


def test_ppt_gives_its_latest_save_with_outline_text_and_comments():
    """PowerPoint keeps a placeholder's text in the outline, and appends each quick save."""
    title = container(0xF004, container(0xF00D, record(0x0F9E, bytes(4))))
    comment = container(
        0x2EE0, *(record(0x0FBA, text.encode("utf-16-le"), instance=at) for at, text in enumerate(["Ann", "Too low"]))
    )
    drawing = container(0xF002, container(0xF003, container(0xF004), title))
    stream, edit = container(0x03EE, drawing, record(0x138B, comment)), 0
    for text, first_save in (b"Draft", True), (b"Final caf\xe9", False):
        texts = record(0x03F3, struct.pack("<5I", 2, 0, 1, 256, 0)) + record(0x0F9F, bytes(4)) + record(0x0FA8, text)
        offsets = [len(stream), 0][: 1 + first_save]
        stream += container(0x03E8, container(0x0FF0, texts))
        directory = len(stream)
        stream += record(0x1772, struct.pack(f"<{len(offsets) + 1}I", len(offsets) << 20 | 1, *offsets))
        earlier, edit = edit, len(stream)
        stream += record(0x0FF5, struct.pack("<8x3I8x", earlier, directory, 1))
    streams = {"PowerPoint Document": stream, "Current User": struct.pack("<16xI", edit)}
    (section,) = sections_of("a.ppt", compound_file(streams))
    assert (section.locator.headings, section.text) == (("Final café",), "Final café\n\n[comment by Ann: Too low]")
    with pytest.raises(Unreadable, match="is encrypted"):
        text_of("a.ppt", compound_file(streams | {"EncryptedSummary": b"x"}))


def test_a_date_that_was_typed_on_an_opendocument_slide_is_read_but_not_todays():
    spaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for prefix, name in (("o", "office"), ("d", "drawing"), ("t", "text"), ("p", "presentation"))
    )
    frame = '<d:frame p:class="date-time"><d:text-box><t:p>{}</t:p></d:text-box></d:frame>'.format
    page = f"<d:page>{frame('3 March 2024')}{frame('<t:date>1 May 2031</t:date>')}</d:page>"
    deck = f"<o:document {spaces}><o:body><o:presentation>{page}</o:presentation></o:body></o:document>"
    assert lines_of("a.fodp", deck) == ["3 March 2024"]
