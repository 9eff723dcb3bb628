"""A document on standard input."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager

import pytest

from edge_rag.cli import main, piped
from tests.support.documents import pdf, placed

KEY = b"The spare key is under the quokka statue.\n"


@pytest.fixture
def ask(random_model, capsys, monkeypatch, tmp_path):
    """Gives the status, the JSON and stderr. With no `data`, the pipe stays open and silent."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(piped, "PATIENCE_S", 0.05)

    @contextmanager
    def pipe(data):
        reading, writing = os.pipe()
        with open(reading) as source, open(writing, "wb") as sink:
            if data is not None:
                sink.write(data), sink.close()
            yield source

    def run(data, *arguments, question="Where is the spare key?", source=None):
        with source or pipe(data) as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            options = "--model", random_model, "--max-tokens", 2, "--json", "--insist"
            status = main(list(map(str, ("ask", question, *options, *arguments))))
        out, err = capsys.readouterr()
        assert list(scratch.iterdir()) == [] and str(scratch) not in out + err
        return status, json.loads(out or "{}"), err

    return run


def places(answer):
    return {(os.path.basename(source["path"]), source["page"]) for source in answer["sources"]}


def test_piped_text_is_answered_from_alone_and_nothing_of_it_is_kept(ask, notes_library, home):
    before = notes_library.read_bytes()
    for arguments in (), ("--pin", "-"):
        status, answer, _ = ask(KEY, *arguments)
        assert status == 0 and [(each["path"], each["text"]) for each in answer["sources"]] == [
            ("standard input", KEY.decode().strip())
        ]
    assert notes_library.read_bytes() == before
    assert [file for file in (home / "cache/kv").glob("*") if b"standard input" in file.read_bytes()] == []


def test_a_pdf_is_known_by_its_content_and_what_is_no_document_is_refused(ask):
    document = pdf(placed(72, 700, "Welcome to the flat."), placed(72, 700, KEY.decode().strip()))
    assert ("standard input", 2) in places(ask(document)[1])
    for data, arguments in (bytes(range(256)), ()), (b"", ("--docs", "-")):
        status, _, err = ask(data, *arguments)
        assert status == 1 and "Standard input cannot be read" in err
    assert ask(KEY, "--docs", "-", "--path", "*.txt")[0] == ask(KEY, "--docs", "-", question="-")[0] == 2


def test_a_script_that_hands_down_its_own_input_still_asks_the_library(ask, notes_library, tmp_path):
    def is_from_the_library(result):
        return result[0] == 0 and ("boiler.txt", None) in places(result[1])

    question = {"question": "Who serviced the boiler?"}
    assert is_from_the_library(silent := ask(None, **question)) and "gave nothing" in silent[2]
    assert is_from_the_library(empty := ask(b"", **question)) and "is empty" in empty[2]
    assert is_from_the_library(ask(KEY, "--path", "*.txt", **question))
    (questions := tmp_path / "questions").write_text("One?\nTwo?\n")
    loop = questions.open()
    os.lseek(loop.fileno(), 5, os.SEEK_SET)  # as `while read` leaves it
    assert is_from_the_library(ask(None, source=loop, **question))
    assert places(ask(None, source=questions.open())[1]) == {("standard input", None)}
