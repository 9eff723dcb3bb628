"""The dialect of Jinja that chat templates are written in, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from edge_rag.runtime.text.limits import MOST_CHARACTERS, LimitedEnvironment, limited


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str) -> Template:
    if len(source) > MOST_CHARACTERS:
        raise TemplateError(f"it is longer than {MOST_CHARACTERS:,} characters")
    # The optimizer would take longer than any render that it could shorten.
    environment = LimitedEnvironment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


def render(template: Template, messages: Sequence[Mapping[str, str]], **variables: object) -> str:
    with limited([len(message["content"]) for message in messages]):
        return template.render(messages=messages, **variables)
