import bz2
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.index.records import Locator
from edge_rag.readers import json_text, limits
from edge_rag.readers.formats import txt
from edge_rag.readers.source import Skipped, Unreadable
from tests.support.documents import sections_of, text_of

FRENCH = "Le cœur de la ville est très animé – l’été, un café y coûte 3 €.\nÀ bientôt."
RUSSIAN = "Договор аренды заключён на один год.\nПлата вносится ежемесячно, не позднее пятого числа."
JAPANESE = "賃貸契約の期間は一年です。\n家賃は毎月五日までに支払ってください。"
CHINESE = "租赁合同的期限为一年。\n租金应当在每个月五日之前支付给房东。"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, encoding) for text in (FRENCH, RUSSIAN) for encoding in UNICODE),
        *((RUSSIAN, encoding) for encoding in ("cp1251", "koi8-r", "cp866")),
        *((JAPANESE, encoding) for encoding in ("cp932", "euc-jp", "iso2022-jp", "utf-16")),
        (CHINESE, "gbk"),
        (FRENCH, "cp1252"),
        ("Item,Price\nGreen tea,5 €", "cp1252"),
        ("It’s a “test”", "cp1252"),
        ("Müller;Köln", "cp1252"),
    ],
)
def test_encodings_and_line_endings(text, encoding, newline):
    assert text_of("NOTE.TXT", text.replace("\n", newline).encode(encoding)) == text


def test_the_encoding_is_found_after_a_long_ascii_start():
    assert text_of("a.log", ("all is well\n" * 30_000 + RUSSIAN).encode("cp1251")).endswith(RUSSIAN)


def test_a_stray_byte_far_into_utf8_spoils_only_itself():
    assert text_of("a.txt", FRENCH.encode() * 300 + b" caf\xe9 ok") == FRENCH * 300 + " caf\ufffd ok"


def test_padding_and_terminal_colours_are_dropped():
    assert text_of("a.txt", "The café closes.\0\n\x1b[31mAt five\x1b[0m\0\0\0\0\0\0\x1a") == "The café closes.\nAt five"


@pytest.mark.parametrize("data", [bytes(range(256)) * 8, bytes(5000), b"\x7fELF\2\1\1" + bytes(50) + b"\3\0>\0\1"])
def test_binary_files_are_skipped(data):
    with pytest.raises(Skipped, match="binary"):
        text_of("a.txt", data)


def test_markdown_has_heading_paths_and_lines():
    text = (
        "---\ntitle: My lease\n---\n# Lease\n\n## Rent\nDue monthly.\n```\n# code\n```\n\nNotice\n------\nTwo months.\n"
    )
    sections = sections_of("a.md", text)
    assert [(section.locator.line, section.locator.headings) for section in sections] == [
        (1, ()),
        (4, ("Lease", "Rent")),
        (12, ("Lease", "Notice")),
    ]
    assert "\n".join(section.text for section in sections) == text
    assert sections[1].title == "My lease"


@given(st.lists(st.sampled_from(["# A", "## B", "text", "", "```", "---", "===", "> # q", "    code"]), max_size=12))
def test_markdown_sections_lie_on_the_lines_that_they_claim(lines):
    sections = sections_of("a.md", "\n".join(lines))
    for section in sections:
        own = section.text.split("\n")
        assert lines[section.locator.line - 1 :][: len(own)] == own
    assert " ".join(section.text for section in sections).split() == " ".join(lines).split()


def test_a_markdown_table_is_worded_on_its_own_lines():
    text = "Fees:\n\n| Item | Cost |\n|---|--:|\n| **Tea**<br>Rye | 3 \\| 4 |\n\n```\n|a|b|\n|-|-|\n```\n"
    assert text_of("a.md", text) == "Fees:\n\nItem | Cost\n\nItem: Tea; Rye | Cost: 3 | 4\n\n```\n|a|b|\n|-|-|\n```\n"


def test_long_markdown_reads_the_same_in_pieces(monkeypatch):
    part = "# Part {0}\n\nText\n```\n# code\n\n```\n![](data:image/png;base64,{1})\n\n|a|b|\n|-|-|\n"
    text = "".join(part.format(n, "A" * 50 * n) + "|x|1|\n" * n * n + "\n" for n in range(1, 14))
    whole = [(section.text, section.locator) for section in sections_of("a.md", text)]
    monkeypatch.setattr(txt, "_PIECE_CHARACTERS", 90)
    assert [(section.text, section.locator) for section in sections_of("a.md", text)] == whole
    assert len(whole) == 13 and whole[-1][0].count("a: x | b: 1") == 169 and "AAA" not in whole[-1][0]


@pytest.mark.parametrize("indent", [None, 1])
def test_large_json_reads_the_same_when_it_is_walked(monkeypatch, indent):
    staff = [{"name": f"Zoë {number}", "pay": number} for number in range(50)]
    data = json.dumps({"shop": {"name": "x" * 500, "staff": staff}, "open": True}, indent=indent)
    whole = text_of("a.json", data)
    monkeypatch.setattr(json_text, "WHOLE_BYTES", 200)
    assert text_of("a.json", data).split() == whole.split()
    assert "\nshop.staff.name: Zoë 49 | shop.staff.pay: 49\n" in whole
    assert text_of("a.json", data[:-9] + " broken end").endswith("broken end")


def test_nuls_part_words():
    assert text_of("a.log", b"service started\0\0backup finished\0\n") == "service started backup finished\n"


