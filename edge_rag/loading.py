"""From a request to an engine that is ready to run."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from edge_rag import devices, paths
from edge_rag.errors import ModelError
from edge_rag.memory import release_freed
from edge_rag.model_request import ModelRequest
from edge_rag.model_setup import Setup, locate, plan_native, settle_head
from edge_rag.progress import counter, notify
from edge_rag.recall import NativeRecall, Recall
from edge_rag.runtime import native
from edge_rag.runtime.devices import Unavailable, Unsupported, package_of
from edge_rag.runtime.drafting import DraftModel, same_vocabulary
from edge_rag.runtime.engine import Engine
from edge_rag.runtime.text import Tokenizer, load_tokenizer
from edge_rag.sizes import format_size


@dataclass(frozen=True)
class Loaded:
    """All that `Model` knows of an engine."""

    name: str
    context: int
    longest_context: int  # that the model allows
    budget: int
    device: str
    head: str
    head_reason: str
    tokenizer: Tokenizer
    engine: Engine
    recall: Recall
    close: Callable[[], None]
    drafter: DraftModel | None = None
    may_speculate: bool = True
    setup: Setup | None = None  # of the native engine


def load(request: ModelRequest) -> Loaded:
    devices.check_request(request)
    name, path = locate(request)
    return _load_native(request, plan_native(request, name, path))


def _load_native(request: ModelRequest, setup: Setup) -> Loaded:
    try:
        return _load_as_planned(request, setup)
    except (Unavailable, Unsupported) as refusal:
        setup = setup.on_cpu(request, refusal)
    return _load_as_planned(request, setup)


def _load_as_planned(request: ModelRequest, setup: Setup) -> Loaded:
    setup, output = settle_head(setup, request)
    checkpoint, plan, tokenizer = setup.checkpoint, setup.placement.plan, load_tokenizer(setup.checkpoint)
    if setup.draft and not same_vocabulary(tokenizer, load_tokenizer(setup.draft)):
        raise ModelError(f"{request.draft} has another vocabulary than {setup.name}. Draft with a model of its family.")
    release_freed()

    def options(name: object) -> dict[str, Any]:
        return {
            "cache_folder": paths.packed_folder(),
            "context": plan.context,
            "threads": setup.threads,
            "quantize": request.quantize,
            "kv_type": request.kv_type,
            "pack": request.pack,
            "progress": counter(request.progress, "prepare", f"Preparing {name} (once)", "bytes"),
        }

    with ExitStack() as engines:
        engine = package_of(setup.device).load_engine(checkpoint, plan=plan, head=output.head, **options(setup.name))
        engines.enter_context(closing(engine))
        if output.gathered:
            output.gathered.watch(engine)
        drafter = None
        if setup.draft:
            drafting = engines.enter_context(closing(native.load_engine(setup.draft, **options(request.draft))))
            drafter = DraftModel(drafting, min(checkpoint.config.vocabulary, setup.draft.config.vocabulary))
        if not plan.resident:
            notify(
                request.progress,
                f"{setup.name} does not fit in {format_size(setup.placement.budget)}, so part of it is read from the "
                "disk for each token. `edge-rag models plan` shows how, and the speed to expect.",
            )
        return Loaded(
            name=setup.name,
            context=plan.context,
            longest_context=checkpoint.config.max_context,
            budget=setup.placement.budget,
            device=setup.device,
            head=output.kind,
            head_reason=output.reason,
            tokenizer=tokenizer,
            engine=engine,
            recall=NativeRecall(engine, setup, request),
            drafter=drafter,
            setup=setup,
            close=engines.pop_all().close,
        )
