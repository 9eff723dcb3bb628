"""What the two chat endpoints share: a request as the library or the bare model takes it, and the work of replying."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from edge_rag import Answer, Chat, ContextError, Generation, Library, Message, Model, ModelError, Tool, ToolCall
from edge_rag.serving.footer import footer, without_footer
from edge_rag.serving.jobs import Job, Piece
from edge_rag.serving.refusals import Fields, Json, Refusal

LIBRARY, BARE = "edge-rag", "model"

# Open WebUI asks the chosen model for titles, tags and the like in prompts that open so. They are not for the library.
_HOUSEKEEPING = "### Task:\n"
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}
_MOST_TOOLS = 128
_KEPT_CHATS = 64

History = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Ask:
    model: str
    messages: list[Message]
    max_tokens: int | None
    stop: list[str]
    sampling: Json
    schema: Json | None
    tools: list[Tool]
    tool_choice: Literal["auto", "required"] | Tool
    parallel_tool_calls: bool
    think: bool | None
    library: Json  # options for a question to it

    @classmethod
    def read(cls, body: Fields, messages: list[Message], limit: str, form: Fields, effort: str | None) -> "Ask":
        """The fields that both endpoints spell alike, and those that they do not."""
        if (max_tokens := body.get(limit, int)) is not None and max_tokens < 1:
            raise body.refusal(limit, "must be at least 1.")
        sampling: Json = {name: body.get(name, kind) for name, kind in {**_SAMPLING, "seed": int}.items()}
        think = body.inner("chat_template_kwargs").get("enable_thinking", bool)
        ours = body.inner("edge_rag")
        return cls(
            body.need("model", str),
            messages,
            max_tokens,
            body.strings("stop", 16, 1000),
            {name: value for name, value in sampling.items() if value is not None},
            _schema(form),
            *_tools(body),
            body.get("parallel_tool_calls", bool) is not False,
            think if effort is None else effort not in ("none", "minimal"),
            {name: bool(ours.get(name, bool)) for name in ("deep", "insist")},
        )


class Conversation:
    """A request's messages, with each tool's result in the place of its call: the model is shown no ids."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._ids: list[str] = []  # of the latest calls
        self._places: list[int] = []  # among them, of the results so far

    def say(self, fields: Fields) -> None:
        role: Any = fields.choice("role", "user", "assistant", "system", "developer").replace("developer", "system")
        self.messages.append(Message(role, fields.text("content")))
        self._ids, self._places = [], []

    def call(self, id: str | None, function: Fields) -> None:
        arguments = Fields.parse(function.get("arguments", str) or "{}", function.place("arguments")).values
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant", ""))
            self._ids, self._places = [], []
        if len(self._ids) == _MOST_TOOLS:
            raise function.refusal("name", f"is one call too many: a message may have {_MOST_TOOLS}.")
        calls = (*self.messages[-1].tool_calls, ToolCall(function.need("name", str), arguments))
        self.messages[-1] = replace(self.messages[-1], tool_calls=calls)
        self._ids.append(id or "")

    def result(self, fields: Fields, id: str, content: str) -> None:
        if (given := fields.need(id, str)) not in self._ids or len(self._places) == len(self._ids):
            raise fields.refusal(id, "answers no call of the assistant's message before it.")
        self._places.append(place := self._ids.index(given))
        later = sum(other > place for other in self._places)
        self.messages.insert(len(self.messages) - later, Message("tool", fields.text(content)))


