"""The evaluation data's files that are easily misread, one test each. Its searches are not tests of reading."""

import json
import unicodedata
from pathlib import Path

import pytest

from tests.support.documents import text_of

FOLDER = Path(__file__).parents[4] / "shared" / "data" / "misreads"
LINES = (FOLDER / "expected.jsonl").read_text("utf-8").splitlines() if FOLDER.is_dir() else []
CASES = [case for case in map(json.loads, LINES) if "search" not in case]


def normal(text):
    return " ".join(unicodedata.normalize("NFKC", text).split())


@pytest.mark.parametrize("case", CASES, ids=[case["path"] for case in CASES])
def test_a_file_reads_as_a_person_sees_it(case):
    text = text_of(case["path"], (FOLDER / case["path"]).read_bytes())
    lines = [normal(line) for line in text.split("\n")]
    misses = [f"lacks {phrase}" for phrase in case.get("contains", []) if normal(phrase) not in normal(text)]
    misses += [f"has {phrase}" for phrase in case.get("absent", []) if normal(phrase) in normal(text)]
    for phrases in case.get("together", []):
        if not any(all(normal(phrase) in line for phrase in phrases) for line in lines):
            misses.append(f"parts {phrases}")
    assert not misses, text[:2000]
