"""What every benchmark stands on: its command line, saved results, workers, cold reads and intervals.

Peers import this in a Python of their own, so it needs only the standard library.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "benchmarks" / "results"


def command_line(description: str | None, quick: str, questions: int | None = None) -> argparse.ArgumentParser:
    """With `--fresh`, and `--quick`, which `quick` describes. It stands for so many `--questions`, if that is given."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if questions:
        parser.add_argument(
            "--quick", action="store_const", const=questions, dest="questions", default=argparse.SUPPRESS, help=quick
        )
    else:
        parser.add_argument("--quick", action="store_true", help=quick)
    parser.add_argument("--fresh", action="store_true", help="forget saved results")
    return parser


class ResultsLog:
    """Saved as they arrive, so that a run resumes: a JSON line each, in `results/NAME.jsonl`."""

    def __init__(self, name: str, fresh: bool = False) -> None:
        FOLDER.mkdir(exist_ok=True)
        self.path = FOLDER / f"{name}.jsonl"
        if fresh:
            self.path.unlink(missing_ok=True)
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.results: dict[str, Any] = {row["key"]: row["value"] for row in map(json.loads, lines)}

    def measure(self, key: str, run: Callable[[], Any]) -> Any:
        """The saved result for a key; `run` makes it if there is none."""
        if key not in self.results:
            self.results[key] = run()
            with self.path.open("a") as file:
                file.write(json.dumps({"key": key, "value": self.results[key]}) + "\n")
        return self.results[key]


class Worker:
    """An object in a process of its own, and perhaps in another Python, whose methods are called through a pipe.

    `module` must end in `serve`. What it prints goes to `log`.
    """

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


def evict(path: Path, offset: int = 0, size: int = 0) -> None:
    """Make the next read of `size` bytes from `offset`, or of all of them, come from the disk. Linux only."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def share(outcomes: Sequence[bool]) -> str:
    """A percentage with its 95% Wilson interval."""
    if not (n := len(outcomes)):
        return "none to count"
    z, p = 1.96, sum(outcomes) / n
    centre, half = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = (abs(centre + sign * half) / (1 + z * z / n) for sign in (-1, 1))
    return f"{p:.1%} ({low:.1%} to {high:.1%}; {sum(outcomes)} of {n})"


def gain(differences: Sequence[int]) -> str:
    """The mean of paired differences, in points, with its 95% interval."""
    return f"{100 * mean(differences):.1f} ± {196 * stdev(differences) / math.sqrt(len(differences)):.1f} points"
