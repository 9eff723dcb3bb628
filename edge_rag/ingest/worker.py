"""The process that parses files, so that a parser which crashes or hangs takes nothing else with it.

It reads pickled `Job`s from its standard input. It answers each with lists of sections and then one `Outcome`.
"""

import hashlib
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Literal, NamedTuple

from edge_rag import readers
from edge_rag.readers import limits
from edge_rag.readers.cleaning import clean
from edge_rag.readers.source import Reading, Section, Skipped, Source, Unreadable, check_text
from edge_rag.runtime import format_size

NO_TEXT = "no text"
_BATCH_CHARACTERS = 1 << 18
_BATCH_SECONDS = 1.0


class Job(NamedTuple):
    path: str
    # The checksum of the version that the library holds, which need not be parsed again.
    known_checksum: str = ""
    passwords: Sequence[str] = ()
    is_named: bool = False


class Outcome(NamedTuple):
    """A file that "failed" will fail until it changes; one that was "interrupted" may not."""

    kind: Literal["read", "same", "skipped", "failed", "interrupted"]
    # For a file that was read, the parts that were not.
    reason: str = ""
    format: str = ""
    checksum: str = ""


def main() -> None:
    # Parsers print, and on Windows some libraries hang while loading if another thread is reading standard input.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()

    def send(reply: list[Section] | Outcome | int) -> None:
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    send(os.getpid())
    while True:
        send(perform(jobs.get(), send))


def _listen(requests: IO[bytes], jobs: "queue.SimpleQueue[Job]") -> None:
    """Ends the process when its parent goes, even in the middle of a file."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        os._exit(0)


def perform(job: Job, send: Callable[[list[Section]], None]) -> Outcome:
    try:
        # Without O_NONBLOCK, a file that has become a pipe since it was listed would never open.
        with open(
            job.path, "rb", opener=lambda path, flags: os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
        ) as file:
            return _read(job, file, send)
    except Skipped as kind:
        return Outcome("skipped", str(kind))
    except Unreadable as fault:
        return Outcome("failed", clean(str(fault)))
    except MemoryError:
        return Outcome("interrupted", "needs more memory than is free")
    except OSError as error:
        return Outcome("interrupted", f"cannot be opened: {error.strerror or error}")


def _read(job: Job, file: IO[bytes], send: Callable[[list[Section]], None]) -> Outcome:
    before = os.fstat(file.fileno())
    if before.st_size > limits.FILE_BYTES:
        raise Unreadable(f"is larger than the limit of {format_size(limits.FILE_BYTES)}; split it")
    _let_clock_tick(before)
    checksum = checksum_of(file, send) if job.known_checksum else ""
    if checksum and checksum == job.known_checksum:
        return Outcome("same", checksum=checksum)

    batches = _Batches(send)
    name = os.path.basename(job.path)
    reading = Reading(job.passwords, name * job.is_named, sign_of_life=batches.send_if_due)
    source = Source(name, file, before.st_size, reading)
    format_name = readers.detect_format(source)
    for section in readers.read(source):
        batches.add(section)
    warnings = source.reading.warnings
    unread = clean("; ".join(warnings[:3]) + (f"; and {len(warnings) - 3} more" if warnings[3:] else ""))
    if not batches.has_text:
        return Outcome("failed", unread) if unread else Outcome("skipped", NO_TEXT)
    batches.send()
    checksum = checksum or checksum_of(file, send)
    # If it was written to meanwhile, the checksum may be of another version than the text.
    is_steady = os.fstat(file.fileno()).st_mtime_ns == before.st_mtime_ns
    return Outcome("read", unread, format_name, checksum if is_steady else "")


class _Batches:
    """Sends sections a batch at a time. An empty batch shows that the parser has not hung."""

    def __init__(self, send: Callable[[list[Section]], None]) -> None:
        self.has_text = False
        self._send = send
        self._batch: list[Section] = []
        self._characters = self._sent = 0
        self._due = time.monotonic() + _BATCH_SECONDS

    def add(self, section: Section) -> None:
        if section.text:
            self._batch.append(section)
            self._characters += len(section.text)
            self.has_text |= not section.text.isspace()
            check_text(self._characters)
        if self._characters - self._sent > _BATCH_CHARACTERS:
            self.send()

    def send_if_due(self) -> None:
        if time.monotonic() > self._due:
            self.send()

    def send(self) -> None:
        self._send(self._batch)
        self._batch, self._sent, self._due = [], self._characters, time.monotonic() + _BATCH_SECONDS


def _let_clock_tick(status: os.stat_result) -> None:
    """Two writes in one tick of the file system's clock leave the same time, so a new file is read after the tick."""
    tick = 0.02 if status.st_mtime_ns % 10**7 else 2.0
    age = time.time() - status.st_mtime
    if 0 <= age < tick:
        time.sleep(tick - age)


def checksum_of(file: IO[bytes], send: Callable[[list[Section]], None] = lambda _: None) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    for count, block in enumerate(iter(lambda: file.read(1 << 20), b""), 1):
        digest.update(block)
        if count % 32 == 0:
            send([])  # A sign of life, from a slow disk.
    return digest.hexdigest()[:32]
