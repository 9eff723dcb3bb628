"""Both engines behind the same two calls, in one process, so that they can take turns."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers import llama_cpp_peer
from benchmarks.peers.llama_cpp_binding import import_llama_cpp
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint

OURS = "edge-rag"
PEER_BATCH = 512
# Each measure is compared with whichever of these does better on it.
PEER_SETTINGS = {"llama.cpp": False, "llama.cpp, flash attention": True}


class Runner(Protocol):
    def extend(self, tokens: Sequence[int], logits: int = 1) -> NDArray[np.float32]: ...
    def truncate(self, length: int) -> None: ...


def home_folder() -> Path:
    """The EDGE_RAG_HOME of the benchmarks, which keeps their packed models out of the user's cache."""
    return llama_cpp_peer.cache_folder() / "home"


def packed_folder() -> Path:
    return home_folder() / "cache" / "packed"


def our_engine(path: Path, context: int, threads: int, **options: Any) -> Runner:
    return load_engine(open_checkpoint(path), packed_folder(), context=context, threads=threads, **options)


class PeerContext:
    """llama_decode, called as llama-bench calls it."""

    def __init__(self, model: Any, context: int, threads: int, flash_attention: bool) -> None:
        self._api = api = import_llama_cpp()
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = context, PEER_BATCH, PEER_BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(PEER_BATCH, 0, 1)
        self._length = 0

    def extend(self, tokens: Sequence[int], logits: int = 1) -> NDArray[np.float32]:
        if len(tokens) > PEER_BATCH:
            raise ValueError(f"At most {PEER_BATCH} tokens at once.")
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self._length + i, i >= len(tokens) - logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        self._length += len(tokens)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (logits, self._vocabulary))

    def truncate(self, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
        self._length = length

    def close(self) -> None:
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)


@contextmanager
def peer_engines(
    path: Path, context: int, threads: int, settings: Sequence[str], repack: bool = True
) -> Iterator[dict[str, Runner]]:
    api = import_llama_cpp()
    silence = api.llama_log_callback(lambda level, text, data: None)
    with ExitStack() as stack:
        api.llama_log_set(silence, ctypes.c_void_p())
        stack.callback(api.llama_log_set, api.llama_log_callback(), ctypes.c_void_p())
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.use_extra_bufts = repack
        model = api.llama_model_load_from_file(bytes(path), loading)
        stack.callback(api.llama_model_free, model)
        peers = {name: PeerContext(model, context, threads, PEER_SETTINGS[name]) for name in settings}
        for peer in peers.values():
            stack.callback(peer.close)
        yield dict(peers)
