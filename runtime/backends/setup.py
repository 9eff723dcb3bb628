"""The native engine's part in planning and loading a model."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_rag.runtime import device_choice, memory
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.devices import package_of
from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.head.choosing import Heads
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.native_prefix_cache import NativePrefixCache
from edge_rag.runtime.kv.snapshot_prefix_cache import SnapshotPrefixCache
from edge_rag.runtime.options import Host, Options
from edge_rag.runtime.placement import Loaded, Placement, Setup, process_bytes
from edge_rag.runtime.plan import LARGEST_DIMENSION, Plan, Planner
from edge_rag.runtime.progress import counter
from edge_rag.runtime.text import load_tokenizer
from edge_rag.runtime.text.gguf_vocabulary import check_vocabulary
from edge_rag.runtime.weights.layout import effective_quantization

_NOISE_BYTES = 10_000_000


def open_native(path: Path) -> Checkpoint:
    """It raises UnsupportedModel for a sound model that the native engine cannot run."""
    checkpoint = open_checkpoint(path)
    cpu.check_shape(checkpoint)
    if checkpoint.format == "gguf":
        check_vocabulary(checkpoint.settings)
    return checkpoint


def _for_context(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """Only a context that was asked for changes the graph, so results never depend on the memory that is free."""
    graph = checkpoint.graph
    return (
        replace(checkpoint, graph=graph.longer)
        if graph.longer and (options.context or 0) > graph.max_context
        else checkpoint
    )


class NativeSetup(Setup):
    engine = "native"
    even_so = "even when streamed from the disk"

    def __init__(
        self, name: str, checkpoint: Checkpoint, draft: Checkpoint | None, options: Options, host: Host
    ) -> None:
        super().__init__(name, options, host)
        checkpoint, draft = _for_context(checkpoint, options), draft and _for_context(draft, options)
        self.checkpoint, self.draft, self.settings = checkpoint, draft, checkpoint.settings
        self.longest_context = min((checkpoint.graph.longer or checkpoint.graph).max_context, LARGEST_DIMENSION)
        self.fingerprint = checkpoint.fingerprint
        self.process_bytes = process_bytes(checkpoint.graph.vocabulary)
        self.heads = Heads(name, checkpoint, options, self.threads, host.packed_folder)
        self._head_bytes = self.heads.expected_bytes()
        self._shared: dict[str, Any] = {
            "quantize": options.quantize,
            "kv_type": options.kv_type,
            "threads": self.threads,
        }
        self._held_before: int | None = None

    def best_device(self) -> str:
        self._held_before = memory.held_bytes() if device_choice.tries_any(self.options) else None
        return device_choice.choose(self.options, self.host)

    def left_bytes(self, device: str) -> int:
        """A library that has been imported stays. A device's own plan allows for it, and the CPU's must be told."""
        left = memory.held_bytes() - self._held_before if self._held_before and device == "cpu" else 0
        return left if left > _NOISE_BYTES else 0

    def planner(self, device: str, gpu_memory: int | None) -> Planner:
        draft = cpu.planner(self.draft, **self._shared) if self.draft else None
        return package_of(device).planner(
            self.checkpoint, **self._shared, head_bytes=self._head_bytes, draft=draft, gpu_memory=gpu_memory
        )

    def load(self, placement: Placement, closers: ExitStack) -> Loaded:
        checkpoint, options = self.checkpoint, self.options
        output = self.heads.settle(placement.model_room)
        if self._head_bytes != (head_bytes := self.heads.bytes_of(output)):  # it is not the head that was planned for
            self._head_bytes = head_bytes
            placement = self.place(placement.device, left_bytes=placement.process_bytes - self.process_bytes)
        plan, tokenizer = placement.plan, load_tokenizer(checkpoint)
        if self.draft:
            self.check_draft(tokenizer, load_tokenizer(self.draft))
        memory.release_freed()

        def start(name: object, model: Checkpoint, device: str, **more: Any) -> NativeEngine:
            more |= self._shared | {"context": plan.context, "pack": options.pack}
            report = counter(options.progress, "prepare", f"Preparing {name} (once)", "bytes")
            engine = package_of(device).load_engine(model, self.host.packed_folder, progress=report, **more)
            return closers.enter_context(closing(engine))

        engine, drafter = start(self.name, checkpoint, placement.device, plan=plan, head=output.head), None
        if output.gathered:
            output.gathered.watch(engine)
        if self.draft:
            shared_tokens = min(checkpoint.graph.vocabulary, self.draft.graph.vocabulary)
            drafter = DraftModel(start(options.draft, self.draft, "cpu"), shared_tokens)

        # Unless a context was asked for, a pinned document may use the memory that the plan leaves spare.
        spare = placement.budget - placement.total_bytes if plan.spare_kv_bytes is None else plan.spare_kv_bytes
        identity = checkpoint.fingerprint, effective_quantization(checkpoint, options.quantize), self.host.version
        prefixes = (SnapshotPrefixCache if engine.backend.bounded else NativePrefixCache)(
            engine, self.store, checkpoint.name, identity, spare * (options.context is None), self.adapters
        )
        return Loaded(placement, engine, tokenizer, prefixes, output.kind, output.reason, drafter)

    def adapters(self) -> Sequence[adapter.Adapter]:
        """The model's RestoreKV adapters, in order of preference."""
        if not self.checkpoint.graph.is_plain:
            return []
        published = self.host.published_adapters(adapter.model_name(self.checkpoint.name))
        folders = [*adapter.folders_for(self.checkpoint, self.host.own_adapters), *published]
        return [adapter.Adapter(folder, self.checkpoint) for folder in folders]

    def fit_head(self, texts: Iterable[str] | None) -> dict[str, Any]:
        heads, fit = self.heads, None
        if not heads.ruled_out():
            # Planned as if the compressed head were there already, since the dense one might not fit.
            self._head_bytes = heads.arc_bytes
            record = heads.fitter(self.place("cpu").model_room).thorough(texts)
            heads.forget_gathered()
            self._head_bytes = heads.expected_bytes()
            fit = {"tokens": record.tokens, **vars(record.check), "passed": record.check.passed}
        return {"bytes": {"arc": heads.arc_bytes, "dense": heads.dense_bytes}, "fit": fit}

    def describe(self, placement: Placement) -> dict[str, Any]:
        from edge_rag.runtime.estimate import estimate

        head, plan = self.heads.foreseen(placement.model_room), placement.plan
        described = {"head": head.kind, "head_reason": head.reason, "layers": len(self.checkpoint.graph.layers)}
        if placement.device != "cpu" or not isinstance(plan, Plan):
            return described
        return described | {
            "pinned_layers": len(plan.memory.layers),
            "slots": len(plan.slots),
            "streamed_bytes_per_pass": plan.disk.layer_bytes,
            "absent_expert_bytes": plan.disk.expert_bytes,
            "bytes": {
                "process": placement.process_bytes,
                "library": placement.library_bytes,
                "kv": plan.kv_bytes,
                "scratch": plan.scratch_bytes,
                "head": plan.head_bytes,
                "layers": plan.memory.layer_bytes,
                "slots": plan.memory.slot_bytes,
                "experts": plan.memory.expert_bytes,
                "draft": plan.draft_bytes,
                "total": placement.total_bytes,
            },
            "expected": vars(estimate(self.checkpoint, plan, self.threads)),
        }
