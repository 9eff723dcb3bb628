"""Pinned documents and the KV store, through the public API and the commands."""

import json
import threading
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Chat, ContextError, InputError, Library, Model, stored_kv
from edge_rag.answering import prompt
from edge_rag.models import restore_adapters
from edge_rag.models.opening import open_model
from edge_rag.runtime import Options
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.store import MOST_PROVISIONAL, KvStore
from tests.support.app_fixtures import NOTES, REAL_MODEL
from tests.support.kv_models import write_adapter
from tests.support.small_gguf import TRAINING_TEXT, write_small_qwen3


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "lease [1].txt"
    path.write_text(TRAINING_TEXT, "utf-8")
    return path


@pytest.fixture
def library(notes_library):
    with Library() as opened:
        yield opened


@pytest.fixture
def chat(library, random_model):
    """Each call stands for a new process."""
    return lambda history=(), **options: Chat(
        library, Model(random_model, threads=1, max_tokens=6, **options), history=history
    )


def entries():
    return [entry.header for entry in KvStore(stored_kv.folder()).entries()]


def test_a_prompt_is_restored_by_the_next_model_unless_the_store_is_off(random_model):
    def generate(**options):
        return Model(random_model, max_tokens=4, **options).generate(TRAINING_TEXT)

    plain = generate(kv_store=False)
    assert not stored_kv.folder().exists()
    assert generate().stats.restored_tokens == 0
    restored = generate()
    assert (restored.text, restored.stats.restored_tokens) == (plain.text, plain.stats.prompt_tokens - 1)
    assert generate(kv_store=False).stats.restored_tokens == 0


@pytest.mark.parametrize("keep", [None, 0.25])
def test_a_pinned_file_is_read_once_until_it_is_edited(chat, file, keep):
    first = chat()
    pin = first.pin(file, keep=keep)
    assert (pin.held, pin.restored, pin.kept) == (True, False, pytest.approx(keep or 1, abs=0.01))
    assert ["no RestoreKV adapter" in notice for notice in pin.notices] == [True] * bool(keep)
    answer = first.ask("Summarize it.")
    assert answer.stats.restored_tokens == pin.tokens
    assert {source.path for source in answer.sources} == {str(file)}

    second = chat()
    again = second.pin(file)  # in whatever form it was stored
    assert (again.restored, again.kept, again.bytes) == (True, pin.kept, pin.bytes)
    assert second.ask("Summarize it.").text == answer.text

    file.write_text(TRAINING_TEXT + "The boiler was replaced in May.", "utf-8")
    assert "has changed" in second.ask("And the boiler?").notices[0]
    assert second.pinned.tokens > pin.tokens
    assert [header.tokens for header in entries() if header.pinned] == [second.pinned.tokens]


def test_separate_questions_store_no_passages_and_a_conversation_stores_its_turns(chat):
    questions = ["Who serviced the boiler?", "When are the tomatoes watered?", "How long is the notice period?"] * 2
    restored = [chat().ask(question, insist=True).stats.restored_tokens for question in questions]
    [system] = entries()
    assert restored[1:] == [system.tokens] * 5  # the first follows the trial of the model's judgement

    talk = chat()
    for question in questions[:3]:
        talk.ask(question, insist=True)
    resumed, fresh = (chat(talk.history, kv_store=on).ask(questions[0], insist=True) for on in (True, False))
    assert resumed.text == fresh.text
    assert (
        resumed.stats.restored_tokens == sorted(each.tokens for each in entries())[-2]
    )  # all but the latest turn, which no prompt had held as history
    assert len(entries()) == 4 and sum(each.tokens - each.start for each in entries()) < resumed.stats.prompt_tokens


def test_only_the_latest_first_turns_about_a_pin_are_kept_and_a_conversation_outlasts_them(chat, file):
    def pinned(history=()):
        talk = chat(history)
        talk.pin(file)
        return talk

    long = pinned()
    asked = [long.ask(question).stats.prompt_tokens for question in ("When is rent due?", "And the deposit?")]
    for number in range(8):
        first = (latest := pinned()).ask(f"{number}: what does the lease say about item {number}?")
    assert len(entries()) == 2 + MOST_PROVISIONAL
    assert pinned(latest.history).ask("Why?").stats.restored_tokens >= first.stats.prompt_tokens - 8
    assert pinned(long.history).ask("Why?").stats.restored_tokens >= asked[-1] - 8


