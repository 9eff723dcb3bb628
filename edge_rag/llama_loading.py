"""From a plan for llama.cpp to an engine that is ready to run, with its stored KV."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from edge_rag import __version__, stored_kv
from edge_rag.errors import ModelError, require
from edge_rag.llama_setup import HEAD_REASON, LlamaSetup
from edge_rag.loaded import Loaded
from edge_rag.memory import release_freed
from edge_rag.model_request import ModelRequest
from edge_rag.progress import ProgressCallback, counter, notify
from edge_rag.recall import Basis, Cancelled, Held, exceeds, reading
from edge_rag.runtime.drafting import DraftModel, same_vocabulary
from edge_rag.runtime.kv.adapter import Adapter
from edge_rag.runtime.kv.compression import Recipe, conversation_room
from edge_rag.runtime.kv.session import Document
from edge_rag.runtime.kv.store import KvStore
from edge_rag.runtime.kv.wording import Wording
from edge_rag.runtime.llama.engine import LlamaEngine
from edge_rag.runtime.llama.session import LlamaSession
from edge_rag.sizes import format_size


def load_llama(request: ModelRequest, setup: LlamaSetup) -> Loaded:
    name, plan, progress = setup.name, setup.plan, request.progress
    release_freed()
    with ExitStack() as engines:
        engine = LlamaEngine(setup.file, plan.options, counter(progress, "prepare", f"Loading {name}", "bytes"))
        engines.enter_context(closing(engine))
        drafter = None
        if setup.draft and plan.draft:
            drafting = engines.enter_context(closing(LlamaEngine(setup.draft, plan.draft.options)))
            if not same_vocabulary(engine.tokenizer, drafting.tokenizer):
                raise ModelError(f"{request.draft} has another vocabulary than {name}. Draft with one of its family.")
            drafter = DraftModel(drafting, min(each.tokenizer.vocabulary.size for each in (engine, drafting)))
        release_freed()
        if not plan.resident:
            budget = format_size(setup.placement.budget)
            notify(progress, f"{name} does not fit in {budget}, so the system will read it from the disk as it runs.")
        if engine.is_recurrent and request.speculate:
            notify(progress, f"{name} has a recurrent state, which cannot take back a guess, so speculation is off.")
        store = KvStore(stored_kv.folder(), request.store_limit) if request.store_limit else None
        return Loaded(
            name=name,
            context=plan.context,
            longest_context=setup.file.longest_context,
            budget=setup.placement.budget,
            device=setup.device,
            head="dense",
            head_reason=HEAD_REASON,
            tokenizer=engine.tokenizer,
            engine=engine,
            recall=LlamaRecall(LlamaSession(engine, store, setup.file.name, __version__)),
            drafter=drafter,
            may_speculate=not engine.is_recurrent,
            close=engines.pop_all().close,
        )


class LlamaRecall:
    """See `Recall`. A document is held whole or not at all."""

    adapters: Sequence[Adapter] = ()
    saves_whole = True

    def __init__(self, session: LlamaSession) -> None:
        self._session = session
        self._opens_with_document = False

    def restore(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, stop: Callable[[], bool]
    ) -> bool:
        self._opens_with_document = basis.document is not None
        if basis.document is None:
            self._session.restore(tokens)
            return True
        try:
            self._session.hold(basis.document.tokens, basis.document.sources, reading(progress, stop))
        except Cancelled:
            return False
        return True

    def save(self, sources: Sequence[str], length: int | None = None, provisional: bool = False) -> None:
        # Each turn's entry would hold a pinned document again.
        if not self._opens_with_document and length in (None, len(self._session.engine.tokens)):
            self._session.save(sources, provisional)

    def plan(self, wording: Wording, text: str, source: str, keep: float | None, scorer: str | None) -> Document | None:
        require(
            keep in (None, 1) and scorer is None,
            "llama.cpp cannot evict KV, so it keeps the whole of a document. Drop --kv-keep and --kv-scorer.",
        )
        context = self._session.engine.context
        longest = context - conversation_room(context)
        if exceeds(wording, text, longest) or len(tokens := wording.opening(text)) > longest:
            return None
        return Document(tokens, Recipe(len(tokens), (len(tokens),)), context, wording.repetition, (source,))

    def hold(self, document: Document, progress: ProgressCallback | None) -> Held:
        session = self._session
        restored = session.hold(document.tokens, document.sources, reading(progress))
        return Held(restored, session.engine.state_bytes(), session.unstored)
