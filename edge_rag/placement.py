"""Shares a memory budget between the interpreter, the library's models and the language model."""

from dataclasses import dataclass

from edge_rag import library_memory, memory
from edge_rag.errors import InputError, ModelError
from edge_rag.model_request import ModelRequest
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.devices import DevicePlan, DevicePlanner
from edge_rag.runtime.plan import Plan
from edge_rag.sizes import format_size

# Peaks, measured on Linux and rounded up.
INTERPRETER_BYTES = 65_000_000  # Python, NumPy and the command line
TOKEN_BYTES = 450  # for each entry of a vocabulary


@dataclass(frozen=True)
class Placement:
    budget: int
    process_bytes: int
    library_bytes: int
    plan: DevicePlan

    @property
    def cpu_plan(self) -> Plan:
        assert isinstance(self.plan, Plan)
        return self.plan

    @property
    def total_bytes(self) -> int:
        return self.process_bytes + self.library_bytes + self.plan.total_bytes

    @property
    def model_room(self) -> int:
        """What the language model may have, whatever its plan."""
        return self.budget - self.process_bytes - self.library_bytes

    @property
    def spare_bytes(self) -> int:
        return self.budget - self.total_bytes


def process_bytes(vocabulary: int) -> int:
    return INTERPRETER_BYTES + TOKEN_BYTES * vocabulary


def place(
    name: str, checkpoint: Checkpoint, planner: DevicePlanner, request: ModelRequest, left_bytes: int = 0
) -> Placement:
    """With no budget, it is what is free now, or the least that works if that is more.

    `left_bytes` are held by the libraries of a device that was tried in vain.
    """
    budget, context = request.budget, request.context
    if context and context > planner.longest_context:
        raise InputError(f"{name} allows a context of at most {planner.longest_context:,} tokens. Lower --context.")
    process = process_bytes(checkpoint.config.vocabulary) + left_bytes
    library = library_memory.needed() if request.with_library else 0
    least = process + library + planner.smallest(context).total_bytes
    room = min(budget or max(memory.usable_bytes(), least), memory.installed_bytes())
    if plan := planner.within(room - process - library, context, request.max_tokens):
        return Placement(room, process, library, plan)

    limit = "--memory allows" if room == budget else "this machine has"
    at_context = f" with a context of {context:,}" if context else ""
    remedy = f"Use --memory {-(-least // 10**6)}MB or more, or" if least <= memory.installed_bytes() else "Use"
    saving = f" --device cpu would save the {format_size(left_bytes)} that trying the GPU took." if left_bytes else ""
    raise ModelError(
        f"{name} needs at least {format_size(least)} of memory{at_context}, even when streamed from the disk, but "
        f"{limit} {format_size(room)}. {remedy} a smaller model{' or --context' if context else ''}.{saving}"
    )
