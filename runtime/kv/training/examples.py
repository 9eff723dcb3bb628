"""What an adapter learns from: contexts with their caches and scores, and the full cache's answers to questions.

The model is frozen, so all of this is computed once, by the engine that will later use the adapter.
"""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from edge_rag.runtime.backends.cpu.backend import CpuBackend
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.files import atomic_write
from edge_rag.runtime.kv.compression import CHUNK_TOKENS
from edge_rag.runtime.kv.scoring import kvzip_scores
from edge_rag.runtime.kv.wording import Wording

SCORERS = ("kvzip", "kvzip+")
LONGEST_ANSWER = 20
ROOM = CHUNK_TOKENS + 512  # beside a context: the facts planted in it, and its repetition
LIKELIEST = 32  # of the teacher's tokens; the rest count as one

# A fact to plant, a question about it, and how the answer goes. Recalling these is what eviction harms most.
_FACTS = [
    ("The {thing} costs {number} dollars.", "How much does the {thing} cost?"),
    ("The {thing} belongs to {name}.", "Who does the {thing} belong to?"),
    ("The serial number of the {thing} is {number}.", "What is the serial number of the {thing}?"),
    ("The {thing} was sent to {name}.", "To whom was the {thing} sent?"),
    ("The {thing} is stored in room {number}.", "Where is the {thing} stored?"),
    ("The password for the {thing} is {word}.", "What is the password for the {thing}?"),
    ("The {thing} weighs {number} grams.", "How much does the {thing} weigh?"),
]
_KINDS = "red old small wooden silver broken green heavy spare round blue northern"
_THINGS = "clock boat lamp drum chair piano kettle ladder mirror wagon engine cabinet telescope basket"
_NAMES = "Anna Omar Keiko Luis Ingrid Tariq Mei Pavel Zoe Daniel Priya Marco Nadia Felix"
_GENERAL = ["Summarize the document.", "What is the document about?", "List the main facts.", "Who is mentioned?"]


@dataclass(frozen=True)
class Passage:
    source: str  # a context never joins two sources
    text: str
    questions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Context:
    text: str
    questions: tuple[tuple[str, str | None], ...]  # each with its answer; the model supplies those that are None


def make_contexts(
    passages: Iterable[Passage], wording: Wording, count: int, tokens: int, questions: int, seed: int
) -> list[Context]:
    """Runs of passages, from half of `tokens` long up to it, with facts planted among them."""
    rng = random.Random(seed)
    runs = [list(_runs(group, wording, tokens, rng)) for _, group in groupby(passages, lambda each: each.source)]
    for each in runs:
        rng.shuffle(each)
    rng.shuffle(runs)
    # The sources take turns.
    chosen = [each[turn] for turn in range(max(map(len, runs), default=0)) for each in runs if turn < len(each)]
    return [_context(run, questions, rng) for run in chosen[:count]]


def _runs(passages: Iterable[Passage], wording: Wording, most: int, rng: random.Random) -> Iterator[list[Passage]]:
    run: list[Passage] = []
    length, wanted = 0, rng.randint(most // 2, most)
    for passage in passages:
        tokens = wording.tokenizer.encode(passage.text)
        pieces = [tokens[start : start + most // 2] for start in range(0, len(tokens), most // 2)]
        for piece in pieces:
            if run and length + len(piece) > wanted:
                yield run
                run, length, wanted = [], 0, rng.randint(most // 2, most)
            run.append(passage if len(pieces) == 1 else Passage(passage.source, wording.tokenizer.decode(piece)))
            length += len(piece)
    if length >= most // 4:
        yield run


def _context(run: Sequence[Passage], count: int, rng: random.Random) -> Context:
    paragraphs = [re.split(r"(?<=[.!?]) (?=[A-Z])", passage.text.strip()) for passage in run]
    sentences = [words for each in paragraphs for sentence in each if len(words := sentence.split()) >= 12]
    asked: list[tuple[str, str | None]] = [(rng.choice(_GENERAL), None)]
    for thing in rng.sample(_THINGS.split(), min(count // 3, len(_THINGS.split()))):
        fields = {
            "thing": f"{rng.choice(_KINDS.split())} {thing}",
            "name": rng.choice(_NAMES.split()),
            "number": rng.randrange(10, 10 ** rng.randint(3, 5)),
            "word": "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)),
        }
        fact, question = (each.format(**fields) for each in rng.choice(_FACTS))
        paragraph = rng.choice(paragraphs)
        paragraph.insert(rng.randint(0, len(paragraph)), fact)
        asked.append((question, fact))
    given = [question for passage in run for question in passage.questions]
    asked += [(question, None) for question in rng.sample(given, min(count // 2, len(given)))]
    for words in rng.sample(sentences, max(min(count - len(asked), len(sentences)), 0)):
        asked.append((f'Quote the sentence that starts with "{" ".join(words[:4])}".', " ".join(words)))
    return Context("\n\n".join(" ".join(each) for each in paragraphs), tuple(asked))


def write_example(path: Path, engine: NativeEngine, backend: CpuBackend, wording: Wording, context: Context) -> None:
    opening = wording.opening(context.text)
    engine.truncate(0)
    engine.extend(opening, 0)
    scores = kvzip_scores(backend, opening, 0, wording.repetition, CHUNK_TOKENS, SCORERS)
    heads = range(backend.cache.count)
    rows = np.stack([backend.cache.floats(head, 0, len(opening)).astype(np.float16) for head in heads])
    arrays: dict[str, NDArray[np.generic]] = {"rows": rows, "scores": np.stack(scores)}
    for number, (question, answer) in enumerate(context.questions):
        engine.truncate(len(opening))
        asked = wording.prompt(context.text, (), question)[len(opening) :]
        if answer is None:
            logits = _greedy(engine, asked, wording.tokenizer.stop_tokens)
        else:
            forced = wording.tokenizer.encode(answer)[: LONGEST_ANSWER - 1]
            logits = engine.extend(asked + forced, len(forced) + 1)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        likeliest = np.argpartition(logits, -LIKELIEST, axis=1)[:, -LIKELIEST:]
        arrays[f"tokens{number}"] = np.array(engine.tokens[len(opening) :])
        arrays[f"likeliest{number}"] = likeliest
        arrays[f"log_probabilities{number}"] = np.take_along_axis(logits, likeliest, axis=1)
    with atomic_write(path) as file:
        file.write(save({name: np.ascontiguousarray(each) for name, each in arrays.items()}))


def _greedy(engine: NativeEngine, asked: list[int], stop_tokens: frozenset[int]) -> NDArray[np.float32]:
    logits = [engine.extend(asked)[0]]
    while len(logits) < LONGEST_ANSWER and (token := int(logits[-1].argmax())) not in stop_tokens:
        logits.append(engine.extend([token])[0])
    return np.stack(logits)


@dataclass(frozen=True)
class Question:
    tokens: NDArray[np.int64]  # with its answer
    likeliest: NDArray[np.int64]  # the teacher's, after each of the last tokens
    log_probabilities: NDArray[np.float32]


@dataclass(frozen=True)
class Example:
    rows: NDArray[np.float16]  # head, keys or values, token, dimension
    scores: NDArray[np.float32]  # scorer, head, token
    questions: list[Question]

    @classmethod
    def read(cls, path: Path) -> "Example":
        arrays = load_file(path)
        count = sum(name.startswith("tokens") for name in arrays)
        parts = ("tokens", "likeliest", "log_probabilities")
        questions = [Question(*(arrays[f"{part}{number}"] for part in parts)) for number in range(count)]
        return cls(arrays["rows"], arrays["scores"], questions)
