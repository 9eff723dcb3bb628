"""Tool calls, in one form for every model: a JSON object between <tool_call> marks.

Qwen and SmolLM3 were trained on that form, and have a token for each mark. Other models are told of it in the system
message. For all of them a grammar holds a call to its tool's schema, so no template needs to know of tools.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from edge_rag.runtime.conversation import Grammar, Message, Tool, ToolCall, json_rule
from edge_rag.runtime.errors import InputFault, require

CALL, END_OF_CALL, RESULT, END_OF_RESULT = MARKS = "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class _Mark(str):
    """Text that is written as the vocabulary's reserved token."""


@dataclass(frozen=True)
class _Marked(Message):
    parts: tuple[str, ...] = ()  # of the content


def hidden(message: Message, stand_ins: Mapping[int, int]) -> Message:
    """With stand-ins in all of its text, but not in our marks."""
    parts = message.parts if isinstance(message, _Marked) else [message.content]
    return Message(
        message.role, "".join(part if isinstance(part, _Mark) else part.translate(stand_ins) for part in parts)
    )


class Calling:
    """The form for one vocabulary. `tokens` has the id of each mark that is a reserved token there."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens

    def plain(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        """What any template can write: a system message at the start or none, and then turns that alternate."""
        first = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        turns: list[tuple[Literal["system", "user", "assistant"], list[str]]]
        turns = [("system", [message.content]) for message in messages[:first]]
        turns += [("system", self._described(tools))] if tools else []
        turns += [
            ("assistant" if each.role == "assistant" else "user", self._worded(each)) for each in messages[first:]
        ]
        merged: list[Message] = []
        for role, group in groupby(turns, lambda turn: turn[0]):
            parts = tuple(part for _, some in group for part in ("\n\n", *some))[1:]
            is_marked = any(isinstance(part, _Mark) for part in parts)
            merged.append(_Marked(role, "".join(parts), parts=parts) if is_marked else Message(role, "".join(parts)))
        return merged

    def grammar(
        self, tools: Sequence[Tool], must_call: bool, several: bool, schema: Mapping[str, Any] | None
    ) -> Grammar:
        """For calls of `tools`, or unless one `must_call`, for an answer: free text, or JSON that fits a `schema`."""
        require(len({tool.name for tool in tools}) == len(tools), "Two tools have the same name. Rename one.")
        opening, closing = (
            f'("{mark}" | <[{self._tokens[mark]}]>)' if mark in self._tokens else f'"{mark}"'
            for mark in (CALL, END_OF_CALL)
        )
        if must_call:
            rules = [f"start: {opening} calls"]
        elif schema is not None:
            rules = [f"start: answer | {opening} calls", f"answer: {json_rule(schema)}"]
        else:
            by_token = f" | TEXT <[{self._tokens[CALL]}]> calls" if CALL in self._tokens else ""
            rules = [f"start: TEXT | spelt calls{by_token}", f'spelt[lazy]: TEXT "{CALL}"', r"TEXT: /(.|\n)*/"]
        rules.append(rf'calls: call ("\n" {opening} call)*' if several else "calls: call")
        rules.append(rf'call: "\n" ({" | ".join(f"tool{at}" for at in range(len(tools)))}) "}}\n" {closing}')
        for at, tool in enumerate(tools):
            start = f'{{"name": {_json(tool.name)}, "arguments": '
            arguments = json_rule({**(tool.parameters or _NO_ARGUMENTS), "type": "object"}, lenient=True)
            rules += [f"tool{at}: {_json(start)} arguments{at}", f"arguments{at}: {arguments}"]
        return Grammar("\n".join(rules), "schema of a tool")

    def _mark(self, text: str) -> str:
        return _Mark(text) if text in self._tokens else text

    def _described(self, tools: Sequence[Tool]) -> list[str]:
        listed = "\n".join(_json({"type": "function", "function": vars(tool)}) for tool in tools)
        return [
            f"# Tools\n\nYou may call these functions to help the user:\n\n<tools>\n{listed}\n</tools>\n\n"
            "To call a function, reply with its name and arguments as a JSON object, in these tags:\n",
            self._mark(CALL),
            '\n{"name": <function name>, "arguments": <JSON object>}\n',
            self._mark(END_OF_CALL),
        ]

    def _worded(self, message: Message) -> list[str]:
        if message.role == "tool":
            return [self._mark(RESULT), f"\n{message.content}\n", self._mark(END_OF_RESULT)]
        parts = [message.content]
        for call in message.tool_calls:
            parts += ["\n"] * (parts[-1][-1:] not in ("", "\n"))
            parts += [self._mark(CALL), f"\n{_json(vars(call))}\n", self._mark(END_OF_CALL)]
        return parts


def read_calls(text: str) -> tuple[ToolCall, ...]:
    """The calls in what a model wrote from its first mark on. One that was cut short is left out."""
    calls = []
    for line in text.split("\n")[1::3]:  # the grammar puts each mark and each call on a line
        try:
            calls.append(ToolCall(**json.loads(line)))
        except (ValueError, RecursionError):
            break
    return tuple(calls)


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputFault(f"A tool or a call of one is not JSON: {error}. Correct it.") from error
