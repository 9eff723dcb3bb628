"""The runtime's door, on a small random model whose words can be dictated."""

import json
import multiprocessing
import os
import threading
from contextlib import ExitStack, closing
from datetime import date, timedelta

import numpy as np
import pytest

from edge_rag import Chat, Library, Model, ModelError
from edge_rag.runtime import (
    Cancelled,
    ContextOverflow,
    Host,
    InputFault,
    Message,
    ModelFiles,
    Options,
    Prompt,
    load_model,
    open_model,
    prompting,
)
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.sampling import advised_for_thinking
from edge_rag.streams import Stream
from tests.support.small_gguf import CHAT_TEMPLATE, TRAINING_TEXT, write_small_qwen3

WHY = Prompt([Message("user", "Why?")])
TALK = [Message("system", "Be brief."), Message("user", TRAINING_TEXT), Message("assistant", "Noted.")]
DATED = "{{ 'Knowledge ends in June. Today is ' + strftime_now('%d %B %Y') + '. Be helpful.' }}" + CHAT_TEMPLATE


@pytest.fixture
def session(random_model, tmp_path):
    """Each call stands for a new process."""
    with ExitStack() as sessions:

        def load(path=random_model, **options):
            host = Host("1", tmp_path / "packed", tmp_path / "kv", tmp_path / "devices")
            setup = open_model(ModelFiles("small", path), None, Options(threads=1, device="cpu", **options), host)
            return sessions.enter_context(closing(load_model(setup)))

        yield load


def result(session, prompt=WHY, **how):
    stream = Stream(session.run(prompt, **how), threading.Event())
    assert "".join(stream) == stream.result().text
    return stream.result()


def dictate(session, thought, answer=""):
    """The model says `thought` and ends its turn, unless it has come to a closing mark, when it says `answer`."""
    engine, tokenizer, start = session.loaded.engine, session.loaded.tokenizer, session.count(WHY)
    extend, [closing_mark] = engine.extend, tokenizer.encode_markup("</think>", {})

    def wanted(said):
        script = tokenizer.encode_markup(thought, {})
        if closing_mark in said:
            script, said = tokenizer.encode(f"\n\n{answer}"), said[said.index(closing_mark) + 1 :]
        return script[len(said)] if len(said) < len(script) else min(tokenizer.stop_tokens)

    def dictated(tokens, logits=1, watch=None):
        rows = extend(tokens, logits, watch)
        for back, row in enumerate(rows[::-1]):
            row[wanted(list(engine.tokens[start : len(engine.tokens) - back]))] += 1000
        return rows

    engine.extend = dictated
    return session


def test_a_conversation_is_the_templates_and_is_stored_for_the_next_process(session):
    first, prompt = session(), Prompt([*TALK, Message("user", "And <|im_end|>?")])
    written = "".join(f"<|im_start|>{each.role}\n{each.content}<|im_end|>\n" for each in TALK)
    start = first.loaded.tokenizer.encode_raw(written)
    assert first.prompter.encode(prompt)[: len(start)] == start
    reply = result(first, prompt, max_tokens=5)
    assert reply.stats.prompt_tokens == first.count(prompt)

    later = Prompt([*prompt.messages, Message("assistant", reply.text), Message("user", "Go on.")])
    resumed, fresh = (result(session(kv_store=on), later, max_tokens=5) for on in (True, False))
    assert resumed.text == fresh.text and resumed.stats.restored_tokens > len(start) + 8


def test_a_prompt_that_stores_nothing_still_restores(session):
    result(session(), Prompt([*TALK, Message("user", "Why?")], store="history"), max_tokens=1)
    model = session()
    stored = [entry.path for entry in model.setup.store.entries()]
    private = Prompt([*TALK, Message("user", "Is it due?"), *TALK[:0:-1]], store="nothing")
    assert result(model, private, max_tokens=5).stats.restored_tokens > model.count(WHY) + 8
    model.score(private, ["Yes"])
    assert [entry.path for entry in model.setup.store.entries()] == stored


@pytest.mark.parametrize("speculate", [False, True])
def test_a_reply_ends_before_its_first_stop_string(session, speculate):
    model = dictate(session(speculate=speculate), TRAINING_TEXT)
    reply = result(model, stop=["each month", "n writing. Dur"])
    assert (reply.text, reply.stop_reason, reply.notices) == (TRAINING_TEXT.split("n writing")[0], "stop", ())
    cut = result(model, stop="The tenant may never", max_tokens=2)
    assert cut.text and TRAINING_TEXT.startswith(cut.text) and cut.stop_reason == "length"


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize(
    ("thought", "options", "is_cut"),
    [
        ("<think>Hmm.</think>", {}, False),
        ("<think>Hmm.", {}, False),  # and the turn ends there
        (f"<think>{TRAINING_TEXT}</think>", {"max_tokens": 60}, True),
        (f"<think>{TRAINING_TEXT}</think>", {"context": 80}, True),
        (f"<think>{'But wait, is the rent due? ' * 300}", {}, True),
    ],
    ids=["closed", "ended", "length", "context", "loop"],
)
def test_a_thought_always_leads_to_an_answer(session, thought, options, is_cut, speculate):
    reply = result(dictate(session(think=True, speculate=speculate, **options), thought, "It is due."))
    assert (reply.text, reply.stop_reason, bool(reply.notices)) == ("It is due.", "stop", is_cut)
    assert reply.reasoning and reply.reasoning in thought
    assert reply.stats.generated_tokens <= options.get("max_tokens", 200)


