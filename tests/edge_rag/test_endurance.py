"""What is closed gives its memory back at once. A full garbage collection may be hours away in a quiet process."""

import gc
import weakref

import pytest

from edge_rag import Library, Model
from edge_rag.models import search_models


@pytest.fixture(autouse=True)
def _no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ending", ["finished", "cancelled", "abandoned"])
def test_a_dropped_model_takes_its_vocabulary_with_it(random_model, ending):
    with Model(random_model, max_tokens=20, threads=1) as model:
        vocabulary = weakref.ref(model.session.loaded.tokenizer.vocabulary)
        stream = model.stream("Who keeps the lighthouse?")
        next(stream)
        if ending == "cancelled":
            stream.cancel()
        if ending != "abandoned":
            stream.result()
    del model, stream
    assert vocabulary() is None


def test_a_closed_library_lets_go_of_its_embedder(notes_library, monkeypatch):
    load, loaded = search_models.load_embedder, weakref.WeakSet()

    def watched(*arguments):
        loaded.add(embedder := load(*arguments))
        return embedder

    monkeypatch.setattr(search_models, "load_embedder", watched)
    with Library() as library:
        assert library.search("boiler", mode="vector")
        assert len(loaded) == 1
    assert not loaded
