"""Final states kept from ordinary use, until there are enough to fit a head to.

The file is a run of records: a CRC-32, then a state in F16. The CRC starts from the format's version and the
checkpoint's fingerprint, so a record of another version or checkpoint is dropped as a damaged one is.
"""

import os
import weakref
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint

VERSION = 1
HELD_OUT = 256  # the last to arrive
ENOUGH = 2048 + HELD_OUT
MOST_FROM_ONE_LOAD = ENOUGH // 3  # so that no one long document decides the head


class Gathered:
    """Several processes may add at once. A state that is there already, as a repeated prompt's are, is left out."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self._record = np.dtype([("crc", "<u4"), ("state", "<f2", checkpoint.graph.width)])
        self._seed = zlib.crc32(f"edge-rag states {VERSION} {checkpoint.fingerprint}".encode())
        self._seen = set(self._read()["crc"].tolist())
        self._goal = min(self.count + MOST_FROM_ONE_LOAD, ENOUGH)

    @property
    def count(self) -> int:
        return len(self._seen)

    @property
    def wants_more(self) -> bool:
        return self.count < self._goal

    def watch(self, engine: NativeEngine) -> None:
        """Add the state of every token that the engine runs, until this load has given its share."""
        backend = engine.backend
        watched = weakref.proxy(backend)  # no cycle, so that a closed model's memory goes at once

        def add(states: NDArray[np.float32]) -> None:
            self.add(states)
            if not self.wants_more:
                watched.observer = None

        backend.observer = add

    def add(self, states: NDArray[np.float32]) -> None:
        """Never fails: an answer matters more."""
        records = np.empty(len(states), self._record)
        with np.errstate(over="ignore"):
            records["state"] = states
        records["crc"] = [zlib.crc32(state, self._seed) for state in records["state"]]
        fresh = []
        for record in records[np.isfinite(records["state"]).all(axis=1)]:
            if self.wants_more and (crc := int(record["crc"])) not in self._seen:
                self._seen.add(crc)
                fresh.append(record.tobytes())
        try:
            if fresh:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                # Only the owner may read it, since a state gives away much about its text.
                with open(self.path, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(b"".join(fresh))
        except OSError:
            self._goal = 0

    def states(self) -> NDArray[np.float32]:
        return self._read()["state"].astype(np.float32)

    def _read(self) -> NDArray[np.void]:
        """The distinct records, in order. The file is cut at the first bad one, so that the next starts in step."""
        size = self._record.itemsize
        try:
            with self.path.open("r+b") as file:
                data = file.read(2 * ENOUGH * size)
                records = np.frombuffer(data, self._record, len(data) // size)
                good = 0
                while good < len(records) and zlib.crc32(records["state"][good], self._seed) == records["crc"][good]:
                    good += 1
                if good * size < len(data):
                    file.truncate(good * size)
        except OSError:
            return np.empty(0, self._record)
        return records[np.sort(np.unique(records["crc"][:good], return_index=True)[1])[:ENOUGH]]
