"""`edge-rag train-restore`: from text files to an adapter. A run that is started again resumes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from edge_rag import paths, readers, restore_adapters
from edge_rag.errors import EdgeRagError, InputError, ModelError
from edge_rag.model_setup import Setup
from edge_rag.progress import ProgressCallback, counter
from edge_rag.readers.source import Skipped, Source, Unreadable
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cpu.backend import CpuBackend
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.training import examples
from edge_rag.runtime.kv.wording import Wording
from edge_rag.runtime.text import ChatTemplate, load_tokenizer

_HELD_OUT = 7  # one context in so many is never trained on


@dataclass(frozen=True)
class Course:
    contexts: int
    context_tokens: int
    questions: int
    steps: int
    seed: int


@dataclass(frozen=True)
class Trained:
    folder: Path
    most_kept: float  # the adapter is used up to this share
    divergence: list[dict[str, float]]  # on the held-out contexts: `kept`, `without` the adapter and `with` it


def require_torch(device: str) -> str:
    """The device to train on."""
    if not find_spec("torch"):
        raise EdgeRagError('Training needs torch. In a clone of edge-rag, run: pip install ".[train]"')
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device. Use --device cpu.")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def read_passages(files: Sequence[Path]) -> list[examples.Passage]:
    passages: list[examples.Passage] = []
    for named in map(Path, map(os.path.expanduser, files)):
        for path in sorted(filter(Path.is_file, named.rglob("[!.]*"))) if named.is_dir() else [named]:
            try:
                passages += _records(path) or _paragraphs(path)
            except Skipped:
                continue
            except Unreadable as fault:
                raise InputError(f"{path} {fault}. Leave it out.") from fault
    return passages


def train(
    setup: Setup,
    quantize: str,
    passages: Sequence[examples.Passage],
    course: Course,
    device: str,
    output: Path | None,
    progress: ProgressCallback | None,
) -> Trained:
    import torch

    from edge_rag.runtime.kv.training import trainer
    from edge_rag.runtime.kv.training.student import Student

    checkpoint, context = setup.checkpoint, setup.placement.plan.context
    if checkpoint.config.mixture or checkpoint.config.latent:
        raise ModelError(f"{setup.name} is not a dense model, and only those take an adapter. Choose another.")
    tokenizer = load_tokenizer(checkpoint)
    wording = Wording(tokenizer, ChatTemplate(tokenizer))
    sizes = course.contexts, course.context_tokens, course.questions
    contexts = examples.make_contexts(passages, wording, *sizes, course.seed)
    if len(contexts) < 2:
        raise InputError(f"Training needs at least {2 * course.context_tokens:,} tokens of text. Name more files.")
    output = output or restore_adapters.own_folder() / adapter.folder_name(checkpoint)
    output = Path(os.path.expanduser(output)).absolute()
    output.mkdir(parents=True, exist_ok=True)
    work = paths.cache_folder() / "restore-training" / _digest(checkpoint.fingerprint, quantize)
    work.mkdir(0o700, parents=True, exist_ok=True)
    torch.set_num_threads(setup.threads)

    preparing = counter(progress, "prepare", f"Preparing {setup.name} (once)", "bytes")
    try:
        lock = FileLock(work.with_suffix(".lock")).acquire(timeout=0)
    except Timeout as error:
        raise EdgeRagError(f"Another process is training an adapter for {setup.name}. Wait for it to end.") from error
    options = {"context": context, "threads": setup.threads, "quantize": quantize, "progress": preparing}
    with lock, closing(cpu.load_engine(checkpoint, paths.packed_folder(), **options)) as engine:  # type: ignore[arg-type]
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


def _records(path: Path) -> list[examples.Passage]:
    """Nothing, unless every line is a JSON object with a `text`, and some have `questions`."""
    if path.suffix != ".jsonl":
        return []
    try:
        with path.open(encoding="utf-8") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        if any("questions" in row for row in rows):
            return [
                examples.Passage(f"{path} {row.get('title')}", _text(row["text"]), _texts(row.get("questions", [])))
                for row in rows
            ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable('must have a JSON object a line, with "text" and perhaps a list of "questions"') from error
    return []


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value.encode(errors="replace").decode()


def _texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list):
        raise TypeError
    return tuple(_text(value)[:500] for value in values)


def _paragraphs(path: Path) -> Iterator[examples.Passage]:
    with path.open("rb") as file:
        for section in readers.read(Source(path.name, file, os.fstat(file.fileno()).st_size)):
            yield from (examples.Passage(str(path), text) for text in section.text.split("\n\n") if text.strip())


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
