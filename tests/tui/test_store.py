import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import Answer, Citation, Hit, InputError, StorageError
from edge_rag.cli import main
from edge_rag.tui.conversation import Conversation, Sentence, Source, Step, Turn, finished_turn
from edge_rag.tui.store import FORMAT_VERSION, Store
from tests.support.chat_app import save_conversation

TURN = Turn(
    "Where is the key?",
    "Under the geranium. It is brass.",
    "answered",
    [Source("/notes/house.txt", "line 3", 10, 60, "0123")],
    [Sentence(0, 19, 0, 4, 30), Sentence(20, 32)],
    [Step("key", ["/notes/house.txt"])],
    ["A notice."],
)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "data" / "conversations.db", lambda: tmp_path / "library.db")


def test_reading_creates_nothing_and_writing_is_private(store):
    assert (store.summaries(), store.questions(5), store.preference("theme")) == ([], [], None)
    store.save(Conversation(title="No turns yet"))
    assert not store.path.parent.exists()
    store.save(Conversation(), TURN)
    assert os.name != "posix" or store.path.stat().st_mode & 0o777 == 0o600


@settings(max_examples=15)
@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\0'\"\udc80")))
def test_any_text_comes_back_as_it_was(store, text):
    saved, turn = Conversation(title=text, pin=text, filters=[text]), Turn(text, text, "stopped", [], [], [], [text])
    store.save(saved, TURN, turn)
    loaded = store.load(saved.id)
    assert (loaded.title, loaded.pin, loaded.filters, loaded.turns) == (text, text, [text], [TURN, turn])
    assert store.questions(2) == [TURN.question, text]


def test_each_library_lists_its_own_the_latest_first(store, tmp_path):
    first, second = Conversation(title="first"), Conversation(title="second")
    for conversation in (first, second, first):
        store.save(conversation, TURN)
    Store(store.path, lambda: tmp_path / "other.db").save(Conversation(title="other"), TURN)
    assert [(each.title, each.turns) for each in store.summaries()] == [("first", 2), ("second", 1)]


def test_what_is_deleted_or_erased_leaves_no_bytes(store):
    kept, gone = Conversation(), Conversation(title="zebra")
    for _ in range(20):
        store.save(kept, TURN, Turn("Other?", "Unrelated.", sources=[Source("/notes/car.txt", "", 0, 1, "")]))
        store.save(gone, Turn("zebra?", "zebra " * 900))
    store.delete(gone.id)
    assert store.count_answers(lambda turn: "/notes/house.txt" in turn.paths) == 20
    store.erase_answers(lambda turn: "/notes/house.txt" in turn.paths)
    everything = b"".join(file.read_bytes() for file in store.path.parent.iterdir())
    assert [word for word in (b"zebra", b"geranium", b"house.txt", b"Unrelated") if word in everything] == [
        b"Unrelated"
    ]
    assert [(turn.question, turn.outcome) for turn in store.load(kept.id).turns[:2]] == [
        (TURN.question, "erased"),
        ("Other?", "answered"),
    ]
    gone.is_deleted = True
    store.save(gone, TURN)  # an answer that was on its way
    with pytest.raises(StorageError, match="deleted"):
        store.load(gone.id)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (f"PRAGMA user_version = {FORMAT_VERSION + 1}", "newer edge-rag. Upgrade"),
        ("PRAGMA application_id = 7", "not a file of conversations"),
        (None, "damaged"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_and_left_alone(store, change, complaint):
    store.save(Conversation(), TURN)
    if change:
        with closing(sqlite3.connect(store.path)) as db:
            db.execute(change)
    else:
        store.path.write_bytes(b"not SQLite" * 500)
    before = store.path.read_bytes()
    for use in (store.summaries, lambda: store.save(Conversation(), TURN)):
        with pytest.raises(StorageError, match=complaint):
            use()
    assert store.path.read_bytes() == before


def test_a_conversation_stays_with_its_library_when_the_setting_changes(store, tmp_path):
    running = Store(store.path, iter([tmp_path / "library.db", tmp_path / "other.db"]).__next__)
    running.save(conversation := Conversation(), TURN)
    running.save(conversation, TURN)
    assert [each.turns for each in store.summaries()] == [2]


def test_a_fault_in_the_settings_is_not_blamed_on_the_conversations(store):
    def unsettled():
        raise InputError("settings.toml has a mistake.")

    store.save(Conversation(), TURN)
    with pytest.raises(InputError, match="settings"):
        Store(store.path, unsettled).summaries()


@pytest.mark.parametrize("cited", [[], [0], [9, 12]])
def test_a_turn_with_many_sources_stays_tied_to_each_of_their_files(cited):
    hits = tuple(Hit(path, None, None, "Text.", 0.0) for path in ("a.txt", "b.txt") for _ in range(8))
    citations = tuple(Citation(0, 1, True, source) for source in cited)
    turn = finished_turn("Summarize a.txt and b.txt", Answer("So.", None, "stop", (), hits, False, citations))
    assert turn.paths == {"a.txt", "b.txt"} and len(turn.sources) <= 3
    assert [turn.sources[each.source].path for each in turn.sentences] == [hits[source].path for source in cited]


def test_writers_share_a_new_file(store):
    conversations = [Conversation() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: (store.summaries(), store.save(each, TURN)), conversations * 3))
    assert [each.turns for each in store.summaries()] == [3] * 6


WRITER = """
import sys, pathlib
from edge_rag.tui.conversation import Conversation, Turn
from edge_rag.tui.store import Store
store, conversation = Store(pathlib.Path(sys.argv[1]), pathlib.Path), Conversation("id")
for number in range(10**6):
    store.save(conversation, Turn(str(number), "words " * 5000))
    print(number, flush=True)
"""


def test_a_kill_in_the_middle_of_saving_loses_no_saved_turn(store):
    command = [sys.executable, "-c", WRITER, store.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(25)]
        writer.kill()
        acknowledged += writer.stdout.readlines()
    questions = [turn.question for turn in store.load("id").turns]
    assert questions[: len(acknowledged)] == [line.decode().strip() for line in acknowledged]


def test_the_remove_command_says_that_saved_answers_stay(notes_library, notes, capsys):
    assert main(["remove", str(notes / "garden.txt")]) == 0 and "/remove" not in capsys.readouterr().err
    save_conversation("Key", TURN)
    assert main(["remove", str(notes / "boiler.txt")]) == 0 and "/remove" in capsys.readouterr().err
