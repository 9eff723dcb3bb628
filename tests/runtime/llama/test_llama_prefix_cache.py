import random

import numpy as np
import pytest

from edge_rag.runtime.kv.compression import Recipe
from edge_rag.runtime.kv.prefix_cache import Document, Label
from edge_rag.runtime.kv.store import KvStore
from edge_rag.runtime.llama.instance import Instance
from edge_rag.runtime.llama.prefix_cache import LlamaPrefixCache
from tests.support.llama_models import RANDOM_MODELS, random_model
from tests.support.with_llama import NEEDS_LLAMA

pytestmark = NEEDS_LLAMA
each_kind = pytest.mark.parametrize("kind", RANDOM_MODELS)


@pytest.fixture
def store(tmp_path):
    return KvStore(tmp_path / "kv")


@pytest.fixture
def session(load, store):
    return lambda kind, version=1, **options: LlamaPrefixCache(
        load(random_model(kind).path, **options), store, kind, version
    )


def whole(tokens, *sources):
    return Document(tokens, Recipe(len(tokens), (len(tokens),)), 0, None, Label(sources))


def saved(session, kind, **options):
    first, tokens = session(kind, **options), random_model(kind).tokens
    first.engine.extend(tokens[:70])
    first.save(Label(["lease.txt"]))
    return first, tokens


@pytest.mark.parametrize(("kind", "kv_type"), [*((kind, "f16") for kind in RANDOM_MODELS), ("sliding", "q8")])
def test_a_restored_cache_gives_the_same_bits(session, store, kind, kv_type):
    first, tokens = saved(session, kind, kv_type=kv_type)
    second = session(kind, kv_type=kv_type)
    second.restore(tokens)
    assert list(second.engine.tokens) == tokens[:70]
    for length in 70, 69, 69:  # a recurrent model has a snapshot before a prompt's last token
        for each in first, second:
            each.engine.truncate(length)
        assert len(second.engine.tokens) == length
        assert np.array_equal(first.engine.extend(tokens[length:], 5), second.engine.extend(tokens[length:], 5))
    assert [path.suffix for path in store.folder.iterdir()] == [".kv"]


def test_a_restored_sliding_window_can_be_cut_far_back_without_computing(session, monkeypatch):
    first, tokens = saved(session, "sliding")
    for _ in range(2):  # the second entry is written from a restored cache
        second = session("sliding")
        second.restore(tokens)
        for each in first, second:
            each.engine.extend(tokens[len(each.engine.tokens) :][:10])
        second.save(Label())
    with monkeypatch.context() as patch:
        patch.setattr(Instance, "run", None)
        second.engine.truncate(30)
    first.engine.truncate(30)
    assert np.array_equal(first.engine.extend([9] * 40), second.engine.extend([9] * 40))


def test_a_recurrent_model_learns_across_processes_where_prompts_part(session):
    opening, restored = random_model("recurrent").tokens[:40], []
    for question in 5, 6, 7:
        new, prompt = session("recurrent"), [*opening, *[question] * 20]
        new.restore(prompt)
        new.engine.truncate(min(len(new.engine.tokens), 40))
        restored.append(len(new.engine.tokens))
        new.engine.extend(prompt[restored[-1] :])
        new.save(Label())
    assert restored == [0, 0, 40]


@pytest.mark.parametrize("change", [{"kv_type": "q8"}, {"repack": True}, {"context": 256}, {"version": 2}, None])
def test_no_other_setting_or_build_reads_an_entry(session, change, monkeypatch):
    _, tokens = saved(session, "sliding")
    if change is None:
        monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    other = session("sliding", **change or {})
    other.restore(tokens)
    assert not other.engine.tokens


@each_kind
def test_a_damaged_entry_never_reaches_llama_cpp(session, store, kind, monkeypatch):
    _, tokens = saved(session, kind)
    path, draw, other = store.entries()[0].path, random.Random(0), session(kind)
    whole = path.read_bytes()
    monkeypatch.setattr(Instance, "read_state", None)
    for at in [*range(0, 600, 7), *draw.sample(range(len(whole)), 30), len(whole) - 1]:
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            other.restore(tokens)
            assert not other.engine.tokens
    assert not list(store.folder.iterdir())


@each_kind
def test_a_document_is_read_once(session, store, kind):
    document, first, second = random_model(kind).tokens[:60], session(kind), session(kind)
    assert [each.hold(whole(document, "lease.txt")) for each in (first, second)] == [False, True]
    for question in range(5, 12):
        for each in first, second:
            assert each.hold(whole(document, "lease.txt"))
            each.engine.truncate(60)
        assert np.array_equal(first.engine.extend([question] * 9), second.engine.extend([question] * 9))
    assert [(entry.header.pinned, entry.header.sources) for entry in store.entries()] == [(True, ["lease.txt"])]


def test_an_entry_replaces_those_that_it_continues_and_keeps_to_the_limit(session, store):
    first, tokens = saved(session, "sliding")
    first.engine.extend(tokens[70:])
    first.save(Label())
    assert [entry.header.tokens for entry in store.entries()] == [90]
    store.limit = 1000
    first.hold(whole(tokens[10:]))
    assert "limit" in first.unstored
    first.engine.extend(tokens[:5])
    assert first.hold(whole(tokens[10:])) and first.engine.tokens == tokens[10:] + tokens[:5]
