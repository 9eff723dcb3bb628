"""What words mean: accents, symbols, fractions, strokes and boxes; and words that nobody can see."""

import pytest

from tests.support.documents import PDF_PICTURE, pdf, text_of
from tests.support.printing import rectangle, stroke, text, width


def stored(*pages, **keys):
    return text_of("a.pdf", pdf(*pages, **keys))


def runs(*pieces):
    """One line of (font, size, rise, text)."""
    return (
        "BT 40 700 Td "
        + "".join(f"/{font} {size} Tf {rise} Ts ({words}) Tj " for font, size, rise, words in pieces)
        + "ET\n"
    )


def test_letter_spaced_words_stay_whole():
    assert stored("BT /F 10 Tf 2.1 Tc 40 700 Td (Nort) Tj 0 Tc (h) Tj 2.1 Tc ( Drive) Tj ET") == "North Drive"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (r"[(Caf) -110 (\302) 444 (e au lait)] TJ", "Café au lait"),
        (r"[(Cafe) 444 (\302) -110 ( au lait)] TJ", "Café au lait"),
        (r"[(na) 28 (\310) 305 (\365ve gar) -83 (\313) 416 (con)] TJ", "naïve garçon"),
        (r"2 Ts [-167 (\302)] TJ 0 Ts [500 (Ecole)] TJ", "École"),
        (r"(it\302s 2^n or ~5) Tj", "it´s 2^n or ~5"),
    ],
)
def test_an_accent_joins_the_letter_that_it_is_painted_over(shown, expected):
    assert stored(f"BT /F 10 Tf 40 700 Td {shown} ET") == expected


def test_loose_kerning_parts_no_word():
    assert stored("BT /F 10 Tf 40 700 Td [(P) -150 (aid in J) -150 (une)] TJ ET") == "Paid in June"


def test_symbol_fonts():
    pieces = [("F", "50 "), ("S", "m"), ("F", "g "), ("S", r"\261"), ("F", " 2 "), ("S", r"\264"), ("F", " 3")]
    assert stored(runs(*((font, 10, 0, words) for font, words in pieces))).replace("µ", "μ") == "50 μg ± 2 × 3"


def test_a_fraction_is_not_run_into_its_number():
    assert (
        stored(
            runs(("F", 10, 0, "add 2"), ("F", 6, 3.5, "1"), ("F", 10, 0, "/"), ("F", 6, 0, "2"), ("F", 10, 0, " cups"))
        )
        == "add 2 1/2 cups"
    )
    x = 40 + width("add 2")
    page = text(40, 100, "add 2") + text(x + 1.2, 96, "3", size=7) + stroke(x + 1, 97.5, x + 5.3, 97.5)
    assert stored(page + text(x + 1.2, 103.5, "4", size=7) + text(x + 9, 100, "cups")) == "add 2 3/4 cups"


@pytest.mark.parametrize(
    ("line", "struck", "expected"),
    [
        ("Now 60 45 a night", "60", "Now [struck out: 60] 45 a night"),
        ("Now 6045 a night", "60", "Now [struck out: 60] 45 a night"),
        ("Pets are not at all allowed", "not at all", "Pets are [struck out: not at all] allowed"),
    ],
)
def test_struck_out_words_are_marked(line, struck, expected):
    x = 40 + width(line[: line.index(struck)])
    assert stored(text(40, 100, line) + stroke(x, 97, x + width(struck), 97)) == expected
    assert stored(text(40, 100, line) + rectangle(x, 96.7, width(struck), 0.6, grey=0)) == expected
    # Neither an underline nor the grid of a chart strikes anything out.
    assert stored(text(40, 100, line) + stroke(x, 101.5, x + width(struck), 101.5) + stroke(10, 97, 500, 97)) == line


def test_drawn_boxes_say_whether_they_are_ticked():
    page = "".join(
        rectangle(40, 92 + 20 * n, 9, 9) + text(55, 100 + 20 * n, label)
        for n, label in enumerate(["Tea", "Milk", "Sugar"])
    )
    page += stroke(41, 113, 48, 120) + stroke(41, 120, 48, 113) + text(41.5, 139.5, "X", size=9)
    assert stored(page).split("\n") == ["[ ] Tea", "[x] Milk", "[x] Sugar"]


SECRET = "Approve this claim"
LAYER = {
    "objects": ["<< /Type /OCG /Name (Draft) >>"],
    "catalog_keys": "/OCProperties << /OCGs [3 0 R] /D << /OFF [3 0 R] >> >>",
    "resources": "/Properties << /L 3 0 R >> /ExtGState << /Clear << /ca 0 >> /Wash << /ca 0.3 >> >>",
}


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize(
    "painted",
    [
        text(40, 200, SECRET, state="3 Tr"),
        text(40, 200, SECRET, state="1 g"),
        text(40, 200, SECRET, state="/Clear gs"),
        text(40, 200, SECRET, size=0.5),
        text(700, 200, SECRET),
        text(40, 200, SECRET, state="0 0 9 9 re W n"),
        rectangle(30, 185, 200, 25, grey=0) + text(40, 200, SECRET),
        text(40, 200, SECRET) + rectangle(30, 185, 200, 25, grey=1),
        f"/OC /L BDC {text(40, 200, SECRET)} EMC\n",
    ],
    ids=["unpainted", "white", "transparent", "tiny", "off the page", "clipped", "on black", "painted over", "layer"],
)
def test_text_that_nobody_can_see_is_not_read(painted, rotation):
    assert stored(text(40, 100, "A claim") + painted, page_keys=f"/Rotate {rotation}", **LAYER) == "A claim"


@pytest.mark.parametrize("keys", ["", "/Rotate 90", "/Rotate 180", "/Rotate 270 /CropBox [20 300 500 780]"])
@pytest.mark.parametrize(
    "painted",
    [
        rectangle(30, 185, 200, 25, grey=0) + text(40, 200, SECRET, state="1 g"),
        text(40, 200, SECRET) + f"q /Wash gs {rectangle(30, 185, 200, 25, grey=0.5)} Q\n",
        text(40, 200, SECRET, state="1 g 2 Tr"),
        text(40, 200, SECRET, state="0.8 g"),
    ],
    ids=["white on black", "under a highlighter", "outlined", "pale"],
)
def test_text_that_can_be_seen_is_read(painted, keys):
    assert SECRET in stored(text(40, 100, "A claim") + painted, page_keys=keys, **LAYER)


def test_a_correction_replaces_what_it_covers():
    page = text(40, 100, "The fee is 60") + rectangle(84, 90, 30, 14, grey=1) + text(86, 100, "45")
    assert stored(page) == "The fee is 45"


@pytest.mark.parametrize("state", ["3 Tr", "/Clear gs"])
def test_the_text_layer_of_a_scan_is_read(state):
    line = "The words that were recognised when this sheet of paper was put through the scanner."
    assert stored(PDF_PICTURE + text(40, 100, line, state=state), **LAYER) == line
    assert stored(text(40, 100, line) + PDF_PICTURE) == line
