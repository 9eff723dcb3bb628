"""Every line of the evaluation data's expected.jsonl, through the worker's own entry point."""

import json
import unicodedata

import pytest

from edge_rag.ingest.worker import Job, perform
from edge_rag.readers import ocr


def normal(text):
    return " ".join(unicodedata.normalize("NFKC", text).split())


def expectations(shared_data, outcome):
    folder = shared_data / "documents"
    lines = [json.loads(line) for line in (folder / "expected.jsonl").read_text("utf-8").splitlines()]
    chosen = [(str(folder / line["file"]), line) for line in lines if line["outcome"] == outcome]
    assert chosen
    return chosen


def misses(job, expected):
    sections = []
    outcome = perform(job, sections.extend)
    text = normal("\n".join(section.text for section in sections))

    def is_on(page, phrase):
        return any(normal(phrase) in normal(section.text) for section in sections if section.locator.page == page)

    found = [outcome.reason] if outcome.reason else []
    found += [f"lacks {phrase}" for phrase in expected["contains"] if normal(phrase) not in text]
    found += [f"has {phrase}" for phrase in expected.get("absent", []) if normal(phrase) in text]
    found += [f"misplaces {phrase}" for phrase, page in expected.get("page", {}).items() if not is_on(page, phrase)]
    return [f"{expected['file']}: {miss}" for miss in found]


def test_documents_yield_their_phrases(shared_data):
    assert [miss for path, line in expectations(shared_data, "text") for miss in misses(Job(path), line)] == []


def test_encrypted_documents_need_their_password(shared_data):
    for path, line in expectations(shared_data, "needs-password"):
        assert "--password" in perform(Job(path), list).reason
        assert "none of those given" in perform(Job(path, passwords=["wrong"]), list).reason
        assert misses(Job(path, passwords=["wrong", "openpassword"]), line) == []


def test_scans_are_reported_without_ocr(shared_data, monkeypatch):
    monkeypatch.setattr(ocr, "available", lambda: False)
    for path, _ in expectations(shared_data, "needs-ocr"):
        assert perform(Job(path), list)[:2] == ("failed", ocr.NEEDED)


@pytest.mark.slow
def test_scans_are_read_with_ocr(shared_data):
    pytest.importorskip("rapidocr")
    assert [miss for path, line in expectations(shared_data, "needs-ocr") for miss in misses(Job(path), line)] == []


def test_arabic_ligatures_and_vowels_keep_their_order(shared_data):
    expected = {"file": "arabic.pdf", "contains": ["تحسين الإنتاجية وحل المشكلات من خلال", "يؤدي أيضًا إلى"]}
    assert misses(Job(str(shared_data / "documents" / "arabic.pdf")), expected) == []