def test_chats_that_share_a_model_keep_their_own_pins_even_with_no_store(random_model, library, file):
    pinned = Chat(library, model := Model(random_model, threads=1, max_tokens=6, kv_store=False))
    Chat(library, model).ask("Who serviced the boiler?")  # the trial of its judgement comes once
    pinned.pin(file, keep=0.3)
    expected = pinned.ask("When is rent due?").text
    pinned.clear()
    assert Chat(library, model).ask("Who serviced the boiler?").stats.restored_tokens == 0
    cancel = threading.Event()
    assert pinned.ask("Rent?", cancel=cancel, progress=lambda _: cancel.set()).stop_reason == "cancelled"
    pinned.prefill()
    assert pinned.ask("When is rent due?").text == expected
    pinned.unpin()
    assert pinned.pinned is None and "boiler" in pinned.ask("Who serviced the boiler?").sources[0].text


def test_a_pinned_chat_waits_for_no_writer_cites_no_small_talk_and_says_what_it_ignores(chat, library, notes, file):
    library.ingest(file)
    talk = chat()
    with Library() as other, other._writing(None):
        talk.pin(file, progress=lambda event: event.stage == "wait" and pytest.fail("it waited"))
    assert talk.ask("Thanks").citations == ()
    talk.paths = [notes]
    sources, deep = talk.ask("When is rent due?", deep=True).notices[:2]
    assert "chosen sources" in sources and "no deep search" in deep


def test_a_document_longer_than_the_context_is_compressed_and_a_long_conversation_never_overflows(chat, file):
    file.write_text(TRAINING_TEXT * 3, "utf-8")
    talk = chat(context=400)
    pin = talk.pin(file, keep=0.9)
    assert pin.tokens > 400 and "Raise --context" in pin.notices[0]
    answers = [talk.ask(f"Rent {turn}?") for turn in range(14)]
    assert {answer.stop_reason for answer in answers} <= {"length", "stop"}
    assert min(answer.stats.restored_tokens for answer in answers) >= pin.tokens
    assert "earlier turns did not fit" in answers[-1].notices[0]
    with pytest.raises(ContextError, match="lower --kv-keep"):
        talk.ask(TRAINING_TEXT * 2)


def test_spare_memory_holds_a_document_whole_if_no_context_was_named(chat, file):
    file.write_text(TRAINING_TEXT * 30, "utf-8")
    talk = chat()
    pin = talk.pin(file)
    assert pin.kept == 1 and 4096 < pin.tokens < 7168
    assert talk.ask("Rent?").stats.restored_tokens == pin.tokens


def test_a_document_longer_than_the_positions_falls_back_to_retrieval(library, tmp_path, file):
    file.write_text(TRAINING_TEXT * 4, "utf-8")
    talk = Chat(library, Model(write_small_qwen3(tmp_path / "short.gguf", context=512), max_tokens=4))
    pin = talk.pin(file)
    assert not pin.held and "passages" in pin.notices[0]
    assert {source.path for source in talk.ask("Who serviced the boiler?", insist=True).sources} == {str(file)}


@given(st.integers(0, 200), st.integers(0, 60))
def test_turns_are_left_out_in_strides_so_that_the_rest_stay_a_prefix(length, room):
    history = [(str(turn), "") for turn in range(length)]
    kept = [prompt.latest_turns(history[:end], lambda turns: len(turns) <= room) for end in range(length + 1)]
    assert all(turns == history[end - len(turns) : end] for end, turns in enumerate(kept))
    assert all(min(end, room) / 2 <= len(turns) <= room for end, turns in enumerate(kept))
    assert sum(after[:-1] != before for before, after in pairwise(kept)) <= 4 * length / max(room, 1)


@pytest.mark.parametrize("how", ["remove", "delete and ingest"])
def test_entries_go_with_the_document_that_they_were_made_from(chat, library, file, how):
    talk = chat()
    talk.ask("Who serviced the boiler?")
    [unrelated] = entries()
    talk.pin(file)
    talk.ask("When is rent due?")
    talk.unpin()
    talk.ask("When are the tomatoes watered?")  # its history quotes the file
    chat([("Rent?", "On the first.")]).ask("When are the tomatoes watered?")
    assert len(entries()) == 5
    if how == "remove":
        library.remove(file)
    else:
        file.unlink()
        library.ingest(file.parent)
    assert entries() == [unrelated]


