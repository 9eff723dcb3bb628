"""Whether an answer is right. Peers import this in a Python of their own, so it imports nothing of edge-rag."""

import re
from collections.abc import Iterable


def holds_gold(text: str, answers: Iterable[str]) -> bool:
    """Whether `text` holds one of the gold answers as whole words, apart from case, punctuation and articles."""
    return any(gold.strip() and gold in _normalized(text) for gold in map(_normalized, answers))


def _normalized(text: str) -> str:
    words = [word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the")]
    return f" {' '.join(words)} "