def test_html_keeps_prose_and_drops_furniture():
    page = """<title>Shop</title><style>p{}</style><script>var a = "<p>code</p>"</script><script src="x"/>
    <nav><a href=/>Home</a></nav><div><a href=/a>About</a> | <a href=/b>Blog</a></div><p hidden>secret</p>
    <main><h1>Hours</h1><p>Open <b>dai</b>ly,\n <a href=x>nine</a> to&nbsp;five &amp; later<br>Closed in May
    <h2>Prices</h2><table><tr><th>Item<th>Price<tr><td><p>Tea</p><td>3</table><pre>a\n  b</pre></main></html><p>Bye"""
    hours, prices = sections_of("a.HTM", page)
    assert (hours.title, hours.text) == ("Shop", "Hours\n\nOpen daily, nine to five & later\nClosed in May")
    assert prices.locator.headings == ("Hours", "Prices")
    assert prices.text == "Prices\n\nItem | Price\nItem: Tea | Price: 3\n\na\n  b\n\nBye"


def test_html_with_thousands_of_unclosed_tags_is_read_to_its_end():
    assert text_of("a.html", "<font>word " * 5000 + "last").split() == ["word"] * 5000 + ["last"]


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("koi8-r", "koi8-r"), ("windows-1251", "utf-8"), ("utf-8", "cp1251"), ("nonsense", "utf-16")],
)
def test_html_survives_a_wrong_declaration(declared, encoding):
    line = RUSSIAN.replace("\n", " ")
    assert text_of("a.html", f'<meta charset="{declared}"><p>{line}'.encode(encoding)) == line


RECORDS = [{"_id": "a", "title": "Café", "text": "Open\u2028late", "tags": ["x", 1.50]}, {"id": 7, "body": {"k": True}}]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
        "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-16"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "// exported\n" + ",\n".join(json.dumps(record)[:-1] + ",}" for record in RECORDS),
        json.dumps(RECORDS, indent=1),
    ],
)
def test_json_lines(data):
    assert [(section.locator.id, section.title, section.text) for section in sections_of("a.jsonl", data)] == [
        ("a", "Café", "Café\nOpen\u2028late\ntags: x, 1.5"),
        ("7", "", "body.k: true"),
    ]


def test_a_broken_record_is_kept_as_text():
    sections = sections_of("a.jsonl", '{"text": "one"}\n{"text": "tw\n{"text": "three \\ud800"}')
    assert [section.text for section in sections] == ["one", '{"text": "tw', "three \ufffd"]
    assert sections[1].locator == Locator(part="line 2")


def test_json_is_flattened_with_its_numbers_as_written():
    data = (
        '{"shop": "Caf\\u00e9 // Bar", /* pay */ "staff": [{"name": "Zoë", "pay": 12.50}, {"name": "Al"},], "x": null}'
    )
    assert text_of("a.json", data) == "shop: Café // Bar\n\nstaff.name: Zoë\nstaff.pay: 12.50\n\nstaff.name: Al"


@pytest.mark.parametrize(
    "data", ['{"cut": "short', "/* unclosed", "[" * 100_000 + "]" * 100_000], ids=["cut", "comment", "deep"]
)
def test_json_that_cannot_be_parsed_is_still_text(data):
    assert text_of("a.json", data) == data


def test_notebooks_give_cells_and_text_output():
    outputs = [
        {"text": ["3\n"]},
        {"data": {"image/png": "AAAA", "text/plain": "<Figure>"}},
        {"ename": "E", "evalue": "v"},
    ]
    cells = [{"cell_type": "markdown", "source": ["# Sums\n", "Easy"]}, {"source": "print(1 + 2)", "outputs": outputs}]
    _, code = sections_of("a.ipynb", json.dumps({"cells": cells}))
    assert (code.text, code.locator) == ("print(1 + 2)\n\n3\n\nE: v", Locator(headings=("Sums",), part="cell 2"))


@pytest.mark.parametrize(("name", "compress"), [("a.jsonl.gz", gzip.compress), ("a.JSONL.BZ2", bz2.compress)])
def test_compressed_files_are_read_as_what_they_hold(name, compress):
    assert sections_of(name, compress(b'{"_id": "a", "text": "b"}'))[0].locator.id == "a"


def test_compression_has_limits(monkeypatch):
    data = b"text"
    for _ in range(limits.NESTING + 1):
        data = gzip.compress(data)
    with pytest.raises(Unreadable, match="nested more than"):
        text_of("a.txt" + ".gz" * (limits.NESTING + 1), data)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10_000)
    with pytest.raises(Unreadable, match="limit of 10 KB"):
        text_of("a.txt.gz", gzip.compress(b"a" * 10_001))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Date,Payee,Amount\n" + "2024-01-02,TESCO STORES,£12.00\n" * 40, "cp1252"),
        *((text, "cp1252") for text in ("Area 20 m² ± 1", "Name,Fee\nHélène Lefèvre,€20", "Amount (£)")),
        ("Łódź, 20°C. Opłata za mieszkanie wynosi pięćset złotych.", "cp1250"),
        ("Договор заключён в 2024 г.5 числа вносится плата за квартиру (500 г) ежемесячно.", "cp866"),
    ],
)
def test_signs_are_not_taken_for_another_alphabets_letters(text, encoding):
    assert text_of("a.txt", text.encode(encoding)).strip() == text.strip()
