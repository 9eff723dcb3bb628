"""Errors as OpenAI's clients expect them, and a request's JSON read with its types checked."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NoReturn, Self, TypeVar

from starlette.responses import Response

from edge_rag import ContextError, EdgeRagError, InputError, LibraryError

T = TypeVar("T")
Json = dict[str, Any]

_KINDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextError):
            return cls(str(error), code="context_length_exceeded")
        if isinstance(error, InputError):
            return cls(str(error))
        if isinstance(error, LibraryError):
            return cls(str(error), status=409, code="library_unavailable")
        if not isinstance(error, EdgeRagError):
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
            error = EdgeRagError("edge-rag failed unexpectedly. Please report what the server printed.")
        return cls(str(error), status=500, code="server_error")

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        """OpenAI's clients would repeat a 409 or a 500 twice, in vain."""
        advice = {429: {"retry-after": "5"}, 401: {"www-authenticate": "Bearer"}}
        return json_response(self.body, self.status, advice.get(self.status, {"x-should-retry": "false"}))


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that a lone surrogate in a request or a file's name cannot fail it."""
    return Response(json.dumps(body), status, headers, "application/json")


class Fields:
    """A JSON object at the place `where` in a request. A null field is an absent one, and unknown ones are ignored."""

    def __init__(self, value: object, where: str = "") -> None:
        if not isinstance(value, dict):
            raise Refusal(f"{where or 'The body'} must be a JSON object.", where or None)
        self.values: Json = value
        self._where = where

    @classmethod
    def parse(cls, text: bytes | str, where: str = "") -> Self:
        def refuse(constant: str) -> NoReturn:
            raise ValueError(f"{constant} is not a number")

        try:
            return cls(json.loads(text, parse_constant=refuse), where)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{where or 'The body'} is not valid JSON: {error}.", where or None) from error

    def place(self, name: str) -> str:
        return f"{self._where}.{name}" if self._where else name

    def refusal(self, name: str, complaint: str) -> Refusal:
        return Refusal(f"{self.place(name)} {complaint}", self.place(name))

    def get(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.values.get(name)
        if type(value) not in (type(None), kind, *[int] * (kind is float)):
            raise self.refusal(name, f"must be {_KINDS.get(kind, 'a JSON object')}.")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.refusal(name, "is missing.")
        return value

    def choice(self, name: str, *allowed: str) -> str:
        """The first is the default."""
        if (value := self.get(name, str) or allowed[0]) not in allowed:
            raise self.refusal(name, f"must be one of {', '.join(allowed)}, not {value[:40]!r}.")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self.place(name))

    def each(self, name: str) -> list["Fields"]:
        return [Fields(item, f"{self.place(name)}[{at}]") for at, item in enumerate(self.get(name, list) or ())]

    def strings(self, name: str, most: int, longest: int) -> list[str]:
        """A list of them, or one alone."""
        value = self.values.get(name)
        items = [value] if isinstance(value, str) else self.get(name, list) or []
        if len(items) > most or not all(isinstance(item, str) and len(item) <= longest for item in items):
            raise self.refusal(name, f"must be at most {most:,} strings, each of at most {longest:,} characters.")
        return items

    def text(self, name: str) -> str:
        """A string, or a list of parts. A picture or a file is refused, and never fetched."""
        if not isinstance(self.values.get(name), list):
            return self.get(name, str) or ""
        parts = self.each(name)
        for part in parts:
            if part.need("type", str) not in ("text", "input_text", "output_text"):
                raise part.refusal("type", "is not text, which is all that this server reads. Send the part as text.")
        return "\n".join(part.need("text", str) for part in parts)

    def refuse_any(self, remedy: str, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.refusal(name, f"is not supported. {remedy}")
