"""Web pages: what a visitor can see, and what formatting says."""

import datetime

import pytest

from tests.support.documents import blocks_of, line_with, lines_of, text_of, zipped


def as_mail(markup):
    return text_of("a.eml", f"Content-Type: text/html; charset=utf-8\n\n{markup}")


@pytest.mark.parametrize(
    "markup",
    [
        "<p hidden>gone</p>",
        '<p style="DISPLAY : none !important">gone</p>',
        '<span style="font-size:0">gone <b>gone</b></span>',
        '<span style="font: 1px/1px Arial">gone</span>',
        '<div style="opacity:0.0"><p style="opacity:1">gone</p></div>',
        '<p style="color:transparent">gone</p>',
        '<p style="color:rgba(0, 0, 0, 0)">gone</p>',
        '<p style="visibility:hidden">gone</p>',
        '<div style="max-height:0;overflow:hidden">gone</div>',
        '<div style="position:absolute;left:-9999px">gone</div>',
        '<table bgcolor="#FFF"><tr><td><font color="white">gone</font></table>',
        '<style>/* a */ p.x, #y { display: none }</style><p class="z x">gone</p><div id="y">gone</div>',
        '<style>.x { font-size: 0 } @media print { .w { display: none } }</style><p class="x">gone</p>',
        '<table><tr style="display:none"><td>gone<td>gone</table>',
        '<input type="hidden" value="gone"><input type="password" value="gone">',
        '<p data-id="7" style="font-size:0">gone</p>',
        '<div class="product-details"><p style="opacity:0">gone</p></div>',
        "<button>Seen</button><p>Seen</p><p hidden>gone</p>",
    ],
)
def test_text_that_nobody_can_see_is_not_read(markup):
    page = f'<p class="w">Seen</p>{markup}'
    assert set(text_of("a.html", page).split()) == set(as_mail(page).split()) == {"Seen"}


@pytest.mark.parametrize(
    "markup",
    [
        '<button aria-controls="a">Ask</button><p>More</p><div id="a" hidden>Answer</div>',
        '<div id="a" style="display:none">Answer</div><a href="#a">Ask</a>',
        '<div id="a" style="display:none">Answer</div><script>document.getElementById("a").hidden = 0</script>',
        '<div class="a" style="display:none">Answer</div><script>$(".a").slideDown()</script>',
        '<h3 onclick="go(this)"><b>Ask</b></h3><div style="display:none">Answer</div>',
        "<button><span>Ask</span></button><div hidden>Answer</div>",
        '<div role="tabpanel" hidden>Answer</div>',
        '<div class="accordion"><div><div style="max-height:0;overflow:hidden">Answer</div></div></div>',
        '<style>.a{display:none} .a.on{display:block}</style><div class="a">Answer</div>',
        '<style>.a{visibility:hidden} input:checked ~ .a{visibility:visible}</style><div class="a">Answer</div>',
        '<div style="opacity:0;transform:translateY(20px)">Answer</div>',
        '<div hidden="until-found">Answer</div>',
    ],
)
def test_a_page_is_read_unfolded_but_a_mail_cannot_be(markup):
    assert "Answer" in text_of("a.html", f"<p>Seen</p>{markup}")
    assert "Answer" not in as_mail(f"<p>Seen</p>{markup}")


