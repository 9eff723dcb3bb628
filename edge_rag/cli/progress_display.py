"""Progress on stderr: a bar with rate and time left on a terminal, and an occasional line in a log."""

import os
import sys
from time import monotonic

from edge_rag.cli.output import printable, warn
from edge_rag.runtime import Progress

_QUIET_S = 0.5  # work that is over sooner shows nothing
_TERMINAL_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 5.0


class ProgressDisplay:
    """A progress callback. Leaving its `with` block, or `clear()`, wipes the bar."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._latest: Progress | None = None
        self._started = self._next_draw = 0.0
        self._done_at_start = 0
        self._drawn_columns = 0

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, event: Progress) -> None:
        if event.stage == "notice":
            self.clear()
            warn(event.message)
            return
        now, latest = monotonic(), self._latest
        if latest is None or (latest.stage, latest.total) != (event.stage, event.total) or event.done < latest.done:
            self.clear()
            self._started, self._next_draw, self._done_at_start = now, now + _QUIET_S, event.done
        self._latest = event
        if event.done == event.total:
            self.clear()
        elif now >= self._next_draw:
            self._next_draw = now + (_TERMINAL_INTERVAL_S if self._on_terminal else _LOG_INTERVAL_S)
            self._draw(event, now - self._started)

    def clear(self) -> None:
        if self._drawn_columns:
            print("\r" + " " * self._drawn_columns, end="\r", file=sys.stderr, flush=True)
            self._drawn_columns = 0

    def _draw(self, event: Progress, elapsed: float) -> None:
        from tqdm import tqdm

        columns = _columns() if self._on_terminal else None
        bar = " |{bar}|" if columns else ""
        counts = "{percentage:3.0f}%" + bar + " {rate_noinv_fmt}, {remaining} left"
        message = " ".join(printable(event.message).split())
        if columns and len(message) > (room := max(columns - 40, 12)):
            message = message[: room - 3] + "..."
        line = tqdm.format_meter(
            event.done,
            event.total or 0,
            elapsed,
            ncols=columns,
            prefix=message,
            ascii="utf" not in sys.stderr.encoding.lower(),
            unit="B" if event.unit == "bytes" else f" {event.unit}",
            unit_scale=True,
            bar_format="{desc} " + (counts if event.total else "{n_fmt}{unit}, {rate_noinv_fmt}"),
            initial=self._done_at_start,
        )
        if columns:
            print("\r" + line + " " * (0 if event.total else columns - len(line)), end="", file=sys.stderr, flush=True)
            self._drawn_columns = columns
        else:
            warn(line)


def _columns() -> int:
    """One fewer than the terminal has, because some terminals wrap as soon as the last is written."""
    try:
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    except OSError:  # Windows calls NUL a terminal
        return 79
