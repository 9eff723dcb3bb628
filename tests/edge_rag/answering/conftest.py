from dataclasses import replace

import pytest

from edge_rag import Model
from edge_rag.answering import judge


class Script:
    """Stands in for a model that can judge. `reply` and `odds` are given the last message."""

    def __init__(self, model):
        self.model, self.asked = model, []
        self.reply, self.odds = lambda message: "", lambda message: 9.0

    def run(self, prompt, **options):
        self.asked.append(message := prompt.messages[-1].content)
        yield (text := self.reply(message))
        return replace(self.model.session.unstarted(), text=text, stop_reason="stop")

    def score(self, prompt, continuations, **options):
        return [self.odds(prompt.messages[-1].content), 0.0]


@pytest.fixture
def script(random_model, monkeypatch, tmp_path):
    monkeypatch.setattr("edge_rag.paths.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(judge, "is_able", lambda request: True)
    monkeypatch.setattr("edge_rag.answering.request.Request.count", lambda self, text: len(text) // 4)
    monkeypatch.setattr("edge_rag.answering.request.Request.fits", lambda *_: True)
    with Model(random_model) as model:
        scripted = Script(model)
        monkeypatch.setattr(model.session, "count", lambda prompt: sum(len(m.content) for m in prompt.messages) // 8)
        model.session.run, model.session.score = scripted.run, scripted.score
        yield scripted
