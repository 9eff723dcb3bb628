"""A set's questions, and whether an answer is right or its evidence was found. Both are judged by comparing words."""

import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.answers.data import Part
from edge_rag import Hit

_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_NUMBER = re.compile(r"\d+(\.\d+)?")
_OPENING_WORDS = 50
_EVIDENCE_WORDS = 8


@dataclass(frozen=True)
class Question:
    """`answers` is empty where the right thing is to decline, and None where only the evidence is known."""

    id: str
    kind: str
    question: str
    answers: Sequence[str] | None
    files: Sequence[str]
    all_of: Sequence[str] = ()
    page: Sequence[int] = ()
    evidence: Sequence[str] = ()
    history: Sequence[dict[str, str]] = ()

    @property
    def turns(self) -> list[tuple[str, str]]:
        return [(turn["question"], turn["answer"]) for turn in self.history]

    @property
    def part(self) -> Part:
        """By document, so that none is asked about in both."""
        return "report" if zlib.crc32((*self.files, self.id)[0].encode()) % 2 else "tuning"

    def is_right(self, text: str, declined: bool) -> bool:
        if declined or not self.answers:
            return declined and not self.answers
        if self.all_of:
            return all(_holds(_words(text), _words(gold)) for gold in self.all_of)
        return any(_holds(_words(text)[:_OPENING_WORDS], _words(gold)) for gold in self.answers)

    def is_evidence(self, hit: Hit) -> bool:
        if os.path.basename(hit.path) not in self.files:
            return False
        if self.page:
            return any((hit.page or 0) <= page <= (hit.last_page or hit.page or 0) for page in self.page)
        text = f" {' '.join(_words(hit.text))} "
        return not self.evidence or any(
            f" {' '.join(span[start : start + _EVIDENCE_WORDS])} " in text
            for span in map(_words, self.evidence)
            for start in range(max(len(span) - _EVIDENCE_WORDS, 0) + 1)
        )


def read_questions(folder: Path) -> list[Question]:
    return [Question(**json.loads(line)) for line in (folder / "questions.jsonl").read_text("utf-8").splitlines()]


def _words(text: str) -> list[str]:
    found = re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.lower()))
    return [_DIGITS.get(word, word) for word in found if word not in ("a", "an", "the")]


def _holds(words: Sequence[str], gold: Sequence[str]) -> bool:
    runs = (words[start : start + len(gold)] for start in range(len(words) - len(gold) + 1))
    return bool(gold) and any(all(map(_agree, run, gold)) for run in runs)


def _agree(word: str, gold: str) -> bool:
    """Decimals and large numbers may be off by 1%."""
    if not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(gold)):
        return word == gold
    return abs(float(word) - float(gold)) <= 0.01 * float(gold) * ("." in gold or float(gold) > 3000)
