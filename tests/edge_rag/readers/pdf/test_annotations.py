import pytest

from tests.support.documents import pdf, text_of
from tests.support.printing import HEIGHT, lines, text, width


def stored(page, *annotations, form=True):
    references = " ".join(f"{number} 0 R" for number in range(3, 3 + len(annotations)))
    objects = [f"<< /Type /Annot {annotation} >>" for annotation in annotations]
    catalog = f"/AcroForm << /Fields [{references}] >>" * form
    return text_of("a.pdf", pdf(page, page_keys=f"/Annots [{references}]", catalog_keys=catalog, objects=objects))


def at(x, y, across):
    """The rectangle of a line whose baseline is at `y`."""
    return f"/Rect [{x} {HEIGHT - y - 3} {x + across} {HEIGHT - y + 10}]"


def widget(x, y, name, value, kind="Tx", across=120):
    return f"/Subtype /Widget /FT /{kind} /T ({name}) /V {value} {at(x, y, across)}"


@pytest.mark.parametrize("form", [True, False], ids=["form", "orphans"])
def test_values_stand_by_their_printed_labels(form):
    page = lines(40, 100, ["Tenant", "Guarantor", "Rent"], pitch=22)
    fields = widget(140, 144, "f3", "(700)"), widget(140, 122, "f2", "()"), widget(140, 100, "f1", r"(Zo\353)")
    assert stored(page, *fields, form=form).split("\n") == ["Tenant: Zoë", "Guarantor", "Rent: 700"]


def test_values_under_their_labels():
    page = text(40, 100, "Town") + text(200, 100, "County") + text(360, 100, "Code")
    fields = (widget(40 + 160 * n, 116, f"f{n}", f"({value})") for n, value in enumerate(["Dunmere", "Fife", "DM4"]))
    assert "Town: Dunmere | County: Fife | Code: DM4" in stored(page, *fields)


def test_a_value_with_no_label_has_its_own_name():
    assert (
        stored(text(40, 100, "Form"), widget(300, 500, "f1", "(Ida)") + " /TU (Signed by)") == "Form\n\nSigned by: Ida"
    )


def test_boxes_and_choices():
    page = text(60, 100, "Pets") + text(60, 120, "Smoking") + text(40, 170, "Floor")
    looks = "/AP << /N << /Yes null /Off null >> >>"
    pets, smoking = (
        widget(40, y, y, f"/{state} /AS /{state} {looks}", "Btn", 12) for y, state in ((100, "Yes"), (120, "Off"))
    )
    floor = widget(100, 170, "f", "(g) /Ff 131072 /Opt [[(g) (Ground)] [(u) (Upper)]]", "Ch")
    assert stored(page, pets, smoking, floor).split() == ["[x]", "Pets", "[", "]", "Smoking", "Floor", "Ground"]


def test_a_hidden_field_is_not_read():
    assert stored(text(40, 100, "Form"), widget(140, 100, "f1", "(secret)") + " /F 2") == "Form"


@pytest.mark.parametrize(
    "kind", ["Text", "FreeText", "Highlight", "Underline", "Squiggly", "Caret", "Ink", "Square", "Stamp"]
)
def test_every_kind_of_comment_is_read_once(kind):
    comment = f"/Subtype /{kind} {at(300, 100, 20)} /Contents (Ask about this)"
    popup = f"/Subtype /Popup {at(400, 100, 90)} /Parent 3 0 R /Contents (Ask about this)"
    assert stored(text(40, 100, "Terms"), comment, popup, form=False) == "Terms\n\n[comment: Ask about this]"


def test_a_mark_strikes_out_and_its_comment_quotes_the_words():
    left = 40 + width("Notice is ")
    right, top, bottom = left + width("two"), HEIGHT - 92, HEIGHT - 102
    quad = f"/QuadPoints [{left} {top} {right} {top} {left} {bottom} {right} {bottom}]"
    mark = f"/Subtype /StrikeOut {at(left, 100, right - left)} {quad} /Contents (Three)"
    found = stored(text(40, 100, "Notice is two months."), mark, form=False)
    assert found == 'Notice is [struck out: two] months.\n\n[comment on "two": Three]'


@pytest.mark.parametrize(
    ("shown", "expected"), [("the tariff", "the tariff <https://example.org/fees>"), ("example.org/fees",) * 2]
)
def test_a_link_keeps_its_address(shown, expected):
    link = (
        f"/Subtype /Link {at(40 + width('See '), 100, width(shown))} /A << /S /URI /URI (https://example.org/fees) >>"
    )
    assert stored(text(40, 100, f"See {shown}. It is free."), link, form=False) == f"See {expected}. It is free."
