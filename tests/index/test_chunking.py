import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.index import Locator, Section
from edge_rag.index.chunking import cut
from tests.index.stand_in import VOCABULARY, BagOfWords, document, prose


def chunks_of(text, embedder, title="", locator=Locator()):  # noqa: B008
    found = cut(document("a.txt", text, [Section(0, len(text), locator)], title), embedder, embedder.window)
    return [(chunk, text[chunk.start : chunk.end]) for chunk in found]


def assert_whole_and_within_window(text, title, embedder):
    chunks = chunks_of(text, embedder, title)
    assert "".join("".join(piece.split()) for _, piece in chunks) == "".join(text.split())
    for chunk, piece in chunks:
        assert piece == piece.strip() != ""
        assert len(embedder.token_starts(chunk.reading(title, piece))) <= embedder.window
        assert len(piece) <= 8 * embedder.window


PIECES = st.sampled_from(
    ["word ", "End. ", "\n", "\n\n", ", ", "x" * 90, "漢字。", "ภาษาไทย", "a.b/c", "\0", "\x1c", "é", " " * 400]
)


@given(st.lists(st.tuples(PIECES | st.text(max_size=5), st.integers(1, 60)), max_size=12), st.text(max_size=80))
def test_any_text_is_kept_whole_and_fits(runs, title):
    assert_whole_and_within_window("".join(piece * count for piece, count in runs), title, BagOfWords(window=16))


@pytest.mark.parametrize(
    "unit",
    [
        "The cat sat down. ",
        "unbelievably",
        "ภาษาไทย",
        "漢字",
        "aGVsbG8+d29ybGQ/",
        "1,2;",
        "한국어 ",
        "[SEP]",
        "😀",
        "ﷺ",
    ],
)
def test_real_tokens_fit_the_real_window(real_embedder, unit):
    assert_whole_and_within_window(unit * (3000 // len(unit)), "A very long title " * 40, real_embedder)


def test_cuts_fall_between_paragraphs(embedder):
    text = prose(1, 20)
    assert [piece for _, piece in chunks_of(text, embedder)] == text.split("\n\n")


@pytest.mark.parametrize("separator", [" ", "\n", ". A"])
def test_an_edit_changes_only_nearby_chunks(embedder, separator):
    words = random.Random(0).choices(VOCABULARY, k=6000)
    before = {piece for _, piece in chunks_of(separator.join(words), embedder)}
    after = [piece for _, piece in chunks_of(separator.join(["some", "new", "words", *words]), embedder)]
    assert len(before) > 150
    assert sum(piece not in before for piece in after) <= 8


def test_one_long_line_is_tokenized_a_bounded_number_of_times(embedder):
    read = []
    token_starts = embedder.token_starts
    embedder.token_starts = lambda text: read.append(len(text)) or token_starts(text)
    text = "ab,c" * 50_000
    chunks_of(text, embedder)
    assert sum(read) < 3 * len(text)
    assert max(read) < 3000


def test_rows_and_lines_are_narrowed_to_each_chunk(embedder):
    text = "\n".join(f"row {number} of the table" for number in range(5, 105))
    for chunk, piece in chunks_of(text, embedder, locator=Locator(sheet="Costs", row=5, line=15)):
        locator, words = chunk.locator(piece), piece.split()
        assert (locator.row, locator.last_row) == (int(words[1]), int(words[-4]))
        assert (locator.sheet, locator.line, locator.last_line) == ("Costs", locator.row + 10, locator.last_row + 10)


def test_title_and_headings_are_read_once_with_each_chunk(embedder):
    text = f"## Fees\n{prose(1, 2)}"
    chunks = chunks_of(text, embedder, "Lease", Locator(headings=("Lease", "Fees")))
    readings = [chunk.reading("Lease", piece) for chunk, piece in chunks]
    assert readings[0].startswith("Lease\n## Fees\n")
    assert readings[-1].startswith("Lease > Fees\n")
