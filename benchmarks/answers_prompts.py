"""The prompts that `Chat` builds for SQuAD's questions, from a library of all its paragraphs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.answers_data import Part, corpus_library, squad_questions
from edge_rag import Chat, Model


def questions(data: Path, part: Part) -> list[str]:
    return [question.text for question in squad_questions(data, part)]


class _Prompt(Exception):
    pass


class _PromptCatcher(Model):
    def _reply(self, tokens: Sequence[int], *_: Any, **__: Any) -> Any:
        raise _Prompt(list(tokens))


class Prompts:
    """Loads nothing until a prompt is asked for."""

    def __init__(self, data: Path, model: Path) -> None:
        self._data = data
        self._model = model

    @cached_property
    def _chat(self) -> Chat:
        return Chat(corpus_library(self._data), _PromptCatcher(self._model))

    def tokens(self, question: str) -> list[int]:
        try:
            self._chat.ask(question, insist=True)
        except _Prompt as caught:
            return list(caught.args[0])
        raise RuntimeError(f"Chat answered {question!r} without the model.")
