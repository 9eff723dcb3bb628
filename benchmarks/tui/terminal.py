"""A program in a pseudo-terminal, with the time at which each piece of its output arrived."""

import contextlib
import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import pexpect
import pyte

COLUMNS, ROWS = 80, 24
_PATIENCE_S = 60


class Terminal:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.started = time.perf_counter()
        self._output: list[tuple[float, bytes]] = []
        environment = {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor", **environment}
        self._child = pexpect.spawn(sys.executable, list(arguments), env=environment, dimensions=(ROWS, COLUMNS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._child.kill(9)
        self._child.close()

    def send(self, keys: str) -> float:
        now = time.perf_counter()
        os.write(self._child.child_fd, keys.encode())
        return now

    def wait_for(self, wanted: str | Callable[[bytes], object]) -> float:
        """When new output first holds `wanted`, a regular expression or a test of that output."""
        holds = re.compile(wanted.encode()).search if isinstance(wanted, str) else wanted
        deadline, recent = time.perf_counter() + _PATIENCE_S, b""
        while not holds(recent):
            if time.perf_counter() > deadline:
                raise TimeoutError(f"{wanted} did not appear on:\n{next(self.screens([deadline]))}")
            recent = recent[-20_000:] + self._read(1)
        return self._output[-1][0]

    def has_shown(self, text: str) -> bool:
        return any(text.encode() in data for _, data in self._output)

    def pause(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while (left := deadline - time.perf_counter()) > 0:
            self._read(left)

    def screens(self, moments: Sequence[float]) -> Iterator[str]:
        """The screen at each of these rising times. It is emulated afterwards, so as not to take CPU from the app."""
        screen = pyte.Screen(COLUMNS, ROWS)
        stream, fed = pyte.ByteStream(screen), 0
        for moment in moments:
            while fed < len(self._output) and self._output[fed][0] <= moment:
                stream.feed(self._output[fed][1])
                fed += 1
            yield "\n".join(screen.display)

    def _read(self, timeout: float) -> bytes:
        if not select.select([self._child.child_fd], [], [], timeout)[0]:
            return b""
        data = os.read(self._child.child_fd, 1 << 16)
        self._output.append((time.perf_counter(), data))
        return data
