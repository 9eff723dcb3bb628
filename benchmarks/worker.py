"""An object in a process of its own, and perhaps in another Python, whose methods are called through a pipe.

That Python need not have edge-rag, so this file imports nothing of it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent


class Worker:
    """Runs `module`, which must end in `serve`. What it prints goes to `log`."""

    def __init__(self, python: str, module: str, log: Path) -> None:
        with log.open("a") as file:
            self._process = subprocess.Popen(
                [python, "-m", module], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=file, text=True
            )
        self.pid = self._process.pid
        self._log = log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def call(self, method: str, **arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments], default=str), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"`{method}` failed in its own process: see {self._log}.")
        return json.loads(reply)


def serve(make: type) -> None:
    """Answer a `Worker` until it leaves, and then close the object."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    served = make()
    for method, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(served, method)(**arguments)), file=replies, flush=True)
    served.close()
