import pytest

import edge_rag
from edge_rag.tui import desktop
from edge_rag.tui.conversation import Sentence, Source, Turn, digest_of


@pytest.fixture(autouse=True)
def clipboard(monkeypatch):
    """What was sent to the system's clipboard, which the tests leave alone. The terminal's colours do not count."""
    for name in ("NO_COLOR", "COLORFGBG"):
        monkeypatch.delenv(name, raising=False)
    copied = []
    monkeypatch.setattr(desktop, "copy_to_system_clipboard", copied.append)
    return copied


@pytest.fixture
def cited_turn():
    """`cited_turn(question, (sentence, file, words of the file that support it), (unsupported sentence,), ...)`."""

    def make(question, *claims, **fields):
        answer, sources, sentences = "", [], []
        with edge_rag.Library() as library:
            for sentence, *support in claims:
                span = len(answer), len(answer := answer + sentence)
                if support:
                    file, words = support
                    text = library.text(file)
                    source = Source(str(file), "line 1", 0, len(text), digest_of(text))
                    sources += [source] * (source not in sources)
                    span += (sources.index(source), text.index(words), text.index(words) + len(words))
                sentences.append(Sentence(*span))
                answer += "" if sentence.endswith("\n") else " "
        return Turn(question, answer, sources=sources, sentences=sentences, **fields)

    return make
