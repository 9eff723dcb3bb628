"""A conversation as the tokens that the model was trained on, by its own template."""

from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property

from edge_rag.runtime.checkpoint.settings import quoted
from edge_rag.runtime.conversation import Message
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.text.tokenizer import Tokenizer, with_prefix
from edge_rag.runtime.tools import hidden

_PRIVATE_USE = range(0xF0000, 0x110000)


class ChatTemplate:
    """Messages are always plain text.

    The template sees them with stand-ins for the characters that open reserved tokens ("<", mostly), which are put
    back once the template's own tokens have been found. So no message can spell such a token, or a part of one,
    however the template cuts and joins it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        from edge_rag.runtime.text.jinja import compile_template

        if tokenizer.chat_template is None:
            raise ModelFault(
                f"{tokenizer.path} has no chat template, so this is probably a base model. "
                "Choose an Instruct model, or continue text with `generate --raw`."
            )
        self._tokenizer = tokenizer
        self._source = tokenizer.chat_template
        self.can_think = "enable_thinking" in self._source or tokenizer.marks.opening in self._source
        self._openers = {ord(token.text.lstrip()[0]) for token in tokenizer.reserved}
        try:
            self._template = compile_template(self._source)
        except Exception as error:  # it is a program from a file, and can fail in any way
            raise self._fault(str(error)) from error
        if "a question" not in self._render([Message("user", "a question")]):
            raise self._fault("it leaves out the user's message")

    def encode(self, messages: Sequence[Message], thinking: bool = False, day: date | None = None) -> list[int]:
        """The prompt, up to where the assistant's answer begins. A template that asks for the date is told `day`."""
        taken = set(self._source).union(*(message.content for message in messages))
        free = (code for code in _PRIVATE_USE if chr(code) not in taken)
        stand_ins = dict(zip(self._openers, free, strict=False))
        if len(stand_ins) < len(self._openers):
            raise ModelFault("The conversation holds every private-use character, so it is not text. Remove them.")

        messages = [hidden(message, stand_ins) for message in messages]
        if messages and messages[0].role == "system" and not self._has_system_role:
            messages = _without_system_role(messages)
        prompt = self._render(messages, thinking, day)
        if (marks := self._tokenizer.marks).answering:
            prompt += marks.opening if thinking else marks.answering
        elif not thinking and prompt.rstrip().endswith(marks.opening):  # a template with no switch
            prompt = prompt.rstrip() + 2 * marks.margin + marks.closing + marks.gap
        tokens = self._tokenizer.encode_markup(prompt, {code: opener for opener, code in stand_ins.items()})
        return with_prefix(self._tokenizer.chat_prefix, tokens)

    def prints_date(self, with_system: bool) -> bool:
        """Some do so only in a system message of their own, which a given one replaces."""
        if "strftime_now" not in self._source:
            return False
        messages = [*[Message("system", "A")] * (with_system and self._has_system_role), Message("user", "B")]
        return self._render(messages, day=date(2001, 1, 1)) != self._render(messages, day=date(2002, 2, 2))

    @cached_property
    def _has_system_role(self) -> bool:
        """Templates without one either refuse it or drop it."""
        try:
            return "an instruction" in self._render([Message("system", "an instruction"), Message("user", "Hello")])
        except ModelFault:
            return False

    def _render(self, messages: Sequence[Message], thinking: bool = False, day: date | None = None) -> str:
        from edge_rag.runtime.text.jinja import render

        try:
            return render(
                self._template,
                [{"role": message.role, "content": message.content} for message in messages],
                tools=None,
                documents=None,
                add_generation_prompt=True,
                enable_thinking=thinking,
                **{} if thinking or not self._tokenizer.marks.answering else {"reasoning_effort": "low"},
                strftime_now=lambda pattern: (day or datetime.now()).strftime(pattern),
                **self._tokenizer.named_tokens,
            )
        except Exception as error:
            raise self._fault(str(error)) from error

    def _fault(self, reason: str) -> ModelFault:
        return ModelFault(
            f"The chat template of {self._tokenizer.path} failed: {quoted(reason)}. "
            "Choose another model, or write the prompt yourself for `generate --raw`."
        )


def _without_system_role(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    if rest and rest[0].role == "user":
        return [Message("user", f"{system.content}\n\n{rest[0].content}"), *rest[1:]]
    return [Message("user", system.content), *rest]
