"""The llama.cpp engine: one sequence of tokens in a context of llama.cpp's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.engine import part_of
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.llama import library
from edge_rag.runtime.llama.instance import BATCH, MOST_LOGITS, Instance, Options
from edge_rag.runtime.llama.model_file import ModelFile
from edge_rag.runtime.llama.vocabulary import read_tokenizer, suppressed_tokens

SNAPSHOTS = 4
_USUAL_OPERATIONS_PER_S = 5e10  # of a core: paces the progress of a prompt until a pass has been timed
_NEVER = -1e30  # the logit of a suppressed token

Snapshots = dict[int, NDArray[np.uint8]]  # by the number of tokens read, in rising order


class LlamaEngine:
    """See `Engine`, with two differences.

    llama.cpp rounds differently in passes of different sizes, so a token's result depends a little on the cuts.

    A recurrent state cannot be cut back. It is copied where a later prompt is likely to part from this one: where this
    one parted from the last, and before its last token. `truncate` then keeps as much as the nearest copy has.
    """

    name = "llama"
    batch = BATCH
    streams = False

    def __init__(self, file: ModelFile, options: Options, progress: Callable[[int, int], None] | None = None) -> None:
        size = file.weight_bytes
        self._instance = instance = Instance(
            file.files, options, (lambda share: progress(int(share * size), size)) if progress else None
        )
        try:
            instance.start(options)
            self.tokenizer = read_tokenizer(instance, file.settings)
            if progress:
                progress(size, size)
        except BaseException:
            instance.close()
            raise
        self.context, self.longest_context = options.context, file.longest_context
        self.kernels = options.gpu.kind if options.gpu else library.instruction_set()
        self.identity = repr((file.fingerprint, library.build(), options, BATCH))
        self.is_recurrent = instance.is_recurrent
        self.snapshots: Snapshots = {}
        self._suppressed = suppressed_tokens(instance)
        self._tokens: list[int] = []
        self._parting = 0
        self._token_s = 2 * instance.ask("n_params") / (options.threads * _USUAL_OPERATIONS_PER_S)

    @property
    def tokens(self) -> Sequence[int]:
        return self._tokens

    def extend(self, tokens: Sequence[int], logits: int = 1, watch: Watch | None = None) -> NDArray[np.float32]:
        tokens, first, size = list(tokens), len(self._tokens), self._instance.vocabulary_size
        if not 0 <= logits <= len(tokens):
            raise ValueError(f"Cannot give logits for {logits} of {len(tokens)} tokens.")
        if first + len(tokens) > self.context:
            raise ContextOverflow(
                f"{first + len(tokens)} tokens do not fit a context of {self.context}. Raise --context."
            )
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ModelFault("The tokenizer gave a token that the weights lack. Take both from the same model.")

        result = np.empty((logits, size), np.float32)
        start, unread = 0, len(tokens) - logits
        pauses = {self._parting - first, unread if logits else 0} if self.is_recurrent else set()
        while start < len(tokens):
            limits = start + BATCH, max(start, unread) + MOST_LOGITS, *(pause for pause in pauses if pause > start)
            end = min(len(tokens), *limits)
            rows = result[max(start - unread, 0) : max(end - unread, 0)]
            self._pass(tokens[start:end], rows, part_of(watch, start, end - start, len(tokens)))
            if (start := end) in pauses:
                self._remember()
        # Some architectures rule tokens out with minus infinity.
        if logits and not np.isfinite(result.max(axis=1)).all():
            raise ModelFault("The model's weights are damaged: they give no numbers. Download or copy it again.")
        result[:, self._suppressed] = _NEVER
        return result

    def refine(self, row: int, logits: NDArray[np.float32], among: NDArray[np.intp]) -> None:
        """Its head is dense, so they are."""

    def reach(self, length: int) -> int:
        """How many tokens `truncate` would keep."""
        return reach(length, len(self._tokens), list(self.snapshots) if self.is_recurrent else None)

    def truncate(self, length: int) -> None:
        kept = self.reach(max(length, 0))
        self.expect_parting(length)
        if kept < len(self._tokens):
            self.snapshots = {count: state for count, state in self.snapshots.items() if count <= kept}
            self._return_to(kept, self.snapshots.get(kept))
        elif self.is_recurrent:
            self._remember()

    def expect_parting(self, length: int) -> None:
        """A prompt has parted from another after `length` tokens, so the next may too."""
        if length > len(self._tokens) or length > self.reach(length):
            self._parting = length

    def state_bytes(self) -> int:
        return self._instance.state_bytes()

    def write_state(self, path: Path) -> bool:
        return self._instance.write_state(path)

    def read_state(self, path: Path, tokens: Sequence[int], snapshots: Snapshots) -> bool:
        """From `write_state` of an engine with the same identity. If it fails, the cache is empty."""
        self._return_to(0)
        try:
            if self._instance.read_state(path):
                self._tokens, self.snapshots = list(tokens), snapshots
        finally:
            if not self._tokens:
                self._return_to(0)
        return bool(self._tokens)

    def mark(self, lasting: bool = False) -> None:
        """Its snapshots are taken where it is cut."""

    def close(self) -> None:
        self._instance.close()
        self.snapshots = {}

    def _pass(self, tokens: list[int], logits: NDArray[np.float32], watch: Watch | None) -> None:
        """If it raises, the cache is as it was, or failing that, at an earlier snapshot."""
        if watch:
            watch(0.0)
        length, started = len(self._tokens), perf_counter()
        before = self._instance.recurrent_state() if self.is_recurrent and watch and length else None

        def poll() -> None:  # llama.cpp does not say how far it is
            assert watch
            watch(min((perf_counter() - started) / (self._token_s * len(tokens)), 0.99))

        try:
            self._instance.run(tokens, length, logits, poll if watch else None)
            if watch:
                watch(1.0)
        except BaseException:
            if self.is_recurrent and before is None:
                length, before = next(reversed(self.snapshots.items()), (0, None))
            self._return_to(length, before)
            raise
        self._tokens += tokens
        if len(tokens) > MOST_LOGITS:
            self._token_s = (perf_counter() - started) / len(tokens)

    def _remember(self) -> None:
        """The earliest stays for good: it is the system message, or a pinned document."""
        if self._tokens and len(self._tokens) not in self.snapshots:
            if len(self.snapshots) == SNAPSHOTS:
                del self.snapshots[list(self.snapshots)[1]]
            self.snapshots[len(self._tokens)] = self._instance.recurrent_state()

    def _return_to(self, length: int, state: NDArray[np.uint8] | None = None) -> None:
        instance, tokens, self._tokens = self._instance, self._tokens[:length], []
        if length and (state is None or instance.set_recurrent_state(state)) and instance.cut(length):
            self._tokens = tokens
            return
        instance.clear()
        self.snapshots = {}
        if length and not self.is_recurrent:  # a cache of some new kind; speculation relies on the exact length
            self.extend(tokens, 0)


def reach(length: int, held: int, snapshots: Sequence[int] | None) -> int:
    """How many of the first `length` tokens a cache of `held` can keep. Only a recurrent one has `snapshots`."""
    if snapshots is None or length >= held:
        return min(length, held)
    return max((count for count in snapshots if count <= length), default=0)
