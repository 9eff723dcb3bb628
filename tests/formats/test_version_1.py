"""Files of the first release, built from fixed SQL. Every later release must open, search and extend them."""

import itertools
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edge_rag import Chat, Library, LibraryError, Model, StorageError, index
from edge_rag.tui.conversation import Sentence, Step, digest_of, finished_turn
from edge_rag.tui.store import Store
from tests.support.ingesting import die_at_statement, held

NOTICE = "The tenant must give three months of notice."


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return path


def fixed(name):
    return Path(__file__).with_name(name).read_text("utf-8")


@pytest.fixture
def library(tmp_path):
    with Library(run_sql(tmp_path / "library.db", fixed("library-1.sql"))) as opened:
        yield opened


@pytest.fixture
def conversations(library, tmp_path):
    """They name their library by its path, which is all that is changed."""
    script = fixed("conversations-1.sql").replace('"/notes/library.db"', json.dumps(str(library.path.resolve())))
    return Store(run_sql(tmp_path / "conversations.db", script), lambda: library.path)


def test_a_library_opens(library):
    status = library.status()
    assert (status.documents, status.chunks, status.index) == (4, 6, "graph")
    assert [(note.path, note.reason) for note in status.failed] == [("/notes/locked.pdf", "it needs a password")]
    assert library.text("/notes/lease.pdf") == f"{NOTICE}\n\nRent is 950 euros, due on the first day of each month."
    assert library.check() == []


@pytest.mark.parametrize(
    ("query", "mode", "location"),
    [
        ("euro", "keyword", "page 2, Rent"),
        ("XK42", "keyword", "sheet Parts, row 2"),
        ("図書館", "keyword", "record ja"),
        ("boats passing near shore", "vector", "record ships"),
        # No word matches, and nothing is embedded again, so the stored codes alone rank these.
        ("boats passing near shore", "hybrid", "record ships"),
        ("irrigating vegetables", "hybrid", "lines 3-4, Garden > Chores"),
        ("cost per apartment", "hybrid", "page 2, Rent"),
    ],
)
def test_a_library_is_searched(library, query, mode, location):
    assert library.search(query, 1, mode=mode)[0].location == location


def version_of(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_searching_changes_nothing_so_a_read_only_library_will_do(library, tmp_path):
    before = library.path.read_bytes()
    for path, mode in ((library.path, 0o400), (tmp_path, 0o500)):
        path.chmod(mode)
    try:
        assert library.search("euro", 1, mode="keyword")[0].date.startswith("2023-11-1")
        library.close()
    finally:
        tmp_path.chmod(0o700)
    assert library.path.read_bytes() == before and version_of(library.path) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_at_any_statement_of_the_migration_leaves_one_version_or_the_other(library, tmp_path):
    before, versions = held(library.path), []
    for statement in itertools.count(1):
        path = shutil.copy(library.path, tmp_path / f"{statement}.db")
        if not (child := os.fork()):
            try:
                die_at_statement(statement)
                with index.Store(path, None) as store:
                    store.remove(["/notes/garden.md"])
            finally:
                os._exit(0)
        was_killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        versions.append(version_of(path))
        with index.Store(path, None) as store:
            assert store.check() == [] and store.search("tenant", mode="keyword")[0].text == NOTICE
            assert store.remove(["/notes/garden.md"]) == (versions[-1] == 1)
        assert version_of(path) == 2
        assert held(path) == {name: kept for name, kept in before.items() if name != "/notes/garden.md"}
        if not was_killed:
            break
    assert versions == sorted(versions) and versions.count(1) > 20 and versions[-1] == 2


def test_a_library_is_extended(library, tmp_path):
    (tmp_path / "boiler.txt").write_text("The boiler was serviced in October.")
    assert library.ingest(tmp_path / "boiler.txt").added == 1
    assert library.search("central heating maintenance", 1)[0].path.endswith("boiler.txt")
    assert library.search("tenant", 1)[0].text == NOTICE
    assert library.check() == []


@pytest.mark.skipif(sys.platform == "win32", reason="its paths are not those of Windows")
def test_a_document_leaves_a_library_whole(library):
    assert library.remove("/notes/lease.pdf") == 1
    assert library.search("tenant euros", mode="keyword") == []
    assert library.check() == []


def test_conversations_open_and_still_cite_their_library(conversations, library):
    assert [(each.title, each.turns) for each in conversations.summaries()] == [("Garden", 1), ("Notice", 3)]
    assert conversations.preference("theme") == "light"
    assert conversations.load("1" * 32).pin == "/notes/garden.md"
    conversation = conversations.load("0" * 32)
    assert list(conversation.filters) == ["*.pdf"]
    assert [turn.outcome for turn in conversation.turns] == ["answered", "declined", "answered"]
    first = conversation.turns[0]
    assert first.sentences == [Sentence(0, 13, 0, 0, 44), Sentence(14, 26)]
    assert (first.trail, first.notices) == ([Step("notice", ["/notes/lease.pdf"])], ["A note."])
    (source,) = first.sources
    assert library.text(source.path)[source.start : source.end] == NOTICE and source.digest == digest_of(NOTICE)


def test_a_conversation_goes_on(conversations, library, random_model):
    conversation = conversations.load("0" * 32)
    intact = conversation.current_turns(
        library.files(), lambda source: source.says(library.text(source.path, source.start, source.end))
    )
    history = [(turn.question, turn.answer) for turn in intact]
    assert [answer for _, answer in history] == ["Three months. It is fixed.", "Three months."]
    with Model(random_model, max_tokens=3, threads=1) as model:
        answer = Chat(library, model, history=history, paths=conversation.filters).ask(question := "What is the rent?")
    conversations.save(conversation, finished_turn(question, answer))
    *earlier, last = conversations.load("0" * 32).turns
    assert earlier == conversation.turns
    assert (last.question, last.answer, last.sources[0].location) == (question, answer.text, "page 2, Rent")


def test_newer_files_are_refused_and_left_alone(conversations, library):
    for path, use, fault in (
        (conversations.path, conversations.summaries, StorageError),
        (library.path, library.status, LibraryError),
    ):
        before = run_sql(path, "PRAGMA user_version = 1000").read_bytes()
        with pytest.raises(fault, match="Upgrade"):
            use()
        assert path.read_bytes() == before
