"""A language model, ready to run."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self, TypedDict, Unpack

from edge_rag import default_model, model_files, paths
from edge_rag.errors import ContextError, EdgeRagError, InputError, ModelError, translated
from edge_rag.memory import PROCESS_BYTES, installed_bytes, peak_bytes
from edge_rag.progress import ProgressCallback, counter
from edge_rag.runtime import generation, native
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.native import machine
from edge_rag.runtime.native.layout import QUANTIZATIONS
from edge_rag.runtime.native.machine import MOST_THREADS
from edge_rag.runtime.sampling import Sampling
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from edge_rag.sizes import format_size, parse_size
from edge_rag.streams import Generation, Stats, Stream

if TYPE_CHECKING:
    from edge_rag.runtime.engine import Engine

DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOKENS = 512


class GenerationOptions(TypedDict, total=False):
    """Given to `Model` these are its defaults; given to a call they hold for that call."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None


class Model:
    """`model` is a GGUF file, a Hugging Face folder or "repository[:quantization]"; with none, one is chosen.

    It is downloaded and prepared if need be. Calls of `generate` from several threads take turns. A stream fails if
    anything else uses the model before it ends.
    """

    def __init__(
        self,
        model: os.PathLike[str] | str | None = None,
        *,
        quantize: Literal["q4", "q8", "none"] = "q4",
        kv_type: Literal["f16", "q8"] = "f16",
        memory: int | str | None = None,
        threads: int | None = None,
        context: int | None = None,
        offline: bool = False,
        speculate: bool = True,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> None:
        _check(quantize in QUANTIZATIONS, f"quantize must be q4, q8 or none, not {quantize!r}.")
        _check(kv_type in native.KV_TYPES, f"kv_type must be f16 or q8, not {kv_type!r}.")
        _check(threads is None or 1 <= threads <= MOST_THREADS, f"threads must be 1 to {MOST_THREADS}, not {threads}.")
        _check(context is None or context >= 2, f"context must be at least 2 tokens, not {context}.")
        budget = None if memory is None else parse_size(memory)
        self._options = options
        self._settle({})
        self._speculate = speculate
        self._progress = progress
        self._lock = threading.RLock()
        self._running: object = None  # the run whose tokens are in the KV cache

        with translated(paths.packed_folder()):
            threads = threads or machine.default_threads()
            if model is None:
                self._name, path = default_model.choose(
                    budget=budget, context=context, threads=threads, offline=offline, progress=progress
                )
            else:
                self._name = os.fspath(model)
                path = model_files.locate(self._name, offline=offline, progress=progress)
            checkpoint = open_checkpoint(path)
            self._context = self._plan_context(checkpoint, context, budget, quantize, kv_type)
            self._longest_context = checkpoint.config.max_context
            self._tokenizer = load_tokenizer(checkpoint)
            engine = native.load_engine(
                checkpoint,
                paths.packed_folder(),
                context=self._context,
                threads=threads,
                quantize=quantize,
                kv_type=kv_type,
                progress=counter(progress, "prepare", f"Preparing {self._name} (once)", "bytes"),
            )
        self._loaded: tuple[Engine, generation.Generator] | None = engine, generation.Generator(engine, self._tokenizer)

    @property
    def name(self) -> str:
        """What to pass as `model` to load this one again."""
        return self._name

    @property
    def context(self) -> int:
        """How many tokens a prompt and its answer may have together."""
        return self._context

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Reply to `prompt`, or with `raw`, continue it with no chat template and its special tokens obeyed."""
        with self._lock:
            return self.stream(prompt, raw=raw, progress=progress, **options).result()

    def stream(
        self,
        prompt: str,
        *,
        raw: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream[Generation]:
        """As `generate`, a piece at a time."""
        prompt = usable_text(prompt, "prompt")
        with translated():
            tokens = self._tokenizer.encode_raw(prompt) if raw else self._encode([Message("user", prompt)])
        if len(tokens) >= self._context:
            raise self._too_long("prompt", len(tokens))
        cancelled = threading.Event()
        return Stream(self._run(tokens, *self._settle(options), progress, cancelled), cancelled)

    def close(self) -> None:
        with self._lock:
            if self._loaded:
                self._loaded[0].close()
            self._loaded = self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Chat is built on `_encode`, `_settle`, `_run` and `_too_long`. Tokens are no part of the public API.

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        return self._template.encode(list(messages), thinking=False)

    def _settle(self, options: GenerationOptions) -> tuple[int, Sampling]:
        """The limit on tokens and the sampling for one call."""
        settings: GenerationOptions = {**self._options, **options}
        if unknown := settings.keys() - GenerationOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        max_tokens = settings.pop("max_tokens", DEFAULT_MAX_TOKENS)
        _check(max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
        try:
            return max_tokens, Sampling(**settings)  # type: ignore[misc]
        except ValueError as error:
            raise InputError(str(error)) from error

    def _too_long(self, what: str, tokens: int) -> ContextError:
        remedy = f"Shorten the {what}"
        if tokens < self._longest_context and self._context < self._longest_context:
            remedy += f", or raise --context (this model allows {self._longest_context:,})"
        return ContextError(
            f"The {what} is too long: the prompt takes {tokens:,} tokens, and the context of {self._context:,} "
            f"must hold the answer too. {remedy}."
        )

    def _run(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        progress: ProgressCallback | None,
        cancelled: threading.Event,
    ) -> Generator[str, None, Generation]:
        # The lock is never held across a yield: a stream that its reader abandons must not block the next one.
        with self._lock, translated():
            if self._loaded is None:
                raise EdgeRagError("The model is closed. Open another Model.")
            engine, generator = self._loaded
            labels = {"model": self._name, "engine": engine.name, "kernels": engine.kernels}
            self._running = run = generator.generate(
                tokens,
                max_tokens=max_tokens,
                sampling=sampling,
                speculate=self._speculate,
                progress=counter(progress or self._progress, "prefill", "Reading the prompt", "tokens"),
                cancelled=cancelled.is_set,
            )
        while True:
            with self._lock, translated():
                if self._running is not run:
                    raise EdgeRagError("The model was closed or used again before this stream ended. Start another.")
                piece = next(run, None)
            if piece is None:
                break
            yield piece

        counts = run.stats
        stats = Stats(
            counts.prompt_tokens,
            counts.restored_tokens,
            counts.generated_tokens,
            counts.first_token_s,
            counts.prefill_tokens_per_s,
            counts.decode_tokens_per_s,
            peak_bytes(),
            **labels,
        )
        cut_short = {
            "length": (f"The answer was stopped at {max_tokens:,} tokens. Raise --max-tokens for more.",),
            "context": (f"The answer was stopped when it filled the context of {self._context:,}. Raise --context.",),
        }
        assert run.stop_reason is not None
        return Generation(run.text, stats, run.stop_reason, cut_short.get(run.stop_reason, ()))

    def _plan_context(
        self, checkpoint: Checkpoint, wanted: int | None, budget: int | None, quantize: str, kv_type: str
    ) -> int:
        """The context asked for, or else the default, halved until the model fits in memory."""
        longest = checkpoint.config.max_context
        if wanted and wanted > longest:
            raise InputError(f"{self._name} allows a context of at most {longest:,} tokens. Lower --context.")
        room = min(budget or installed_bytes(), installed_bytes())
        context = wanted or min(DEFAULT_CONTEXT, longest)
        while True:
            needed = PROCESS_BYTES + native.memory_needed(
                checkpoint, context=context, quantize=quantize, kv_type=kv_type
            )
            if needed <= room:
                return context
            if wanted or context <= default_model.SMALLEST_CONTEXT:
                limit = "--memory allows" if room == budget else "this machine has"
                raise ModelError(
                    f"{self._name} needs {format_size(needed)} of memory with a context of {context:,}, but {limit} "
                    f"{format_size(room)}. Use a smaller model or --context, or allow more memory."
                )
            context = max(context // 2, default_model.SMALLEST_CONTEXT)


def usable_text(text: str, what: str) -> str:
    """Refuse blank text, and mend the lone surrogates that stand for undecodable bytes in a command line."""
    _check(bool(text.strip()), f"The {what} is empty. Write one.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)