@pytest.mark.parametrize(
    "markup",
    [
        "<details><summary>Ask</summary>Answer</details>",
        '<table><tr><td style="font-size:0px"><div style="font-size:13px">Answer</div></table>',
        '<div style="visibility:hidden"><p style="visibility:visible">Answer</p></div>',
        '<table><tr><td bgcolor="#003366"><span style="color:#fff">Answer</span></table>',
        '<div style="background:url(a.png)"><p style="color:white">Answer</p></div>',
        '<style>.top p{background:navy}</style><div class="top"><p style="color:white">Answer</p></div>',
        '<h1 style="color:transparent;background-clip:text">Answer</h1>',
        '<p style="font-size:0.9em;opacity:0.5;color:rgb(9,0,0);height:0">Answer</p>',
        "<style>ul{font-size:0} ul li{font-size:14px}</style><ul><li>Answer</ul>",
        "<style>div{color:#fff;background:#fff} div > p{color:#000}</style><div><p>Answer</div>",
    ],
)
def test_text_that_only_seems_hidden_is_read(markup):
    assert "Answer" in text_of("a.html", f"<p>Seen</p>{markup}")
    assert "Answer" in as_mail(f"<p>Seen</p>{markup}")


def test_white_on_white_is_known_only_in_a_mail():
    page = '<p>Seen</p><link rel="stylesheet" href="a.css"><p style="color:#ffffff">White</p>'
    assert (text_of("a.html", page), as_mail(page)) == ("Seen\n\nWhite", "Seen")


def test_a_page_that_is_hidden_until_it_loads_is_read():
    assert text_of("a.html", '<div style="display:none"><p>Everything</div>') == "Everything"


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<s>£60</s><ins>£45</ins>", "[struck out: £60] £45"),
        ('<style>.old{text-decoration:line-through}</style><b class="old">£<i>60</i></b>£45', "[struck out: £60] £45"),
        ('<style>.c{vertical-align:super}</style>10<span class="c">6</span>', "10^6"),
        ('50 <font face="Symbol">m</font>g <span style="font-family:Wingdings">J</span>', "50 μg ☺"),
        ("1<sup>1</sup>&frasl;<sub>2</sub> cups", "1 1/2 cups"),
        ('<input type="radio">Yes <input type="radio" checked>No', "[ ] Yes [x] No"),
        ('Meal: <select><option>Fish<option selected>Vegan</select> for <input value="Al">', "Meal: Vegan for Al"),
        ('<a href="https://example.org/f">this <b>form</b></a>.', "this form <https://example.org/f>."),
        ('<a href="https://www.example.org/">example.org</a> <a href="/a">b</a>', "example.org b"),
        ('<a href="mailto:al@example.org?subject=Hi">Al</a>', "Al <al@example.org>"),
        ('<link rel="canonical" href="https://example.org/a"><a href="https://example.org/b">Next</a>', "Next"),
        (f'<a href="https://example.org/?t={"x" * 200}">Offer</a>', "Offer"),
        ('<span class="katex"><math><mfrac><mn>1</mn><mn>2</mn></mfrac></math><span class="katex-html">21', "1/2"),
        ("<dl><dt>Rent<dd>925<dt>Deposit<dd><p>1380</p></dl>", "Rent: 925\nDeposit: 1380"),
    ],
)
def test_formatting_is_put_into_words(markup, expected):
    assert text_of("a.html", markup) == expected


def test_lists_have_the_numbers_that_a_browser_shows():
    page = """<ol start=6><li><p>Six</p><ol type=a><li>A<li value=4>D</ol><li><li hidden>No<li>Eight</ol>
    <ol reversed style="list-style: upper-roman inside"><li>Two<ul><li>Dot</ul><li>One</ol>"""
    assert lines_of("a.html", page) == ["6. Six", "a. A", "d. D", "8. Eight", "II. Two", "- Dot", "I. One"]


def test_cells_stay_in_their_rows_and_columns():
    page = """<table><caption>Fares</caption><thead><tr><td>Route<td>Adult<td>Child<td>Dogs<tbody>
    <tr><td rowspan=9>Bus<td>2.40<br>return<td><td><img src=y.png alt=Yes><tr><td colspan=2>Closed<td>No
    <tbody><tr><td>Ferry<td>5<td>3<td><ul><li>Small<li>Quiet</ul></table>"""
    lines = lines_of("a.html", page)
    assert line_with(lines, "2.40").endswith("return | Dogs: Yes")
    assert line_with(lines, "Closed").startswith("Route: Bus") and line_with(lines, "Closed").endswith("Dogs: No")
    assert line_with(lines, "Quiet").startswith("Route: Ferry | Adult: 5 | Child: 3")
    assert "Fares" in lines[0]