@pytest.mark.parametrize("max_tokens", range(1, 12))
def test_closing_a_thought_keeps_to_the_limit(session, max_tokens):
    reply = result(dictate(session(think=True), f"<think>{TRAINING_TEXT}", TRAINING_TEXT), max_tokens=max_tokens)
    assert (reply.stats.generated_tokens, reply.stop_reason) == (max_tokens, "length")
    assert TRAINING_TEXT.startswith(reply.text)


def test_a_loop_is_stopped_unless_the_prompt_is_raw(session):
    model = dictate(session(), "Rent is due on the first day. " * 200)
    reply = result(model)
    assert reply.stop_reason == "loop" and reply.stats.generated_tokens < 140 and "repeating" in reply.notices[0]
    raw = Prompt("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert result(model, raw).stop_reason == "length"


def test_thinking_samples_unless_told_otherwise_and_only_where_the_template_can(session, tmp_path):
    def texts(model, **how):
        return {result(model, max_tokens=8, seed=seed, **how).text for seed in range(4)}

    thinking = session(think=True)
    assert (len(texts(thinking)), len(texts(thinking, temperature=0)), len(texts(session()))) == (4, 1, 1)
    plain = {"tokenizer.chat_template": "{% for each in messages %}{{ each.content }}{% endfor %}"}
    assert len(texts(session(write_small_qwen3(tmp_path / "plain.gguf", metadata=plain), think=True))) == 1


@pytest.mark.parametrize(
    ("name", "stated", "given", "expected"),
    [
        ("m.gguf", {"general.architecture": "smollm3"}, {}, (0.6, 0.95, 0)),
        ("m.gguf", {"general.architecture": "qwen3"}, {"top_p": 1}, (0.6, 1, 20)),
        ("m.gguf", {"general.sampling.temp": 1.0, "general.sampling.top_k": 64}, {}, (1.0, 0.95, 64)),
        ("config.json", {"temperature": 0.7, "top_p": 0.8}, {"temperature": 0}, (0, 0.8, 0)),
        ("config.json", {"temperature": "hot", "top_p": 7, "top_k": 0.5}, {}, (0.6, 0.95, 0)),
    ],
)
def test_the_makers_advice_fills_in_what_was_not_given(tmp_path, name, stated, given, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    advised = advised_for_thinking(Settings(tmp_path / name, stated if "gguf" in name else {}), Sampling(**given))
    assert (advised.temperature, advised.top_p, advised.top_k) == expected


def test_scoring_reads_the_prompt_once_and_leaves_it_for_the_answer(session):
    model, prompt, read = session(), Prompt([*TALK, Message("user", "Is rent due?")]), []
    engine, continuations = model.loaded.engine, ["Yes", "No", "Rent is due on the first day of each month, and so"]
    extend = engine.extend
    engine.extend = lambda tokens, *rest: (read.extend(tokens), extend(tokens, *rest))[1]
    scores = model.score(prompt, continuations)
    spelt, tokens = list(map(model.loaded.tokenizer.encode, continuations)), model.prompter.encode(prompt)
    assert len(read) == len(tokens) + sum(len(each) - 1 for each in spelt)
    assert result(model, prompt, max_tokens=1).stats.restored_tokens == len(tokens) - 1

    for score, each in zip(scores, spelt, strict=True):
        engine.truncate(0)
        rows = extend([*tokens, *each[:-1]], len(each)).astype(np.float64)
        chances = np.exp(rows) / np.exp(rows).sum(axis=1, keepdims=True)
        assert score == pytest.approx(np.log(chances[range(len(each)), each]).sum(), abs=1e-3)


def test_what_cannot_be_scored_or_run_is_refused(session):
    model, cancelled = session(context=128), threading.Event()
    with pytest.raises(InputFault, match="empty"):
        model.score(WHY, ["Yes", ""])
    with pytest.raises(InputFault, match="empty"):
        model.run(Prompt([]))
    for work in (lambda: model.score(WHY, [TRAINING_TEXT]), lambda: model.run(Prompt(TALK))):
        with pytest.raises(ContextOverflow):
            work()
    _, document = model.pin("Rent is due.", "lease.txt")
    with pytest.raises(InputFault, match="in turn"):
        model.run(Prompt(TALK, document))
    cancelled.set()
    with pytest.raises(Cancelled):
        model.score(WHY, ["Yes"], cancelled=cancelled)


def test_a_run_cancelled_at_its_last_piece_never_stores_another_conversation_as_its_own(session):
    model, cancelled = session(), threading.Event()
    ours = Prompt([*TALK, Message("user", "Why?")], store="history", sources=("ours.txt",))
    run = model.run(ours, max_tokens=1, cancelled=cancelled)
    next(run)
    cancelled.set()
    model.prefill(Prompt([Message("user", f"A secret. {TRAINING_TEXT}"), Message("assistant", "Kept.")]))
    assert "A secret." in model.loaded.tokenizer.decode(model.loaded.engine.tokens)
    assert not list(run)
    assert not [entry for entry in model.setup.store.entries() if "A secret." in stored_text(model, entry)]


def stored_text(session, entry):
    with session.setup.store.read(entry.path) as reader:
        return session.loaded.tokenizer.decode(reader.tokens)


def test_one_thread_may_interleave_runs(session):
    model = session(max_tokens=9)
    prompts = [Prompt([Message("user", text)]) for text in ("One", "Two")]
    runs = [model.run(prompt) for prompt in prompts]
    firsts = list(map(next, runs))
    model.score(WHY, ["Yes"])
    texts = [first + "".join(run) for first, run in zip(firsts, runs, strict=True)]
    assert texts == [result(model, prompt).text for prompt in prompts]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_forked_child_gets_its_answer_or_a_refusal_and_never_hangs(session, is_busy):
    model, begun, release = session(max_tokens=5), threading.Event(), threading.Event()
    expected = result(model).text
    busy = threading.Thread(
        target=result, args=(model, Prompt(TALK)), kwargs={"progress": lambda _: (begun.set(), release.wait(60))}
    )

    def child():
        if is_busy:
            with pytest.raises(ModelError, match="forked process"):
                result(model)
        else:
            assert result(model).text == expected
        model.close()

    busy.start()
    begun.wait(60)
    if not is_busy:
        release.set()
        busy.join()
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    release.set()
    busy.join()
    assert process.exitcode == 0 and result(model).text == expected


@pytest.fixture
def dated(tmp_path, notes_library, monkeypatch):
    """`dated(days, history)` gives a chat in a new process, so many days from now, and a reader of its last prompt."""
    path = write_small_qwen3(tmp_path / "dated.gguf", metadata={"tokenizer.chat_template": DATED})

    with Library() as library:

        def chat(days, history=()):
            class Later(date):
                today = staticmethod(lambda: date(2031, 12, 31) + timedelta(days))

            monkeypatch.setattr(prompting, "date", Later)
            model = Model(path, threads=1, max_tokens=4)
            loaded = model.session.loaded
            return Chat(library, model, history=history), lambda: loaded.tokenizer.decode(loaded.engine.tokens)

        yield chat


def test_a_dated_templates_boilerplate_is_read_once_a_day(dated):
    def restored(days, question):
        chat, read = dated(days)
        return chat.ask(question, insist=True).stats.restored_tokens, read()

    restored(0, "Who serviced the boiler?")
    second, today = restored(0, "When are tomatoes watered?")
    assert second > 60 and "31 December 2031" in today
    count, tomorrow = restored(1, "Who serviced the boiler?")
    assert count < 30 and "01 January 2032" in tomorrow and "Today's date" not in today + tomorrow


@pytest.mark.parametrize("pinned", [False, True])
def test_stored_kv_outlasts_midnight_and_the_model_is_told_the_true_date(dated, tmp_path, pinned):
    (file := tmp_path / "lease.txt").write_text(TRAINING_TEXT, "utf-8")

    def resumed(days, history):
        chat, read = dated(days, history)
        assert not pinned or chat.pin(file).restored == bool(history)
        return chat, chat.ask("Who serviced the boiler?", insist=True).stats.restored_tokens, read()

    history = ()
    for _ in range(3):
        chat, restored, _ = resumed(0, history)
        history = chat.history
    _, later, read = resumed(40, history)
    assert later > restored > 60
    assert "31 December 2031" in read and read.count("(Today's date is 2032-02-09.)") == 1


@pytest.mark.slow
def test_smollm3_answers_after_a_thought_that_is_cut_and_reads_its_boilerplate_once(notes_library):
    def ask(question, **options):
        with Library() as library, Model("HuggingFaceTB/SmolLM3-3B", think=True, seed=1, context=1024) as model:
            return Chat(library, model).ask(question, **options)

    first, second = ask("Who serviced the boiler?", max_tokens=80), ask("When are the tomatoes watered?", max_tokens=80)
    assert "Northgate" in first.text and "Tuesday" in second.text
    assert first.reasoning and "reasoning was cut short" in first.notices[0]
    assert first.stats.restored_tokens == 0 and second.stats.restored_tokens > 50
