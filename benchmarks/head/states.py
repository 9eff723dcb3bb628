"""The final states on which heads are fitted and compared. They are computed once, by our engine on `q4` weights."""

import gzip
import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers import llama_cpp_peer
from benchmarks.shared.models import checkpoint_folder
from edge_rag import paths
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.head import calibration
from edge_rag.runtime.text import Tokenizer, load_tokenizer

WINDOW = 512
States = tuple[NDArray[np.float32], NDArray[np.int64]]  # and the token that each is the state of


class Model:
    def __init__(self, size: str, threads: int | None) -> None:
        self.size = size
        self.checkpoint = open_checkpoint(checkpoint_folder(f"SmolLM2-{size}-Instruct"))
        self._threads = threads

    def built_in(self) -> NDArray[np.float32]:
        """Of the calibration text that comes with edge-rag."""
        return self._cached("built-in", 0, lambda tokenizer: calibration.built_in(tokenizer)[0])[0]

    def windows(self, name: str, path: Path, count: int) -> States:
        """`path` is text, or JSON Lines with a `text` field; either may be gzipped."""

        def passages(tokenizer: Tokenizer) -> list[list[int]]:
            text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
            if ".jsonl" in path.suffixes:
                text = "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line)
            tokens = tokenizer.encode(text[: 10 * count * WINDOW])
            return [tokens[start : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]

        states, tokens = self._cached(name, count * WINDOW, passages)
        return states[: count * WINDOW], tokens[: count * WINDOW]

    def _cached(self, name: str, least: int, passages: Callable[[Tokenizer], list[list[int]]]) -> States:
        path = llama_cpp_peer.cache_folder() / "head" / f"{self.size}-{name}.npz"
        if not path.exists() or len(np.load(path)["tokens"]) < least:
            chosen = passages(load_tokenizer(self.checkpoint))
            engine = cpu.load_engine(self.checkpoint, paths.packed_folder(), context=WINDOW, threads=self._threads)
            with closing(engine):
                states = calibration.final_states(engine, chosen)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path.with_suffix(".partial.npz"), states=states, tokens=np.concatenate(chosen))
            path.with_suffix(".partial.npz").replace(path)
        with np.load(path) as saved:
            return saved["states"], saved["tokens"]
