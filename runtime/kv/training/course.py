"""From passages to a RestoreKV adapter. A run that is started again resumes."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cpu.backend import CpuBackend
from edge_rag.runtime.backends.setup import NativeSetup
from edge_rag.runtime.errors import InputFault, ModelFault
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.training import examples
from edge_rag.runtime.kv.wording import Wording
from edge_rag.runtime.placement import Setup
from edge_rag.runtime.progress import counter
from edge_rag.runtime.text import ChatTemplate, load_tokenizer

_HELD_OUT = 7  # one context in so many is never trained on
_DAY = date(2025, 6, 16)  # for templates that print the date: any will do, but a resumed run needs the same


@dataclass(frozen=True)
class Course:
    contexts: int
    context_tokens: int
    questions: int
    steps: int
    seed: int

    @property
    def context(self) -> int:
        """That the model needs."""
        return self.context_tokens + examples.ROOM


@dataclass(frozen=True)
class Trained:
    folder: Path
    most_kept: float  # the adapter is used up to this share
    divergence: list[dict[str, float]]  # on the held-out contexts: `kept`, `without` the adapter and `with` it


def require_torch(device: str) -> str:
    """The device to train on."""
    if not find_spec("torch"):
        raise ModelFault('Training needs torch. In a clone of edge-rag, run: pip install ".[train]"')
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise InputFault("torch finds no CUDA device. Use --device cpu.")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def train_adapter(
    setup: Setup, passages: Sequence[examples.Passage], course: Course, device: str, output: Path | None, work: Path
) -> Trained:
    """`output` is by default among the host's own adapters. Unfinished work is kept under `work`."""
    import torch

    from edge_rag.runtime.kv.training import trainer
    from edge_rag.runtime.kv.training.student import Student

    assert isinstance(setup, NativeSetup)
    checkpoint, context = setup.checkpoint, setup.place("cpu").plan.context
    quantize, progress = setup.options.quantize, setup.options.progress
    if not checkpoint.graph.is_plain:
        raise ModelFault(
            f"{setup.name} is not a dense model with Llama's attention, and only those take an adapter. Choose another."
        )
    tokenizer = load_tokenizer(checkpoint)
    wording = Wording(tokenizer, ChatTemplate(tokenizer), day=_DAY)
    sizes = course.contexts, course.context_tokens, course.questions
    contexts = examples.make_contexts(passages, wording, *sizes, course.seed)
    if len(contexts) < 2:
        raise InputFault(f"Training needs at least {2 * course.context_tokens:,} tokens of text. Name more files.")
    output = output or setup.host.own_adapters[0] / adapter.folder_name(checkpoint)
    output = Path(os.path.expanduser(output)).absolute()
    output.mkdir(parents=True, exist_ok=True)
    work /= _digest(checkpoint.fingerprint, quantize)
    work.mkdir(0o700, parents=True, exist_ok=True)
    torch.set_num_threads(setup.threads)

    preparing = counter(progress, "prepare", f"Preparing {setup.name} (once)", "bytes")
    try:
        lock = FileLock(work.with_suffix(".lock")).acquire(timeout=0)
    except Timeout as error:
        raise ModelFault(f"Another process is training an adapter for {setup.name}. Wait for it to end.") from error
    options = {"context": context, "threads": setup.threads, "quantize": quantize, "progress": preparing}
    with lock, closing(cpu.load_engine(checkpoint, setup.host.packed_folder, **options)) as engine:
        backend = engine.backend
        assert isinstance(backend, CpuBackend)
        files = [work / f"{_digest(wording.opening(each.text), each.questions)}.example" for each in contexts]
        report = counter(progress, "examples", "Asking the model", "contexts")
        for done, (path, each) in enumerate(zip(files, contexts, strict=True)):
            report(done, len(files))
            if not path.exists():
                examples.write_example(path, engine, backend, wording, each)
        report(len(files), len(files))

        student = Student(checkpoint, backend, device, on_kernels=device == "cpu")
        learner = trainer.Trainer(student, course.seed)
        held_out, state = max(len(files) // _HELD_OUT, 1), work / f"{_digest(files, course)}.state"
        learner.start(files[held_out:], state, counter(progress, "start", "Fitting the first rows", "steps"))
        learner.train(files[held_out:], course.steps, state, counter(progress, "train", "Training", "steps"))
        found = learner.check(files[:held_out], counter(progress, "check", "Checking", "contexts"))
        divergence = [{"kept": kept, "without": pair[0], "with": pair[1]} for kept, pair in found.items()]
        most_kept = trainer.most_kept(found)
        notes = {"model": adapter.model_name(checkpoint.name), "scorers": examples.SCORERS, "most_kept": most_kept}
        learner.export(output, {**notes, "course": vars(course), "divergence": divergence})
        shutil.rmtree(work)
    return Trained(output, most_kept, divergence)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
