"""Ten to the sixth must not be stored as 106, nor a year and its footnote as 20193."""

import io

import pptx
import pytest

from tests.support.documents import docx, pdf, text_of, zipped


def as_html(runs):
    return "a.html", "".join(f"<sup>{text}</sup>" if raised else f"<span>{text}</span>" for text, raised in runs)


def as_docx(runs):
    style = '<w:rPr><w:vertAlign w:val="superscript"/></w:rPr>'
    return "a.docx", docx(
        f"<w:p>{''.join(f'<w:r>{style * raised}<w:t>{text}</w:t></w:r>' for text, raised in runs)}</w:p>"
    )


def as_pptx(runs):
    deck, file = pptx.Presentation(), io.BytesIO()
    line = deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_textbox(0, 0, 9, 9).text_frame.paragraphs[0]
    for text, raised in runs:
        run = line.add_run()
        run.text = text
        run.font._element.set("baseline", "30000" if raised else "0")
    deck.save(file)
    return "a.pptx", file.getvalue()


def as_odt(runs):
    styles = "".join(
        f'<t:style t:name="T{raised}"><t:text-properties t:text-position="{position}"/></t:style>'
        for raised, position in enumerate(["0% 100%", "super 58%"])
    )
    spans = "".join(f'<t:span t:style-name="T{raised:d}">{text}</t:span>' for text, raised in runs)
    return "a.odt", zipped({"content.xml": f'<content xmlns:t="urn:text">{styles}<t:p>{spans}</t:p></content>'})


def as_rtf(runs):
    return "a.rtf", "{\\rtf1 " + "".join(
        f"\\{'super' if raised else 'nosupersub'} {text}" for text, raised in runs
    ) + "}"


def as_pdf(runs):
    painted = "".join(f"/F {7 if raised else 10} Tf {3.5 * raised} Ts ({text}) Tj " for text, raised in runs)
    return "a.pdf", pdf(f"BT 50 700 Td {painted}ET")


@pytest.mark.parametrize("write", [as_html, as_docx, as_pptx, as_odt, as_rtf, as_pdf])
@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ("about 10|6| cells", "about 10^6 cells"),
        ("10|-||1||2|, or 106", "10^-12, or 106"),
        ("in 2019|3", "in 2019^3"),
        ("the 4|th| flat has 50 m|2", "the 4th flat has 50 m2"),
    ],
)
def test_a_raised_figure_is_kept_apart_from_the_number_before_it(write, pieces, expected):
    runs = [(text, index % 2 == 1) for index, text in enumerate(pieces.split("|")) if text]
    assert text_of(*write(runs)) == expected
