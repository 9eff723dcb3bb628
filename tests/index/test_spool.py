import os
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from edge_rag.index import Locator, Section, spool
from edge_rag.index.spool import Scratch, Spool, SpooledText
from tests.index.stand_in import document, prose


@given(st.lists(st.text(max_size=30)), st.lists(st.slices(200)))
def test_a_spooled_text_is_sliced_as_a_string_is(monkeypatch, pieces, spans):
    monkeypatch.setattr(spool, "_PIECE_CHARACTERS", 7)
    spooled, whole = SpooledText(Scratch()), ""
    for piece in pieces:
        spooled.append(piece)
        whole += piece
        assert (len(spooled), spooled[-9:]) == (len(whole), whole[-9:])
    for span in spans:
        assert spooled[span.start : span.stop] == whole[span.start : span.stop]


def test_a_large_spool_can_be_read_twice_and_shows_no_file(tmp_path):
    items = [os.urandom(200) for _ in range(5000)]
    spooled = Spool(Scratch(tmp_path))
    spooled.extend(items)
    assert list(spooled) == list(spooled) == items and len(spooled) == 5000
    assert os.name == "nt" or list(tmp_path.iterdir()) == []


class Watched(str):
    longest = 0

    def __getitem__(self, span):
        piece = str.__getitem__(self, span)
        Watched.longest = max(Watched.longest, len(piece))
        return piece


def test_a_long_text_is_only_ever_taken_in_small_spans(store):
    text = prose(1, 1500)
    store.add(replace(document("a.txt", text, [Section(0, len(text), Locator(line=1))]), text=Watched(text)))
    assert 0 < Watched.longest < 70_000 < len(text) / 4
    assert store.text("a.txt") == text and store.text("a.txt", 59_000, 130_000) == text[59_000:130_000]
    assert store.passages("a.txt")[-1].locator.line == text.count("\n") + 1
