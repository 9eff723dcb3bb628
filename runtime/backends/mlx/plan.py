"""The native planner, with MLX's sizes. Memory is unified, so there is one budget."""

from dataclasses import dataclass

from edge_rag.runtime.backends.mlx import sizes
from edge_rag.runtime.backends.mlx.layout import Precision, arc_forms, mlx_layout
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.devices import Unsupported
from edge_rag.runtime.plan import Plan, Planner
from edge_rag.runtime.weights.layout import Layout

# MLX's libraries and the readers' threads. The first is measured. The second, with Metal's kernels, is an allowance.
CPU_BUILD_BYTES = 25_000_000
METAL_BYTES = 200_000_000


@dataclass(frozen=True)
class Hardware:
    precision: Precision
    library_bytes: int
    working_set: int | None = None  # the most that Metal should be given


class MlxPlanner(Planner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        hardware: Hardware,
        *,
        quantize: str = "q4",
        kv_type: str = "f16",
        head_bytes: int | None = None,
        draft: Planner | None = None,
    ) -> None:
        self._hardware, self._name = hardware, checkpoint.name
        self._host_head = head_bytes or 0
        if head_bytes is not None:
            config = checkpoint.config
            forms = arc_forms(config.vocabulary, config.width, hardware.precision)
            head_bytes = sum(form.size for form in forms) + 4 * (forms[1].shape[1] + 1) * config.width
        super().__init__(checkpoint, quantize=quantize, kv_type=kv_type, head_bytes=head_bytes, draft=draft)

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> Plan | None:
        limit = self._hardware.working_set
        if limit is None or room <= limit:
            return super().within(room, context, max_tokens)
        if plan := super().within(limit, context, max_tokens):
            return plan
        raise Unsupported(
            f"{self._name} needs more than the {limit / 1e9:.1f} GB that macOS gives the GPU. "
            "Lower --context, or use --device cpu."
        )

    def _layout(self, checkpoint: Checkpoint, quantize: str) -> Layout:
        return mlx_layout(checkpoint, quantize, self._hardware.precision)

    def _kv_bytes(self, context: int) -> int:
        return sizes.kv_bytes(self._config, context, self._kv_type)

    def _scratch_bytes(self, context: int, pass_tokens: int) -> int:
        config = self._config
        running = sizes.device_scratch_bytes(config, context, pass_tokens) + sizes.host_scratch_bytes(
            config, pass_tokens
        )
        # A compressed head is held twice while it is rearranged, before the cache or any layer has its memory.
        loading = self._host_head - self._kv_bytes(context) - max(self._layers)
        return max(running, loading) + self._hardware.library_bytes


def device_bytes(checkpoint: Checkpoint, plan: Plan, hardware: Hardware) -> int:
    """The part of a plan that is in MLX's arrays."""
    host = sizes.host_scratch_bytes(checkpoint.config, plan.context) + hardware.library_bytes + plan.draft_bytes
    return plan.total_bytes - min(host, plan.scratch_bytes + plan.draft_bytes)
