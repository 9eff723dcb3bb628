"""One model, and streams that are read on several threads."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace

from edge_rag.runtime.conversation import Generation

Pieces = Generator[str, None, Generation]

_POLL_S = 0.05


class _Turn:
    """A run, and what it has made that its reader has yet to take."""

    def __init__(self, run: Pieces, cancelled: threading.Event, per_thread: bool) -> None:
        self.per_thread = per_thread
        self.cancelled = cancelled
        self.reader = threading.current_thread()
        self.pieces: deque[str] = deque()
        self.end: Generation | BaseException | None = None
        self._run = run

    def advance(self) -> None:
        try:
            self.pieces.append(next(self._run))
        except StopIteration as stop:
            self.end = stop.value
        except BaseException as error:
            self.end = error
            if not isinstance(error, Exception):
                raise


class Turns:
    """The KV cache holds one run. Whoever needs it next first finishes that run, keeping the pieces for its reader.

    So nobody waits for a slow reader, and a stream that is never read again blocks nothing. Only a run that is
    `per_thread` is taken to be abandoned, and left unfinished, when its reader's thread starts another. `lock` guards
    the model, and is reentrant.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._current: Callable[[], _Turn | None] = lambda: None  # weak, so that a dropped stream is forgotten
        self._waiting: set[object] = set()

    def take(
        self, run: Pieces, cancelled: threading.Event, unstarted: Callable[[], Generation], per_thread: bool
    ) -> Pieces:
        """`run`, once its turn has come; or what `unstarted` returns, if it is cancelled before then."""
        turn, taken = _Turn(run, cancelled, per_thread), ""
        with self._queued(turn):
            while not self._begin(turn):
                if cancelled.is_set():
                    return unstarted()
        while True:
            turn.reader = threading.current_thread()
            end = turn.end  # read first: every piece is there by the time that it is set
            if turn.pieces and not cancelled.is_set():
                taken += (piece := turn.pieces.popleft())
                yield piece
            elif isinstance(end, BaseException):
                raise end
            elif end is not None:
                return replace(end, text=taken, stop_reason="cancelled", notices=()) if turn.pieces else end
            else:
                with self._held() as held:
                    if held and turn.end is None and (cancelled.is_set() or not turn.pieces):
                        turn.advance()

    def survive_fork(self) -> bool:
        """In a child, which has only the thread that forked. False if another was in the middle of using the model."""
        self._waiting.clear()
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return True
        self.lock, self._current = threading.RLock(), lambda: None
        return False

    @contextmanager
    def spare(self) -> Iterator[Callable[[], bool] | None]:
        """The model, for work that can be skipped: None if it is busy, or else a test of whether to give way."""
        with self._held() as held:
            turn = self._current()
            is_free = held and (turn is None or turn.end is not None or turn.cancelled.is_set())
            yield (lambda: bool(self._waiting)) if is_free else None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """The model, for work on its KV cache that is not a run."""
        with self._queued(object()), self.lock:
            while other := self._unfinished():
                other.advance()
            yield

    def _begin(self, turn: _Turn) -> bool:
        with self._held() as held:
            if held and (other := self._unfinished()):
                other.advance()
            elif held:
                self._current = weakref.ref(turn)
                self._waiting.discard(turn)
                turn.advance()
                return True
        return False

    def _unfinished(self) -> _Turn | None:
        turn = self._current()
        is_abandoned = turn and turn.per_thread and turn.reader is threading.current_thread()
        return turn if turn and turn.end is None and not is_abandoned else None

    @contextmanager
    def _queued(self, waiter: object) -> Iterator[None]:
        self._waiting.add(waiter)
        try:
            yield
        finally:
            self._waiting.discard(waiter)

    @contextmanager
    def _held(self) -> Iterator[bool]:
        held = self.lock.acquire(timeout=_POLL_S)
        try:
            yield held
        finally:
            if held:
                self.lock.release()
