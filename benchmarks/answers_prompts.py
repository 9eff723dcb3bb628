"""The prompts that `Chat` builds for SQuAD's questions, from a library of all its paragraphs."""

import gzip
import json
import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from benchmarks import llama_cpp_peer
from edge_rag import Chat, Library, Model

Part = Literal["tuning", "report"]


def questions(data: Path, part: Part) -> list[str]:
    """In a fixed random order. The articles go to the two parts in turn, so no paragraph is asked about in both."""
    with (data / "queries.jsonl").open(encoding="utf-8") as lines:
        queries = [(query["relevant"][0].rpartition("-")[0], query["text"]) for query in map(json.loads, lines)]
    articles = sorted({article for article, _ in queries})[part == "report" :: 2]
    chosen = [text for article, text in queries if article in articles]
    random.Random(0).shuffle(chosen)
    return chosen


class _Prompt(Exception):
    pass


class _PromptCatcher(Model):
    def _run(self, tokens: Sequence[int], *_: Any) -> Any:
        raise _Prompt(list(tokens))


class Prompts:
    """Loads nothing until a prompt is asked for."""

    def __init__(self, data: Path, model: Path) -> None:
        self._data = data
        self._model = model

    @cached_property
    def _chat(self) -> Chat:
        corpus = llama_cpp_peer.cache_folder() / "answers-squad.jsonl"
        if not corpus.exists():
            corpus.write_bytes(gzip.decompress((self._data / "corpus.jsonl.gz").read_bytes()))
        library = Library(corpus.with_suffix(".db"))
        library.ingest(corpus)
        return Chat(library, _PromptCatcher(self._model))

    def tokens(self, question: str) -> list[int]:
        try:
            self._chat.ask(question, insist=True)
        except _Prompt as caught:
            return list(caught.args[0])
        raise RuntimeError(f"Chat answered {question!r} without the model.")
