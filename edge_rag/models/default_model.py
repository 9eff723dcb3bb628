"""The model that runs when the user names none."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edge_rag import paths
from edge_rag.errors import DownloadError, ModelError, StorageError
from edge_rag.models import library_memory, model_files
from edge_rag.models.hub import NotOnHub
from edge_rag.runtime import (
    COMFORTABLE_CONTEXT,
    ModelFiles,
    Options,
    atomic_write,
    format_size,
    machine,
    memory,
    notify,
    process_bytes,
)

PATIENCE_S = 15
TYPICAL_PROMPT_TOKENS = 500
_SCRATCH_BYTES = 100_000_000
_GPU_SCRATCH_BYTES = 1_300_000_000  # with CUDA's context, and what its planner leaves free
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Candidate:
    """Enough about a model to judge it before it is downloaded."""

    name: str
    model: str
    layer_parameters: float  # without the embedding table, which costs a prompt nothing
    weight_bytes: float  # as run by default
    kv_bytes_per_token: int  # in F16: 2 tensors x layers x KV heads x head size x 2 bytes
    vocabulary: int

    def memory_needed(self, context: int | None) -> int:
        """To keep all of it in memory."""
        beside = process_bytes(self.vocabulary) + library_memory.USUAL_BYTES + _SCRATCH_BYTES
        return self.own_bytes(context) + beside

    def own_bytes(self, context: int | None) -> int:
        return int(self.weight_bytes) + self.kv_bytes_per_token * (context or COMFORTABLE_CONTEXT)

    def first_token_s(self, operations_per_s: float) -> float:
        return 2 * self.layer_parameters * TYPICAL_PROMPT_TOKENS / (operations_per_s * machine.SUSTAINED_SHARE)


RANKED = (
    Candidate("Qwen3-8B", "Qwen/Qwen3-8B-GGUF:Q4_K_M", 6.95e9, 5.2e9, 4 * 36 * 8 * 128, 151936),
    Candidate("Qwen3-4B", "Qwen/Qwen3-4B-GGUF:Q4_K_M", 3.63e9, 2.7e9, 4 * 36 * 8 * 128, 151936),
    Candidate("SmolLM3-3B", "HuggingFaceTB/SmolLM3-3B", 2.81e9, 2.0e9, 4 * 36 * 4 * 128, 128256),
    # Sized for Q8_0, in case the listing has nothing smaller.
    Candidate("Qwen3-1.7B", "Qwen/Qwen3-1.7B-GGUF", 1.41e9, 1.9e9, 4 * 28 * 8 * 128, 151936),
    Candidate("SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.61e9, 1.2e9, 4 * 24 * 32 * 64, 49152),
    Candidate("SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", 0.315e9, 0.3e9, 4 * 32 * 5 * 64, 49152),
)


def choice_file() -> Path:
    return paths.data_folder() / "default-model.json"


def remembered(budget: int | None = None) -> str | None:
    return _read_choices().get(_key(budget))


def choose(options: Options, gpu_bytes: Callable[[], int] = lambda: 0) -> ModelFiles:
    """Each limit on memory has a choice of its own.

    A model that lies wholly on a GPU is taken to be quick. It must fit the host's memory too, in case the GPU fails.
    """
    budget, context, progress = options.budget, options.context, options.progress
    if (earlier := remembered(budget)) and (path := model_files.on_disk(earlier)):
        room = min(budget or memory.installed_bytes(), memory.installed_bytes())
        if all(known.memory_needed(None) <= room for known in RANKED[:-1] if known.model == earlier):
            return ModelFiles(earlier, path)

    room = min(budget, memory.installed_bytes()) if budget else memory.usable_bytes()
    speed = machine.prefill_operations_per_second(options.threads or machine.default_threads())
    if room < (least := process_bytes(RANKED[-1].vocabulary) + _SCRATCH_BYTES):
        raise ModelError(f"No default model runs in {format_size(room)}. Allow more than {format_size(least)}.")
    # If none fits, the smallest is streamed, or refused by the planner with the least that it needs.
    fitting = [candidate for candidate in RANKED if candidate.memory_needed(context) <= room] or [RANKED[-1]]
    gpu_room = gpu_bytes() - _GPU_SCRATCH_BYTES
    on_gpu = [candidate for candidate in fitting if candidate.own_bytes(context) <= gpu_room]
    quick = [candidate for candidate in fitting if candidate in on_gpu or candidate.first_token_s(speed) <= PATIENCE_S]
    slow = sorted((candidate for candidate in fitting if candidate not in quick), key=lambda c: c.layer_parameters)
    passed_over = {c: f"needs {format_size(c.memory_needed(context))}" for c in RANKED if c not in fitting}
    where = " on the CPU, and is too large for the GPU" if gpu_room > 0 else ""
    passed_over |= {c: f"would take {c.first_token_s(speed):.0f} s to start{where}" for c in slow}

    unreachable: DownloadError | None = None  # once the network has failed, only the disk is asked
    failure: Exception | None = None
    for candidate in quick + slow:  # a slow answer is better than none
        try:
            path = model_files.on_disk(candidate.model)
            if path is None and unreachable:
                raise unreachable
            path = path or model_files.locate(candidate.model, offline=options.offline, progress=progress)
        except NotOnHub as error:
            passed_over[candidate], failure = "is not offered by the hub", failure or error
        except DownloadError as error:
            passed_over[candidate], failure, unreachable = "is not on disk and could not be downloaded", error, error
        except StorageError as error:
            passed_over[candidate], failure = "could not be stored", error
        else:
            better = [f"{other.name} {passed_over[other]}" for other in RANKED[: RANKED.index(candidate)]]
            wait = f"should start an answer in about {max(candidate.first_token_s(speed), 1):.0f} s"
            notify(
                progress,
                f"Chose {candidate.name}: it needs {format_size(candidate.memory_needed(context))} of the "
                f"{format_size(room)} available and {'fits the GPU' if candidate in on_gpu else wait}. "
                f"{'; '.join(better) or 'It is first on the list'}. "
                f"Use --model for another, or delete {choice_file()} to choose again.",
            )
            _remember(budget, candidate.model)
            return ModelFiles(candidate.model, path)
    if isinstance(failure, StorageError):
        raise failure
    raise DownloadError(f"No language model is on disk. {failure}") from failure


def _key(budget: int | None) -> str:
    return str(budget) if budget else "auto"


def _read_choices() -> dict[str, str]:
    """The file is {"version": 1, "choices": {"auto" or a budget in bytes: model}}. A damaged one is made again."""
    try:
        stored = json.loads(choice_file().read_bytes())
        if stored["version"] > _FORMAT_VERSION:
            raise ModelError(f"{choice_file()} is from a newer edge-rag. Upgrade, delete the file, or use --model.")
        return {key: model for key, model in stored["choices"].items() if isinstance(model, str)}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _remember(budget: int | None, model: str) -> None:
    record = {"version": _FORMAT_VERSION, "choices": {**_read_choices(), _key(budget): model}}
    with atomic_write(choice_file()) as file:
        file.write(f"{json.dumps(record, indent=2)}\n".encode())
