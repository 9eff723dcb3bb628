"""A language model, ready to run."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, Unpack

from edge_rag import paths, settings
from edge_rag.errors import require, translated
from edge_rag.models.opening import open_model
from edge_rag.runtime import Generation, GenerationOptions, Message, Options, ProgressCallback, Prompt, load_model
from edge_rag.streams import Stream

Fields = ParamSpec("Fields")


def _typed_as(options: Callable[Fields, Options]) -> Callable[[Any], Callable[Concatenate[Any, Fields], None]]:
    """Shows type checkers and `help` that a method takes the arguments of `options`."""

    def decorate(method: Any) -> Any:
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        method.__signature__ = inspect.Signature([own, *inspect.signature(options).parameters.values()])
        return method

    return decorate


class Model:
    """`model` is a GGUF file, a Hugging Face folder or "repository[:quantization]"; with none, one is chosen.

    It is downloaded and prepared if need be. An argument that is left out takes its setting, if there is one.
    Threads take turns. A stream fails if the thread that reads it uses the model again before it ends.
    """

    @_typed_as(Options)
    def __init__(self, model: Any = None, **arguments: Any) -> None:
        with translated(paths.packed_folder()):
            self.session = load_model(open_model(settings.model_options(model=model, **arguments)))  # not public

    @property
    def name(self) -> str:
        """What to pass as `model` to load this one again."""
        return self.session.name

    @property
    def context(self) -> int:
        """How many tokens a prompt and its answer may have together."""
        return self.session.context

    @property
    def memory(self) -> int:
        """The budget in bytes: `memory`, or what was free when the model was loaded."""
        return self.session.loaded.placement.budget

    @property
    def device(self) -> str:
        """Where it runs: "cpu", "cuda" or "mlx"; through llama.cpp, also "metal" or another of its back ends."""
        return self.session.loaded.placement.device

    @property
    def head(self) -> str:
        """The output head in use: "arc", "arc-pure" or "dense"."""
        return self.session.loaded.head

    @property
    def head_reason(self) -> str:
        return self.session.loaded.head_reason

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Reply to `prompt`, or with `raw`, continue it with no chat template and its special tokens obeyed."""
        return self.stream(prompt, raw=raw, progress=progress, **options).result()

    def stream(
        self,
        prompt: str,
        *,
        raw: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream[Generation]:
        """As `generate`, a piece at a time."""
        text, cancelled = usable_text(prompt, "prompt"), threading.Event()
        with translated():
            self.session.settle(options)  # so that a keyword of the session's own is refused
            asked = Prompt(text if raw else [Message("user", text)])
            pieces = self.session.run(asked, progress=progress, cancelled=cancelled, per_thread=True, **options)
        return Stream(pieces, cancelled)

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def usable_text(text: str, what: str) -> str:
    """Refuse blank text, and mend the lone surrogates that stand for undecodable bytes in a command line."""
    require(bool(text.strip()), f"The {what} is empty. Write one.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
