"""The real `edge-rag serve` on a free port of loopback, and plain HTTP to it. The tests use this too."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import IO, Any


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[str]
    port: int
    banner: str
    _errors: IO[str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def errors(self) -> str:
        self._errors.seek(0)
        return self._errors.read()

    @contextmanager
    def sent(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPConnection]:
        """Leaving the block hangs up. With no body it is a GET."""
        data = body if body is None or isinstance(body, bytes | Iterator) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): headers[name] for name in headers}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", f"/v1/{path}", data, headers)
            yield connection

    @contextmanager
    def opened(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPResponse]:
        with self.sent(path, body, **headers) as connection, connection.getresponse() as response:
            yield response

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.opened(path, body, **headers) as response:
            return response.status, json.load(response)


@contextmanager
def served(*arguments: object, program: Sequence[str] = (sys.executable, "-m", "edge_rag")) -> Iterator[Served]:
    command = [*program, "serve", "--port", "0", *map(str, arguments)]
    with (
        tempfile.TemporaryFile("a+", encoding="utf-8") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8") as process,
    ):
        try:
            assert process.stdout
            banner = ""
            while "Ctrl-C" not in banner and (line := process.stdout.readline()):
                banner += line
            if not (port := re.search(r":(\d+)/v1", banner)):
                errors.seek(0)
                raise RuntimeError(f"The server did not start: {errors.read()}")
            yield Served(process, int(port[1]), banner, errors)
        finally:
            process.terminate()


def events(response: HTTPResponse) -> Iterator[Any]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def contents(response: HTTPResponse) -> Iterator[str]:
    """The pieces of a streamed chat completion."""
    deltas = (choice["delta"] for chunk in events(response) for choice in chunk["choices"])
    return (delta["content"] for delta in deltas if delta.get("content"))
