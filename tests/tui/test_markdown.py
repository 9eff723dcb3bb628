import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from textual.content import Content

from edge_rag.tui.markdown import Mark, markdown_lines
from edge_rag.tui.text import inert

PIECES = [
    "word ",
    "漢字",
    "🙂",
    "\n",
    "\n\n",
    "- ",
    "1. ",
    "> ",
    "# ",
    "**",
    "*",
    "`",
    "```",
    "|",
    "|-|-|\n",
    "\t",
    "\\",
]
PIECES += ["\x1b[2J", "\r", "\0", "[b]", "&#27;", "&#x202e;", "\u202e", "    ", "---"]


def drawn(source, width=40, marks=()):
    return [line.plain.rstrip() for line in markdown_lines(source, width, marks)]


def styled(lines, style):
    return [line.plain[span.start : span.end] for line in lines for span in line.spans if span.style == style]


def mark(source, sentence, label):
    return Mark(source.index(sentence), source.index(sentence) + len(sentence), "red", Content(label))


def test_blocks_are_laid_out():
    source = "# Plan\n\n1. Call **Ann** about the long lease\n   - today\n2. Sign\n\n> Soon\n\n```py\nx = 1\n```\n"
    source += "|Who|Days|\n|-|-|\n|漢字|3|"
    assert drawn(source, 24) == [
        *("Plan", "", "1. Call Ann about the", "   long lease", "   • today", "2. Sign", "", "▎ Soon", ""),
        *(" x = 1", "", "Who   Days", "────  ────", "漢字  3"),
    ]
    assert styled(markdown_lines(source, 24), "bold")[0] == "Ann"


@pytest.mark.parametrize(
    "text", ["[@click=app.quit]x[/]", "[here](file:///x) ![a](b)", "<b>x</b> <!-- y -->", "&#27; &amp;", "[a]: b"]
)
def test_markup_links_and_html_are_shown_as_written(text):
    [line] = markdown_lines(text, 60)
    assert (line.plain, line.spans) == (text, [])


def test_marks_land_on_their_sentences_through_markup():
    source = "- It is **three months.**\n- It is \\*two\\* `weeks`. It is three months.\n\n漢字です。"
    sentences = ["- It is **three months.**", "It is \\*two\\* `weeks`.", "漢字です。"]
    marks = [mark(source, sentence, f"[{number}]") for number, sentence in enumerate(sentences, 1)]
    assert drawn(source, 60, marks) == [
        *("• It is three months.[1]", "• It is *two* weeks.[2] It is three months.", "", "漢字です。[3]")
    ]
    assert (
        "".join(styled(markdown_lines(source, 60, marks), "red")) == "It is three months.It is *two* weeks.漢字です。"
    )


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.integers(30, 70), st.data())
def test_any_answer_fits_is_harmless_and_loses_no_word_or_label(source, width, data):
    end = data.draw(st.integers(0, len(source)))
    lines = markdown_lines(source, width, [Mark(0, end, "red", Content("§"))])
    text = "".join(line.plain for line in lines)
    assert all(line.cell_length <= width for line in lines)
    assert not [each for each in text if unicodedata.category(each) == "Cc" or each == "\u202e"]
    assert text.count("§") == 1
    if not re.search(r"```|\|", source):  # a fence's language and a row's extra cells are not drawn
        assert text.count("漢") == source.count("漢")


@given(st.text(st.characters()))
def test_inert_text_keeps_its_offsets_and_can_be_encoded(text):
    assert len(Content(inert(text)).plain) == len(text)
    assert not re.search(rb"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]", inert(text).encode())


@pytest.mark.parametrize(
    "source", ["*" * 3000 + "word" + "*" * 3000, "> " * 15 + "word", "- " * 9 + "```\nword"], ids=len
)
def test_a_model_that_loops_does_not_break_the_drawing(source):
    assert "w" in "".join(drawn(source, 12))
