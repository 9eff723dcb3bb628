"""A language model, ready to run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self, TypedDict, Unpack

from edge_rag import paths, reasoning, stored_kv
from edge_rag.errors import ContextError, EdgeRagError, InputError, ModelError, translated
from edge_rag.memory import peak_bytes, release_freed
from edge_rag.model_setup import DEFAULT_MAX_TOKENS, Setup, require, set_up, settle_head
from edge_rag.progress import ProgressCallback, counter, notify
from edge_rag.recall import NO_BASIS, Basis, Recall
from edge_rag.runtime import generation, native
from edge_rag.runtime.drafting import DraftModel, same_vocabulary
from edge_rag.runtime.sampling import Sampling
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from edge_rag.settings import configured
from edge_rag.sizes import format_size, parse_size
from edge_rag.streams import Generation, Stats, Stream
from edge_rag.turns import Run, Turns

if TYPE_CHECKING:
    from edge_rag.runtime.checkpoint import Checkpoint
    from edge_rag.runtime.native.engine import NativeEngine
    from edge_rag.runtime.native.head import HeadMaker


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
        memory: int | str | None = None,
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
        require(speculate or draft is None, "A draft model is for speculation. Drop --draft or --no-speculate.")
        store_limit = parse_size(kv_limit) if kv_store else None
        self._options = options
        max_tokens, _ = self._settle({})
        self._speculate = speculate
        self._think = think
        self._progress = progress
        self._lock = threading.RLock()
        self._turns = Turns(self._lock)
        self._running: object = None  # the run whose tokens are in the KV cache

        with translated(paths.packed_folder()), ExitStack() as loaded:
            setup = set_up(
                model,
                quantize=quantize,
                kv_type=kv_type,
                head=head,
                memory=memory,
                threads=threads,
                context=context,
                max_tokens=max_tokens,
                draft=draft,
                kv_store=kv_store,
                with_library=with_library,
                offline=offline,
                progress=progress,
            )
            setup, output = settle_head(setup, pack, progress)
            self._setup, self._head, self._head_reason = setup, output.kind, output.reason
            checkpoint, plan = setup.checkpoint, setup.placement.plan
            self._name, self._context = setup.name, plan.context
            self._longest_context = checkpoint.config.max_context
            self._tokenizer = load_tokenizer(checkpoint)
            if setup.draft and not same_vocabulary(self._tokenizer, load_tokenizer(setup.draft)):
                raise ModelError(f"{draft} has another vocabulary than {self._name}. Draft with a model of its family.")
            release_freed()

            def load(
                name: object, checkpoint: Checkpoint, plan: native.Plan | None, head: HeadMaker | None
            ) -> NativeEngine:
                engine = native.load_engine(
                    checkpoint,
                    paths.packed_folder(),
                    context=self._context,
                    plan=plan,
                    threads=setup.threads,
                    quantize=quantize,
                    kv_type=kv_type,
                    pack=pack,
                    head=head,
                    progress=counter(progress, "prepare", f"Preparing {name} (once)", "bytes"),
                )
                return loaded.enter_context(closing(engine))

            engine, drafter = load(self._name, checkpoint, plan, output.head), None
            if output.gathered:
                output.gathered.watch(engine)
            if setup.draft:
                shared_tokens = min(checkpoint.config.vocabulary, setup.draft.config.vocabulary)
                drafter = DraftModel(load(draft, setup.draft, None, None), shared_tokens)
            if not plan.resident:
                notify(progress, _streaming_notice(setup))
            self._generator: generation.Generator | None = generation.Generator(engine, self._tokenizer, drafter)
            self._recall = Recall(engine, setup, quantize, store_limit, may_widen=context is None)
            self._engines = loaded.pop_all()

    @property
    def name(self) -> str:
        """What to pass as `model` to load this one again."""
        return self._name

    @property
    def context(self) -> int:
        """How many tokens a prompt and its answer may have together."""
        return self._context

    @property
    def memory(self) -> int:
        """The budget in bytes: `memory`, or what was free when the model was loaded."""
        return self._setup.placement.budget

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def head(self) -> str:
        """The output head in use: "arc", "arc-pure" or "dense"."""
        return self._head

    @property
    def head_reason(self) -> str:
        return self._head_reason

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
            tokens = self._tokenizer.encode_raw(prompt) if raw else self._encode([Message("user", prompt)])
        if len(tokens) >= self._context:
            raise self._too_long("prompt", len(tokens))
        cancelled = threading.Event()
        return Stream(self._reply(tokens, *self._settle(options), progress, cancelled, raw), cancelled)

    def close(self) -> None:
        with self._lock:
            self._engines.close()
            self._generator = self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Chat is built on the methods below. Tokens are no part of the public API.

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def _encode(self, messages: Sequence[Message], may_think: bool = True) -> list[int]:
        return self._template.encode(list(messages), thinking=self._think and may_think)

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
        remedy = f"Shorten the {what}"
        if tokens < self._longest_context and self._context < self._longest_context:
            remedy += f", or raise --context (this model allows {self._longest_context:,})"
        return ContextError(
            f"The {what} is too long: the prompt takes {tokens:,} tokens, and the context of {self._context:,} "
            f"must hold the answer too. {remedy}."
        )

    def _open_generator(self) -> generation.Generator:
        if self._generator is None:
            raise EdgeRagError("The model is closed. Open another Model.")
        return self._generator

    def _unstarted(self) -> Generation:
        """The result of a run that was cancelled before it began."""
        engine = self._open_generator().engine
        stats = Stats(0, 0, 0, 0.0, 0.0, 0.0, peak_bytes(), self._name, engine.name, engine.kernels)
        return Generation("", stats, "cancelled", ())

    def _take_cache(self) -> Recall:
        """End the run that has the KV cache."""
        self._open_generator().running = self._running = None
        return self._recall

    def _prefill(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, cancelled: threading.Event
    ) -> None:
        with self._turns.spare() as is_wanted:
            if not is_wanted:
                return

            def must_stop() -> bool:
                return cancelled.is_set() or is_wanted()

            generator = self._open_generator()
            if self._recall.restore(tokens, basis, progress, must_stop):
                report = counter(progress, "prefill", "Reading the conversation", "tokens")
                generator.prefill(tokens, report, must_stop)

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
        """`_run`, in its turn, and unless it is `raw`, with any reasoning set apart."""
        run = self._run(tokens, max_tokens, sampling, progress, cancelled, basis)
        run = self._turns.take(run, cancelled, self._unstarted)
        if raw:
            return run
        return reasoning.set_apart(run, self._tokenizer.decode(tokens[-8:]).rstrip().endswith(reasoning.OPENING))

    def _run(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        progress: ProgressCallback | None,
        cancelled: threading.Event,
        basis: Basis,
    ) -> Run:
        # The lock is never held across a yield: a stream that its reader abandons must not block the next one.
        with self._lock, translated():
            generator = self._open_generator()
            engine = generator.engine
            labels = {"model": self._name, "engine": engine.name, "kernels": engine.kernels}
            started = time.perf_counter()
            # The last token is always run, for its logits.
            if not self._take_cache().restore(tokens[:-1], basis, progress or self._progress, cancelled.is_set):
                return self._unstarted()
            restoring_s = time.perf_counter() - started
            self._running = run = generator.generate(
                tokens,
                max_tokens=max_tokens,
                sampling=sampling,
                speculate=self._speculate,
                ask_draft_model=not basis.document,  # it would have to read the pinned document for itself
                progress=counter(progress or self._progress, "prefill", "Reading the prompt", "tokens"),
                cancelled=cancelled.is_set,
            )
        while True:
            with self._lock, translated():
                if self._running is not run:
                    raise EdgeRagError("The model was closed or used again before this stream ended. Start another.")
                piece = next(run, None)
                if piece is None and basis.worth_storing and run.stop_reason != "cancelled":
                    self._recall.session.save(basis.sources)
            if piece is None:
                break
            yield piece

        counts = run.stats
        stats = Stats(
            counts.prompt_tokens,
            counts.restored_tokens,
            counts.generated_tokens,
            restoring_s + counts.first_token_s,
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


def usable_text(text: str, what: str) -> str:
    """Refuse blank text, and mend the lone surrogates that stand for undecodable bytes in a command line."""
    require(bool(text.strip()), f"The {what} is empty. Write one.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _streaming_notice(setup: Setup) -> str:
    return (
        f"{setup.name} does not fit in {format_size(setup.placement.budget)}, so part of it is read from the disk for "
        "each token. `edge-rag models plan` shows how, and the speed to expect."
    )