def test_slivers_of_columns_shift_no_cell():
    page = "<table><tr><th>Item<th colspan=2>Price<tr><td colspan=2>Tea<td>3<tr><td>Milk<td colspan=2>4</table>"
    assert lines_of("a.html", page)[1:] == ["Item: Tea | Price: 3", "Item: Milk | Price: 4"]


def test_a_table_of_roles_is_a_table():
    page = """<div role=table><div role=row><span role=columnheader>Item</span><span role=columnheader>Price</span>
    </div><div role=row><span role=cell>Tea</span><span role=cell>3</span></div></div>"""
    assert lines_of("a.html", page)[-1] == "Item: Tea | Price: 3"


def test_tables_that_lay_out_a_mail_give_way_to_the_one_that_holds_data():
    receipt = "<table><tr><th>Item<th>Price<tr><td>Tea<td>£3</table>"
    lines = as_mail(f"<table><tr><td>&nbsp;<td><table><tr><td><p>Thanks</p>{receipt}<tr><td>Bye</table><td>Ad</table>")
    assert [line for line in lines.splitlines() if line][-3:] == ["Item: Tea | Price: £3", "Bye", "Ad"]


@pytest.mark.parametrize("opening", ["<table><tr><td>word ", "<ol><li>word ", "<dl><dt>word <dd>"])
def test_endless_nesting_loses_nothing(opening):
    assert text_of("a.html", opening * 3000 + "last").count("word") == 3000


def test_pages_and_books_give_their_dates():
    day = datetime.date(2021, 3, 4)
    assert blocks_of("a.html", '<meta property="article:published_time" content="2021-03-04T23:00Z">a')[0].date == day
    book = {
        "META-INF/container.xml": '<c><rootfile full-path="b.opf"/></c>',
        "b.opf": '<p><date>2021-03-04</date><item id="a" href="t/a.xhtml"/><itemref idref="a"/></p>',
        "t/a.xhtml": '<link rel="stylesheet" href="../s.css"/><p>10<span class="up">6</span></p>',
        "s.css": ".up { vertical-align: super }",
    }
    assert blocks_of("a.epub", zipped(book))[0].date == day
    assert text_of("a.epub", zipped(book)) == "10^6"


@pytest.mark.parametrize(
    "markup",
    ['<p style="color:#fefefe">', '<font color="FFFFFF">', '<p style="background:#fff none repeat;color:#fff">'],
)
def test_white_on_white_in_a_mail_is_unseen_however_it_is_spelt(markup):
    assert as_mail(f'<p style="color:#ddd">pale</p>{markup}gone').strip() == "pale"


@pytest.mark.parametrize(
    ("markup", "lines"),
    [
        ('<ol style="list-style:none"><li>3.1 Rent</ol>', ["- 3.1 Rent"]),
        ("<style>ol{list-style:none} li:before{content:counter(a)}</style><ol><li>Rent</ol>", ["1. Rent"]),
        ('<ul style="list-style-type:decimal"><li>Rent</ul>', ["1. Rent"]),
        ('<p style="display:flex;gap:1em"><span>12</span><span>34</span></p>', ["12 34"]),
        ('<p style="display:flex"><span>12</span><span>.34</span></p>', ["12.34"]),
        (
            "<table><tfoot><tr><td>All<td>9</tfoot><thead><tr><th>Item<th>N</thead><tr><td>a<td>4</table>",
            ["Item | N", "Item: a | N: 4", "Item: All | N: 9"],
        ),
    ],
)
def test_lists_boxes_and_a_tables_foot_are_as_shown(markup, lines):
    assert lines_of("a.html", markup) == lines
