"""A quick stand-in for an embedder, and documents made of invented words."""

import random
import re
from functools import cache
from zlib import crc32

import numpy as np

from edge_rag.index import Document, Stamp


@cache
def _word_vector(word, dimensions, seed):
    return np.random.default_rng([seed, crc32(word.encode())]).standard_normal(dimensions, np.float32)


class BagOfWords:
    """The sum of a random vector for each word. `embedded` lists the passages that it has read."""

    english_only = True

    def __init__(self, dimensions=384, window=40, seed=0):
        self.name, self.window = f"stand-in-{seed}", window
        self._dimensions, self._seed = dimensions, seed
        self.embedded = []

    def token_starts(self, text):
        return [match.start() for match in re.finditer(r"\w+|\S", text)]

    def embed_query(self, text):
        words = ["", *re.findall(r"\w+", text.lower())]
        vector = sum(_word_vector(word, self._dimensions, self._seed) for word in words)
        return vector / np.linalg.norm(vector)

    def embed_passage(self, text):
        self.embedded.append(text)
        return self.embed_query(text)


def invented_word(choices, length=6):
    return "".join(choices.choices("bcdfghjkmnpqrtvwxz", k=length))


VOCABULARY = [invented_word(random.Random(number)) for number in range(1500)]


def prose(seed, paragraphs=1):
    """Each paragraph fills most of a stand-in's window, and keeps to one of 30 subjects."""
    choices = random.Random(seed)
    subjects = (VOCABULARY[choices.randrange(30) :: 30] for _ in range(paragraphs))
    return "\n\n".join(" ".join(choices.choices(words, k=30)) + "." for words in subjects)


def document(path, text, sections=(), title="", mtime=0):
    return Document(Stamp(path, path.rpartition(".")[2], len(text), mtime * 10**9, "digest"), text, sections, title)
