"""A model that llama.cpp has loaded, with its one context. Every pointer is owned here.

llama.cpp's work is done on a thread of its own. The caller's thread meanwhile reports progress and takes Ctrl-C, which
ctypes would swallow if it arrived in one of llama.cpp's calls back into Python.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint.settings import quoted, truncated
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.llama import library

BATCH = 256
MOST_LOGITS = 16  # rows from one pass: the longest draft and one more
_KV_TYPES = {"f16": 1, "q8": 8}  # ggml's numbers
_READ, _MAP = 0, 1  # llama.cpp's modes of loading
_RECURRENT_PART = 1  # a flag of its functions for states
_POLL_S = 0.05


@dataclass(frozen=True)
class Options:
    """With the file and the build, these decide every value that llama.cpp computes."""

    context: int
    kv_type: str = "f16"
    flash_attention: int = 0  # 1, 0, or -1 for wherever the device has it
    threads: int = 1
    repack: bool = False  # whether the weights are read and rearranged for this CPU, or else mapped
    gpu: library.Gpu | None = None
    gpu_layers: int = 0


class Instance:
    """With `dry`, no weight is read and nothing large is allocated: llama.cpp only logs what it would need."""

    def __init__(
        self,
        files: Sequence[Path],
        options: Options,
        progress: Callable[[float], None] | None = None,
        dry: bool = False,
    ) -> None:
        self.llama = llama = library.functions()
        self._path = files[0]
        self._worker = ThreadPoolExecutor(1, "llama.cpp")
        self._lock = threading.Lock()  # keeps the vocabulary alive while any thread reads it
        self._halt = ctypes.create_string_buffer(2)
        self._pointers: dict[str, Any] = {"batch": llama.llama_batch_init(BATCH, 0, 1)}
        self._free = weakref.finalize(self, _free, llama, self._pointers)
        try:
            self._load(files, options, progress, dry)
        except BaseException:
            self.close()
            raise

    def _load(
        self, files: Sequence[Path], options: Options, progress: Callable[[float], None] | None, dry: bool
    ) -> None:
        llama, pointers, halt, shares = self.llama, self._pointers, self._halt, [0.0]

        def advance(share: float, _: object) -> bool:
            shares[0] = share
            return not halt.value

        devices = (ctypes.c_void_p * 2)(options.gpu.handle if options.gpu else None)
        parameters = library.assign(
            llama.llama_model_default_params(),
            devices=ctypes.cast(devices, ctypes.c_void_p),
            n_gpu_layers=options.gpu_layers,
            load_mode=_READ if options.repack or dry else _MAP,
            use_extra_bufts=options.repack,
            no_alloc=dry,
            progress_callback=llama.llama_progress_callback(advance),
        )
        paths = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))
        self._kept = devices, parameters  # the model points into them

        def load() -> None:
            pointers["model"] = llama.llama_model_load_from_splits(paths, len(paths), parameters)

        self._run(load, poll=(lambda: progress(shares[0])) if progress else None)
        if not pointers["model"]:
            raise self._unloadable(options)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.ask("get_vocab"))
        self.is_recurrent = bool(self.ask("is_recurrent") or self.ask("is_hybrid"))
        self._slides = self.ask("n_swa") > 0 and not self.is_recurrent

    def start(self, options: Options) -> None:
        """Make the context, in place of any other."""
        llama, pointers = self.llama, self._pointers
        # llama.cpp asks after every operation whether to stop. The length of `_halt` answers without taking the GIL.
        strlen = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).strlen
        parameters = library.assign(
            llama.llama_context_default_params(),
            n_ctx=options.context,
            n_batch=BATCH,
            n_ubatch=BATCH,
            n_seq_max=1 + self._slides,
            kv_unified=True,
            n_outputs_max=MOST_LOGITS,
            n_threads=options.threads,
            n_threads_batch=options.threads,
            type_k=_KV_TYPES[options.kv_type],
            type_v=_KV_TYPES[options.kv_type],
            flash_attn_type=options.flash_attention,
            swa_full=True,  # a sliding window keeps its old rows, so that it can be cut back to any length
            no_perf=True,
            abort_callback=ctypes.cast(strlen, llama.ggml_abort_callback),
            abort_callback_data=ctypes.addressof(self._halt),
        )

        def start() -> None:
            if old := pointers.pop("context", None):
                llama.llama_free(old)
            pointers["context"] = llama.llama_init_from_model(pointers["model"], parameters)

        self._run(start)
        if not pointers["context"]:
            raise self._unloadable(options)

    def ask(self, question: str) -> Any:
        """The answer of llama.h's function `llama_model_QUESTION`."""
        return getattr(self.llama, f"llama_model_{question}")(self._pointer("model"))

    @contextmanager
    def vocabulary(self) -> Iterator[Any]:
        with self._lock:
            yield self.ask("get_vocab")

    @property
    def has_cache(self) -> bool:
        return bool(self._memory)

    def run(
        self, tokens: Sequence[int], position: int, logits: NDArray[np.float32], poll: Callable[[], None] | None
    ) -> None:
        """One pass, which fills `logits` for the last tokens. If it raises, the cache may hold any part of them."""
        llama, context, batch = self.llama, self._pointer("context"), self._pointer("batch")

        def decode() -> int:
            batch.n_tokens = len(tokens)
            for index, token in enumerate(tokens):
                batch.token[index], batch.pos[index] = token, position + index
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
                batch.logits[index] = index >= len(tokens) - len(logits)
            status: int = llama.llama_decode(context, batch)
            llama.llama_synchronize(context)
            if not status and logits.size:
                ctypes.memmove(logits.ctypes.data, llama.llama_get_logits(context), logits.nbytes)
            return status

        if self._run(decode, poll=poll):
            raise ModelFault(
                f"llama.cpp failed while running {self._path}: {quoted(library.complaint())}. "
                "Try a smaller --context, or --device cpu."
            )

    def cut(self, length: int) -> bool:
        """Drop the cache's rows from `length` on. False if it cannot, or has lost any that attention needs."""
        llama, memory = self.llama, self._memory
        if not all(self._run(llama.llama_memory_seq_rm, memory, each, length, -1) for each in range(1 + self._slides)):
            return False
        first, last = llama.llama_memory_seq_pos_min(memory, 0), llama.llama_memory_seq_pos_max(memory, 0)
        return bool(last == length - 1 and (first == 0 or self.is_recurrent))

    def clear(self) -> None:
        self._run(self.llama.llama_memory_clear, self._memory, False)

    def recurrent_state(self) -> NDArray[np.uint8]:
        """The part of the cache that cannot be cut back."""
        llama, context = self.llama, self._pointer("context")
        state = np.empty(self._run(llama.llama_state_seq_get_size_ext, context, 0, _RECURRENT_PART), np.uint8)
        self._run(llama.llama_state_seq_get_data_ext, context, _bytes(state), len(state), 0, _RECURRENT_PART)
        return state

    def set_recurrent_state(self, state: NDArray[np.uint8]) -> bool:
        arguments = self._pointer("context"), _bytes(state), len(state), 0, _RECURRENT_PART
        return bool(self._run(self.llama.llama_state_seq_set_data_ext, *arguments))

    # The whole cache goes through a file, since llama.cpp's other way needs a second copy of it in memory. It is the
    # context's state, since a sequence's leaves out the rows that have left a sliding window.

    def state_bytes(self) -> int:
        return int(self._run(self.llama.llama_state_get_size, self._pointer("context")))

    def write_state(self, path: Path) -> bool:
        arguments = self._pointer("context"), os.fsencode(path), (ctypes.c_int32 * 1)(), 0
        return bool(self._run(self.llama.llama_state_save_file, *arguments))

    def read_state(self, path: Path) -> bool:
        arguments = self._pointer("context"), os.fsencode(path), (ctypes.c_int32 * 1)(), 0
        if not self._run(self.llama.llama_state_load_file, *arguments, ctypes.byref(ctypes.c_size_t())):
            return False
        if self._slides:  # new rows would now overwrite those outside the window, unless another sequence shares them
            self._run(self.llama.llama_memory_seq_cp, self._memory, 0, 1, -1, -1)
        return True

    def close(self) -> None:
        self._worker.shutdown()
        with self._lock:
            self._free()

    @property
    def _memory(self) -> Any:
        return self.llama.llama_get_memory(self._pointer("context"))

    def _pointer(self, name: str) -> Any:
        if name not in self._pointers:
            raise ModelFault("The model is closed. Open it again to use it.")
        return self._pointers[name]

    def _run(self, work: Callable[..., Any], *arguments: object, poll: Callable[[], None] | None = None) -> Any:
        """If `poll` raises, or Ctrl-C is pressed, the work is told to stop, and is waited for."""
        library.log.clear()
        self._halt.value = b""
        future = self._worker.submit(work, *arguments)
        try:
            while not wait([future], _POLL_S).done:
                if poll:
                    poll()
        except BaseException:
            self._halt.value = b"!"
            wait([future])
            raise
        return future.result()

    def _unloadable(self, options: Options) -> ModelFault:
        reason = library.complaint()
        if "not within the file bounds" in reason:
            return truncated(self._path)
        if "alloc" in reason:
            remedy = "Lower --context" + (" or --gpu-memory, or use --device cpu." if options.gpu else ".")
        elif options.kv_type != "f16" and ("cache" in reason or "flash" in reason):
            remedy = "Use --kv-type f16."
        else:
            remedy = "Download it again or, if the model is recent, upgrade: pip install --upgrade llama-cpp-python"
        return ModelFault(f"llama.cpp cannot load {self._path}: {quoted(reason)}. {remedy}")


def _bytes(state: NDArray[np.uint8]) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _free(llama: Any, pointers: dict[str, Any]) -> None:
    for name, free in (
        ("context", llama.llama_free),
        ("model", llama.llama_model_free),
        ("batch", llama.llama_batch_free),
    ):
        if pointer := pointers.pop(name, None):
            free(pointer)
