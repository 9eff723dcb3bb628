"""The prompts that `Chat` builds for SQuAD's questions, from a library of all its paragraphs."""

from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.answers.data import Part, corpus_library, squad_questions
from edge_rag import Chat, Model
from edge_rag.runtime import Prompt


def questions(data: Path, part: Part) -> list[str]:
    return [question.text for question in squad_questions(data, part)]


class _Prompt(Exception):
    pass


class Prompts:
    """Loads nothing until a prompt is asked for."""

    def __init__(self, data: Path, model: Path) -> None:
        self._data = data
        self._model = model

    @cached_property
    def _chat(self) -> Chat:
        model = Model(self._model)

        def catch(prompt: Prompt, **_: Any) -> Any:
            raise _Prompt(model.session.prompter.encode(prompt))

        model.session.run = catch  # type: ignore[method-assign]
        return Chat(corpus_library(self._data), model)

    def tokens(self, question: str) -> list[int]:
        try:
            self._chat.ask(question, insist=True)
        except _Prompt as caught:
            return list(caught.args[0])
        raise RuntimeError(f"Chat answered {question!r} without the model.")
