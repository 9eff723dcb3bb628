"""Questions with known answers, split into a part for tuning and a part for reporting, and libraries to ask them of."""

import gzip
import json
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from benchmarks.peers import llama_cpp_peer
from benchmarks.retrieval.data import RememberingReranker
from benchmarks.shared.gold import holds_gold
from edge_rag import Library
from edge_rag.models import search_models

Part = Literal["tuning", "report"]


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    relevant: tuple[str, ...]
    answers: tuple[str, ...]

    @property
    def article(self) -> str:
        return article_of(self.relevant[0])

    def is_answered_in(self, text: str) -> bool:
        return holds_gold(text, self.answers)


def is_right(question: Question, result: dict[str, Any]) -> bool:
    return not result.get("declined") and question.is_answered_in(result["text"])


def article_of(paragraph_id: str) -> str:
    return paragraph_id.rpartition("-")[0]


def read_questions(data: Path) -> list[Question]:
    with (data / "queries.jsonl").open(encoding="utf-8") as lines:
        rows = list(map(json.loads, lines))
    return [Question(row["_id"], row["text"], tuple(row["relevant"]), tuple(row["answers"])) for row in rows]


def squad_questions(data: Path, part: Part) -> list[Question]:
    """In a fixed random order. The articles go to the two parts in turn, so no paragraph is asked about in both."""
    everything = read_questions(data)
    articles = sorted({question.article for question in everything})[part == "report" :: 2]
    chosen = [question for question in everything if question.article in articles]
    random.Random(0).shuffle(chosen)
    return chosen


def corpus_library(data: Path) -> Library:
    """The whole of a data set's corpus, ingested on first use."""
    corpus = llama_cpp_peer.cache_folder() / f"answers-{data.resolve().name}.jsonl"
    if not corpus.exists():
        corpus.parent.mkdir(parents=True, exist_ok=True)
        corpus.write_bytes(gzip.decompress((data / "corpus.jsonl.gz").read_bytes()))
    library = Library(corpus.with_suffix(".db"))
    library.ingest(corpus)
    return library


@contextmanager
def library_without(data: Path, article: str) -> Iterator[Library]:
    """SQuAD's corpus, from which one article has been removed."""
    folder = llama_cpp_peer.cache_folder() / "answers-articles"
    whole = folder.with_suffix(".db")
    if not whole.exists():
        folder.mkdir(parents=True, exist_ok=True)
        lines = gzip.decompress((data / "corpus.jsonl.gz").read_bytes()).splitlines(keepends=True)
        for name, paragraphs in groupby(lines, lambda line: article_of(json.loads(line)["_id"])):
            (folder / f"{name}.jsonl").write_bytes(b"".join(paragraphs))
        with corpus_library(data) as corpus:
            pass
        # Starting from a copy spares embedding every paragraph again.
        with Library(shutil.copy(corpus.path, folder.with_suffix(".partial"))) as library:
            held = library.files()
            library.ingest(folder)
            library.remove(*held)
        library.path.replace(whole)
    with TemporaryDirectory() as scratch, Library(shutil.copy(whole, scratch)) as library:
        library.remove(folder / f"{article}.jsonl")
        yield library


def remembering(library: Library) -> Library:
    """The same library, with a reranker that scores each pair once over all runs."""
    library.load_reranker = _reranker  # type: ignore[method-assign]
    return library


@cache
def _reranker() -> RememberingReranker:
    return RememberingReranker(search_models.load_reranker(offline=False, progress=None))