def test_the_users_adapter_is_applied_only_where_it_helps(chat, random_model, file):
    checkpoint = open_checkpoint(random_model)
    folder = restore_adapters.own_folder() / "RestoreKV-small"
    write_adapter(folder, checkpoint, most_kept=0.2)
    talk = chat()
    assert (talk.pin(file, keep=0.2).adapter, talk.pinned.notices) == (str(folder), ())
    for options in ({"keep": 0.4}, {"keep": 0.2, "scorer": "keys"}):
        assert talk.pin(file, **options).adapter is None and "Eviction ran alone" in talk.pinned.notices[0]
    write_adapter(folder, checkpoint, size=0.2, most_kept=0.2)
    assert not chat().pin(file, keep=0.2).restored
    file.write_text(TRAINING_TEXT * 8, "utf-8")
    assert chat(context=400).pin(file).adapter == str(folder)  # the memory chose the share


def test_a_published_adapter_comes_with_its_model(mock_hub, random_model, tmp_path):
    write_adapter(tmp_path, open_checkpoint(random_model))
    files = {name: (tmp_path / name).read_bytes() for name in (adapter.CONFIG, adapter.WEIGHTS, adapter.EMBEDDINGS)}
    mock_hub.repositories["Qwen/Qwen3-8B-GGUF"] = {"Qwen3-8B-Q4_K_M.gguf": random_model.read_bytes()}
    mock_hub.repositories["higokri/RestoreKV-Qwen3-8B_plus"] = files
    events = []
    setup = open_model(Options("Qwen/Qwen3-8B-GGUF", progress=events.append))
    assert [each.scorers for each in setup.adapters()] == [["kvzip+"]]
    assert sum("without the adapter" in event.message for event in events) == 1  # the hub lacks the other


def test_what_cannot_be_pinned_is_refused_and_the_old_pin_stays(chat, file, tmp_path):
    talk = chat()
    pin = talk.pin(file)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    for path, options, complaint in (
        (tmp_path / "missing.txt", {}, "does not exist"),
        (tmp_path, {}, "is a folder"),
        (tmp_path / "empty.txt", {}, "no text"),
        (tmp_path / "broken.pdf", {}, "broken.pdf"),
        (file, {"keep": 0}, "keep must be"),
        (file, {"keep": float("nan")}, "keep must be"),
        (file, {"scorer": "best"}, "scorer must be"),
    ):
        with pytest.raises(InputError, match=complaint):
            talk.pin(path, **options)
    assert talk.pinned == pin


def test_the_commands_pin_ask_list_and_clear(run_command, random_model, file):
    def result(*arguments):
        done = run_command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    model = ("--model", random_model, "--max-tokens", 3)
    pin = result("pin", file, "--kv-keep", "20%", *model)
    assert result("ask", "Rent?", "--pin", file, *model)["stats"]["restored_tokens"] == pin["tokens"]
    listed = result("cache")["entries"]
    assert sorted((entry["kind"], entry["sources"]) for entry in listed) == [
        ("pinned", [str(file)]),
        ("prompt", [str(file)]),
    ]
    assert result("cache", "clear")["removed"] == 2 and not entries()
    for usage in (("pin", file, "--kv-keep", "20"), ("ask", "Rent?", "--kv-keep", "0.2")):
        assert run_command(*usage).returncode == 2


@pytest.mark.slow
def test_a_real_model_recalls_from_a_fifth_of_its_cache_with_the_shipped_adapter(library, tmp_path):
    file = tmp_path / "handbook.txt"
    file.write_text(f"{TRAINING_TEXT}\nThe garage access code is 7391.\n{''.join(NOTES.values())}", "utf-8")
    talk = Chat(library, Model(REAL_MODEL, max_tokens=16))
    assert talk.pin(file, keep=0.2).adapter == str(adapter.SHIPPED / "RestoreKV-SmolLM2-135M-Instruct")
    answer = talk.ask("What is the garage access code?")
    assert "7391" in answer.text and answer.citations[0].supported
