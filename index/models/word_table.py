"""The vectors of a large vocabulary, read from the checkpoint as they are needed.

They are nine tenths of a small multilingual model, and a text needs a hundred of them.
"""

import json
import mmap
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.index.errors import IndexFault

_NAMES = ("embeddings.word_embeddings.weight", "embeddings.tok_embeddings.weight")
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class WordTable:
    def __init__(self, weights: Path) -> None:
        self._file = file = weights.open("rb")
        weakref.finalize(self, file.close)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entry = next(entry for name, entry in header.items() if name.endswith(_NAMES))
        if entry["dtype"] not in _STORED_AS:
            raise IndexFault(f"The words of {weights} are stored as {entry['dtype']}. Name an unquantized model.")
        self._type, self._shape = np.dtype(_STORED_AS[entry["dtype"]]), entry["shape"]
        self._start = file.tell() + entry["data_offsets"][0]

    def rows(self, ids: list[int]) -> NDArray[np.float32]:
        """The file is mapped for each call, since what a lasting map had touched would count as memory in use."""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            rows = np.ndarray(self._shape, self._type, mapped, self._start)[ids]
        if self._type.kind == "u":
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32)
