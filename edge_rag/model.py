"""A language model, ready to run."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self, Unpack

from edge_rag import paths, reasoning, stored_kv
from edge_rag.errors import ContextError, InputError, require, translated
from edge_rag.loading import load
from edge_rag.model_request import DEFAULT_MAX_TOKENS, ModelRequest
from edge_rag.model_request import GenerationOptions as GenerationOptions
from edge_rag.progress import ProgressCallback
from edge_rag.recall import NO_BASIS, Basis
from edge_rag.runner import Runner
from edge_rag.runtime.sampling import Sampling
from edge_rag.runtime.text import ChatTemplate, Message
from edge_rag.settings import configured
from edge_rag.streams import Generation, Stream
from edge_rag.turns import Run


class Model:
    """`model` is a GGUF file, a Hugging Face folder or "repository[:quantization]"; with none, one is chosen.

    It is downloaded and prepared if need be. An argument that is left out takes its setting, if there is one.
    Threads take turns. A stream fails if the thread that reads it uses the model again before it ends.
    """

    @configured
    def __init__(
        self,
        model: os.PathLike[str] | str | None = None,
        *,
        quantize: Literal["q4", "q8", "none"] = "q4",
        kv_type: Literal["f16", "q8"] = "f16",
        head: Literal["auto", "arc", "arc-pure", "dense"] = "auto",
        engine: Literal["auto", "native", "llama"] = "auto",
        device: Literal["auto", "cpu", "cuda", "mlx"] = "auto",
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        threads: int | None = None,
        context: int | None = None,
        offline: bool = False,
        speculate: bool = True,
        draft: os.PathLike[str] | str | None = None,
        pack: bool = True,
        think: bool = False,
        kv_store: bool = True,
        kv_limit: int | str = stored_kv.DEFAULT_LIMIT,
        with_library: bool = True,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> None:
        self._options = options
        self._request = ModelRequest(
            model,
            quantize=quantize,
            kv_type=kv_type,
            head=head,
            engine=engine,
            device=device,
            memory=memory,
            gpu_memory=gpu_memory,
            threads=threads,
            context=context,
            max_tokens=self._settle({})[0],
            offline=offline,
            speculate=speculate,
            draft=draft,
            pack=pack,
            think=think,
            kv_store=kv_store,
            kv_limit=kv_limit,
            with_library=with_library,
            progress=progress,
        )
        with translated(paths.packed_folder()):
            self._loaded = load(self._request)
        self._runner = Runner(self._loaded, speculate)

    @property
    def name(self) -> str:
        """What to pass as `model` to load this one again."""
        return self._loaded.name

    @property
    def context(self) -> int:
        """How many tokens a prompt and its answer may have together."""
        return self._loaded.context

    @property
    def memory(self) -> int:
        """The budget in bytes: `memory`, or what was free when the model was loaded."""
        return self._loaded.budget

    @property
    def device(self) -> str:
        """Where it runs: "cpu", "cuda" or "mlx"; through llama.cpp, also "metal" or another of its back ends."""
        return self._loaded.device

    @property
    def head(self) -> str:
        """The output head in use: "arc", "arc-pure" or "dense"."""
        return self._loaded.head

    @property
    def head_reason(self) -> str:
        return self._loaded.head_reason

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Reply to `prompt`, or with `raw`, continue it with no chat template and its special tokens obeyed."""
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
            tokens = self._loaded.tokenizer.encode_raw(prompt) if raw else self._encode([Message("user", prompt)])
        if len(tokens) >= self.context:
            raise self._too_long("prompt", len(tokens))
        cancelled = threading.Event()
        return Stream(self._reply(tokens, *self._settle(options), progress, cancelled, raw), cancelled)

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Chat is built on the methods below. Tokens are no part of the public API.

    @property
    def _progress(self) -> ProgressCallback | None:
        return self._request.progress

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._loaded.tokenizer)

    def _encode(self, messages: Sequence[Message], may_think: bool = True) -> list[int]:
        return self._template.encode(list(messages), thinking=self._request.think and may_think)

    def _settle(self, options: GenerationOptions) -> tuple[int, Sampling]:
        """The limit on tokens and the sampling for one call."""
        settings: GenerationOptions = {**self._options, **options}
        if unknown := settings.keys() - GenerationOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        max_tokens = settings.pop("max_tokens", DEFAULT_MAX_TOKENS)
        require(max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
        try:
            return max_tokens, Sampling(**settings)  # type: ignore[misc]
        except ValueError as error:
            raise InputError(str(error)) from error

    def _too_long(self, what: str, tokens: int) -> ContextError:
        remedy, longest = f"Shorten the {what}", self._loaded.longest_context
        if tokens < longest and self.context < longest:
            remedy += f", or raise --context (this model allows {longest:,})"
        return ContextError(
            f"The {what} is too long: the prompt takes {tokens:,} tokens, and the context of {self.context:,} "
            f"must hold the answer too. {remedy}."
        )

    def _unstarted(self) -> Generation:
        return self._runner.unstarted()

    def _prefill(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, cancelled: threading.Event
    ) -> None:
        self._runner.prefill(tokens, basis, progress, cancelled)

    def _reply(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        progress: ProgressCallback | None,
        cancelled: threading.Event,
        raw: bool = False,
        basis: Basis = NO_BASIS,
    ) -> Run:
        """Unless it is `raw`, with any reasoning set apart."""
        run = self._runner.reply(tokens, max_tokens, sampling, progress or self._progress, cancelled, basis)
        if raw:
            return run
        opening = self._loaded.tokenizer.decode(tokens[-8:])
        return reasoning.set_apart(run, opening.rstrip().endswith(reasoning.OPENING))


def usable_text(text: str, what: str) -> str:
    """Refuse blank text, and mend the lone surrogates that stand for undecodable bytes in a command line."""
    require(bool(text.strip()), f"The {what} is empty. Write one.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
