"""The parts of a `Model` on the native engine that benchmarks measure one by one."""

from edge_rag import Model
from edge_rag.model_setup import Setup
from edge_rag.recall import NativeRecall


def recall_of(model: Model) -> NativeRecall:
    recall = model._loaded.recall
    assert isinstance(recall, NativeRecall)
    return recall


def setup_of(model: Model) -> Setup:
    assert model._loaded.setup
    return model._loaded.setup
