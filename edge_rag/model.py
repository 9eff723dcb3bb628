"""A language model, ready to run."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Self, Unpack

from edge_rag import paths, settings
from edge_rag.errors import ContextError, InputError, require, require_choice, translated
from edge_rag.models.opening import open_model
from edge_rag.runtime import (
    Generation,
    GenerationOptions,
    Grammar,
    Message,
    Options,
    ProgressCallback,
    Prompt,
    Tool,
    load_model,
)
from edge_rag.streams import Stream

Fields = ParamSpec("Fields")
Asked = str | Sequence[Message | Mapping[str, Any]]
ToolChoice = Literal["auto", "required"] | Tool


class ReplyOptions(GenerationOptions, total=False):
    raw: bool
    stop: Sequence[str]
    schema: Mapping[str, Any] | None
    tools: Sequence[Tool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    think: bool | None
    on_reasoning: Callable[[str], None] | None
    cancel: threading.Event | None
    progress: ProgressCallback | None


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

    def generate(self, prompt: Asked, **options: Unpack[ReplyOptions]) -> Generation:
        """Reply to a prompt, or to the last of a conversation's messages. The options are those of `stream`."""
        return self.stream(prompt, **options).result()

    def stream(
        self,
        prompt: Asked,
        *,
        raw: bool = False,
        stop: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        think: bool | None = None,
        on_reasoning: Callable[[str], None] | None = None,
        cancel: threading.Event | None = None,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream[Generation]:
        """As `generate`, a piece at a time. Whatever cannot be used is refused now, before any work.

        With `raw`, a text is continued with no chat template and its special tokens obeyed. The reply ends before any
        `stop` string. With a `schema` it is JSON that fits, unless it is cut short. It may call `tools`: one at least
        if `tool_choice` is "required", and just that one if it is a tool.
        """
        session, cancel = self.session, cancel or threading.Event()
        require(
            tool_choice == "auto" or (tool_choice == "required" and bool(tools)) or tool_choice in tools,
            'tool_choice must be "auto", or with some tools, "required" or one of them.',
        )
        with translated():
            session.settle(options)  # so that a keyword of the session's own is refused
            asked = self._prompt(prompt, raw, tools, think)
            grammar = Grammar.json(schema) if schema is not None and not tools else None
            if tools:
                chosen = [tool_choice] if isinstance(tool_choice, Tool) else tools
                several = parallel_tool_calls and chosen is tools
                grammar = session.prompter.calling.grammar(chosen, tool_choice != "auto", several, schema)
            pieces = session.run(
                asked,
                stop=stop,
                grammar=grammar,
                on_reasoning=on_reasoning,
                progress=progress,
                cancelled=cancel,
                per_thread=True,
                **options,
            )
        if not isinstance(prompt, str):
            session.expect_conversations()
        return Stream(pieces, cancel)

    def count(self, prompt: Asked, *, raw: bool = False, tools: Sequence[Tool] = (), think: bool | None = None) -> int:
        """How many tokens of the context a prompt takes. One that is far too long raises `ContextError`."""
        with translated():
            return self.session.count(self._prompt(prompt, raw, tools, think))

    def _prompt(self, prompt: Asked, raw: bool, tools: Sequence[Tool], think: bool | None) -> Prompt:
        if raw:
            if not isinstance(prompt, str) or tools:
                raise InputError("raw continues one text, with no messages or tools. Drop it, or them.")
            return Prompt(usable_text(prompt, "prompt"))
        messages = [Message("user", usable_text(prompt, "prompt"))] if isinstance(prompt, str) else _messages(prompt)
        asked, longest = Prompt(messages, think=think, tools=tools), self.session.longest_context
        plain = self.session.prompter.calling.plain(messages, tools)
        if self.session.exceeds("\n".join(message.content for message in plain), longest):
            raise ContextError(f"The prompt is too long: this model allows {longest:,} tokens. Shorten it.")
        return asked

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _messages(given: Sequence[Message | Mapping[str, Any]]) -> list[Message]:
    messages = []
    for number, each in enumerate(given, 1):
        require(
            isinstance(each, Message) or (isinstance(each, Mapping) and each.keys() == {"role", "content"}),
            f"Message {number} must be a Message, or a dict of just a role and a content.",
        )
        messages.append(message := each if isinstance(each, Message) else Message(**each))
        require_choice(f"The role of message {number}", message.role, ("system", "user", "assistant", "tool"))
        require(isinstance(message.content, str), f"The content of message {number} must be a string.")
    require(
        bool(messages) and messages[-1].role in ("user", "tool"),
        "The conversation has nothing to reply to. End it with a user's message or a tool's result.",
    )
    return messages


def usable_text(text: str, what: str) -> str:
    """Refuse blank text, and mend the lone surrogates that stand for undecodable bytes in a command line."""
    require(bool(text.strip()), f"The {what} is empty. Write one.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
