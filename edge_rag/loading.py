"""From a request to an engine that is ready to run."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from edge_rag import paths
from edge_rag.engines import plan_model
from edge_rag.errors import ModelError
from edge_rag.loaded import Loaded
from edge_rag.memory import release_freed
from edge_rag.model_request import ModelRequest
from edge_rag.model_setup import Setup, fall_back, settle_head
from edge_rag.progress import counter, notify
from edge_rag.recall import NativeRecall
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.devices import DeviceFull, Unavailable, Unsupported, package_of
from edge_rag.runtime.drafting import DraftModel, same_vocabulary
from edge_rag.runtime.text import load_tokenizer
from edge_rag.sizes import format_size


def load(request: ModelRequest) -> Loaded:
    setup = plan_model(request)
    if isinstance(setup, Setup):
        return _load_native(request, setup)
    from edge_rag.llama_loading import load_llama

    return load_llama(request, setup)


def _load_native(request: ModelRequest, setup: Setup) -> Loaded:
    try:
        return _load_as_planned(request, setup)
    except (Unavailable, Unsupported, DeviceFull) as refusal:
        fall_back(request, setup.device, refusal)
    return _load_as_planned(request, setup.on_cpu())  # only now has the refusal let go of what was loaded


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
        if smaller := engine.kv_backend.replanned:
            setup, plan = replace(setup, placement=replace(setup.placement, plan=smaller)), smaller
            notify(request.progress, f"The GPU had less memory free than expected, so it holds less of {setup.name}.")
        if output.gathered:
            output.gathered.watch(engine)
        drafter = None
        if setup.draft:
            drafting = engines.enter_context(closing(cpu.load_engine(setup.draft, **options(request.draft))))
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