class Replier:
    """`max_tokens` is the bare model's where a request gives none; with None, it may fill the context."""

    def __init__(
        self, library: Library, model: Model, paths: Sequence[str], max_tokens: int | None, lists_sources: bool
    ) -> None:
        self._library, self._model, self._paths = library, model, paths
        self._max_tokens, self._lists_sources = max_tokens or model.context, lists_sources
        self.names = LIBRARY, re.split(r"[/\\]", model.name.rstrip("/\\"))[-1].removesuffix(".gguf")
        # A chat knows which documents its turns came from, which a client's copy of the history does not.
        self._chats: dict[History, Chat] = {}

    def check_name(self, name: str) -> None:
        if name not in (*self.names, BARE, self._model.name):
            remedy = f"Use {LIBRARY!r} to answer from the library, or {BARE!r} for {self.names[1]} alone."
            raise Refusal(f"There is no model {name[:80]!r}. {remedy}", "model", status=404, code="model_not_found")

    def work(self, ask: Ask, job: Job) -> Callable[[], Generation]:
        """Refuses now what it can. The result's text is all the pieces that the job reports."""
        self.check_name(ask.model)
        if not ask.messages or ask.messages[-1].role not in ("user", "tool"):
            raise Refusal("There is nothing to reply to. End with a user's message or a tool's result.", "messages")
        try:
            if ask.model == LIBRARY and not ask.messages[-1].content.startswith(_HOUSEKEEPING):
                return self._from_library(ask, job)
            return self._from_model(ask, job)
        except ModelError as error:  # its template refused the conversation
            raise Refusal(str(error), "messages") from error

    def _from_model(self, ask: Ask, job: Job) -> Callable[[], Generation]:
        messages = ask.messages
        if ask.schema is not None:  # OpenAI's models are shown it, so clients put their instructions there
            told = f"Answer with JSON that fits this schema:\n{json.dumps(ask.schema, ensure_ascii=False)}"
            start = next(at for at, message in enumerate(messages) if message.role != "system")
            messages = [*messages[:start], Message("system", told), *messages[start:]]
        stream = self._model.stream(
            messages,
            stop=ask.stop,
            schema=ask.schema,
            tools=ask.tools,
            tool_choice=ask.tool_choice,
            parallel_tool_calls=ask.parallel_tool_calls,
            think=ask.think,
            on_reasoning=lambda text: job.report(Piece(text, is_reasoning=True)),
            cancel=job.cancel,
            max_tokens=ask.max_tokens or self._max_tokens,
            **ask.sampling,
        )
        if ask.max_tokens:
            self._check_room(self._model.count(messages, tools=ask.tools, think=ask.think), ask.max_tokens)

        def work() -> Generation:
            for text in stream:
                job.report(Piece(text))
            return stream.result()

        return work

    def _from_library(self, ask: Ask, job: Job) -> Callable[[], Generation]:
        """Tools that need not be called are not, since some front ends offer theirs to every model."""
        if ask.schema is not None or ask.tool_choice != "auto" or ask.messages[-1].role == "tool":
            raise Refusal(f"{LIBRARY!r} answers in prose. For tools and JSON, use the model {BARE!r}.", "model")
        history, question = _turns(ask.messages)
        self._check_room(self._model.count(question), ask.max_tokens or 1)
        options: Json = ask.sampling | ask.library | ({"max_tokens": ask.max_tokens} if ask.max_tokens else {})

        def work() -> Answer:
            chat = self._chats.pop(history, None) or Chat(self._library, self._model, history=history)
            chat.paths = self._paths
            stream = chat.stream(question, cancel=job.cancel, **options)
            for text in () if ask.stop else stream:
                job.report(Piece(text))
            answer = _stopped(stream.result(), ask.stop)
            if chat.history:
                self._chats[tuple((asked.strip(), said.strip()) for asked, said in chat.history)] = chat
            if len(self._chats) > _KEPT_CHATS:
                del self._chats[next(iter(self._chats))]
            ending = footer(answer) if self._lists_sources else ""
            if unsent := answer.text * bool(ask.stop) + ending:
                job.report(Piece(unsent))
            return replace(answer, text=answer.text + ending)

        return work

    def _check_room(self, prompt_tokens: int, max_tokens: int) -> None:
        if prompt_tokens + max_tokens > self._model.context:
            raise ContextError(
                f"The prompt's {prompt_tokens:,} tokens and a reply of {max_tokens:,} do not fit the context of "
                f"{self._model.context:,}. Shorten either, or start the server with a larger --context."
            )


def _turns(messages: Sequence[Message]) -> tuple[History, str]:
    """The finished turns as a `Chat` keeps them, with no footers and none that was declined; and the question."""
    history, question = [], ""
    for message in messages:
        if message.role == "user":
            question = message.content.strip()
        elif message.role == "assistant" and question and message.content.strip():
            if (answer := without_footer(message.content)) is not None:
                history.append((question, answer.strip()))
            question = ""
    return tuple(history), question


def _stopped(answer: Answer, stop: Sequence[str]) -> Answer:
    if not (ends := [answer.text.index(each) for each in stop if each and each in answer.text]):
        return answer
    end = min(ends)
    kept = tuple(replace(each, end=min(each.end, end)) for each in answer.citations if each.start < end)
    return replace(answer, text=answer.text[:end], citations=kept, stop_reason="stop")


def _schema(form: Fields) -> Json | None:
    match form.choice("type", "text", "json_object", "json_schema"):
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            return (form.inner("json_schema") if "json_schema" in form.values else form).need("schema", dict)
    return None


def _tools(body: Fields) -> tuple[list[Tool], Literal["auto", "required"] | Tool]:
    """Those that OpenAI would run itself, such as a web search, are never called."""

    def function(fields: Fields) -> Fields:
        return fields.inner("function") if "function" in fields.values else fields

    tools = [
        Tool(each.need("name", str), each.get("description", str) or "", each.get("parameters", dict) or {})
        for each in (function(tool) for tool in body.each("tools") if tool.need("type", str) == "function")
    ]
    if len(tools) > _MOST_TOOLS:
        raise body.refusal("tools", f"may have at most {_MOST_TOOLS} functions.")
    if isinstance(body.values.get("tool_choice"), dict):
        name = function(body.inner("tool_choice")).need("name", str)
        if not (named := [tool for tool in tools if tool.name == name]):
            raise body.refusal("tool_choice", "names a function that is not among the tools.")
        return tools, named[0]
    choice = body.choice("tool_choice", "auto", "none", "required")
    return [] if choice == "none" else tools, "required" if choice == "required" else "auto"
