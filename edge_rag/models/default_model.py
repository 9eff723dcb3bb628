"""The model that runs when the user names none: how it is chosen, tried and remembered."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from edge_rag import paths
from edge_rag.errors import DownloadError, ModelError, StorageError
from edge_rag.models import hub, model_files
from edge_rag.models.candidates import RANKED, SCRATCH_BYTES, Assessment, Candidate, assess
from edge_rag.runtime import ModelFiles, Options, atomic_write, format_size, machine, memory, notify, process_bytes
from edge_rag.version import VERSION

_FORMAT_VERSION = 1

# Says how a model failed its trial: "" if it passed, and None if it could not be tried with these options.
Trial = Callable[[ModelFiles], str | None]


@dataclass
class _Record:
    """The file is these fields as JSON, with "version": 1. Only `choices` must be there."""

    choices: dict[str, str] = field(default_factory=dict)  # by "auto", or by a budget in bytes
    untried: list[str] = field(default_factory=list)  # chosen by a command that loads nothing
    failed: dict[str, str] = field(default_factory=dict)  # with the version of edge-rag in which each did


def choice_file() -> Path:
    return paths.data_folder() / "default-model.json"


def remembered(budget: int | None = None) -> str | None:
    return _read().choices.get(_key(budget))


def better(assessed: Assessment) -> Candidate | None:
    """A model that would be chosen now, and ranks above the remembered one."""
    record, ranked = _read(), [candidate.model for candidate in RANKED]
    if (current := record.choices.get(_key(None))) not in ranked:
        return None
    above = ranked[: ranked.index(current)]
    return next((c for c in assessed.quick if c.model in above and record.failed.get(c.model) != VERSION), None)


def choose(
    options: Options,
    accelerator: Callable[[], tuple[str, int]] = lambda: ("cpu", 0),
    trial: Trial = lambda files: None,
    again: bool = False,
) -> ModelFiles:
    """Each limit on memory has a choice of its own, which stays unless it is made `again`.

    `accelerator` gives the device that will be used, and the bytes of its own memory.
    """
    budget, failures = options.budget, {}
    if not again and (earlier := _still_good(budget)):
        if earlier.name not in _read().untried:
            return earlier
        if not (verdict := _try(earlier, trial, options)):
            _remember(budget, earlier.name, tried=verdict is not None)
            return earlier
        failures[earlier.name] = verdict

    speed = machine.prefill_operations_per_second(options.threads or machine.default_threads())
    assessed = assess(options, speed, *accelerator())
    if assessed.room < (least := process_bytes(RANKED[-1].vocabulary) + SCRATCH_BYTES):
        raise ModelError(
            f"No default model runs in {format_size(assessed.room)}. Allow more than {format_size(least)}."
        )

    waiting = assessed.quick + assessed.slow  # a slow answer is better than none
    passed_over = dict(assessed.objections)
    unreachable: DownloadError | None = None  # once the network has failed, only the disk is asked
    failure: Exception | None = None
    is_stopgap = False  # while a better one is partly fetched, the choice is not remembered
    while waiting:
        candidate = waiting.pop(0)
        try:
            path = model_files.on_disk(candidate.model)
            if path is None and unreachable:
                raise unreachable
            path = path or model_files.locate(candidate.model, offline=options.offline, progress=options.progress)
        except hub.NotOnHub as error:
            passed_over[candidate], failure = "is not offered by the hub", failure or error
        except DownloadError as error:
            passed_over[candidate], failure, unreachable = "is not on disk and could not be downloaded", error, error
            is_stopgap |= bool(hub.unfinished(model_files.on_the_hub(candidate.model)[0]))
        except StorageError as error:
            passed_over[candidate], failure = "could not be stored", error
        else:
            files = ModelFiles(candidate.model, path)
            if not (verdict := failures.get(files.name) or _try(files, trial, options)):
                notify(options.progress, _reasons(candidate, assessed, passed_over, speed, options.context))
                if is_stopgap:
                    notify(options.progress, "That is for this run only: the next goes on with the download.")
                else:
                    _remember(budget, candidate.model, tried=verdict is not None)
                return files
            failures[files.name], passed_over[candidate] = verdict, "failed its trial"
            # The fault may be in how its family is run, so the others of that family are fetched last.
            kin = [other for other in waiting if other.sketch["model_type"] == candidate.sketch["model_type"]]
            waiting = [other for other in waiting if other not in kin] + kin
            passed_over |= {other: f"is of {candidate.name}'s family" for other in kin if other not in passed_over}
    if failures:
        raise ModelError(
            f"No default model passed its trial: {', '.join(failures)} failed. Delete any that is damaged with "
            f"`edge-rag models delete NAME --download`, or name a model with --model. {unreachable or ''}".rstrip()
        )
    if isinstance(failure, StorageError):
        raise failure
    raise DownloadError(f"No language model is on disk. {failure}") from failure


def _still_good(budget: int | None) -> ModelFiles | None:
    if (earlier := remembered(budget)) and (path := model_files.on_disk(earlier)):
        room = min(budget or memory.installed_bytes(), memory.installed_bytes())
        if all(known.memory_needed(None) <= room for known in RANKED[:-1] if known.model == earlier):
            return ModelFiles(earlier, path)
    return None


def _try(files: ModelFiles, trial: Trial, options: Options) -> str | None:
    if verdict := trial(files):
        record = _read()
        record.failed[files.name] = VERSION
        _write(record)
        freeing = f" `edge-rag models delete {files.name} --download` frees its space."
        remarks = verdict + freeing * (not model_files.keeper(files.path))
        notify(options.progress, f"{files.name} failed its trial, so it is passed over. {remarks}")
    return verdict


def _reasons(
    chosen: Candidate, assessed: Assessment, passed_over: dict[Candidate, str], speed: float, context: int | None
) -> str:
    above = [f"{other.name} {passed_over[other]}" for other in RANKED[: RANKED.index(chosen)] if other in passed_over]
    wait = f"should start an answer in about {max(chosen.first_token_s(speed), 1):.0f} s"
    return (
        f"Chose {chosen.name}: it needs {format_size(chosen.memory_needed(context))} of the "
        f"{format_size(assessed.room)} available and {'fits the GPU' if chosen in assessed.on_gpu else wait}. "
        f"{'; '.join(above) or 'It is first on the list'}. "
        "Use --model for another, or `edge-rag models choose` to choose again."
    )


def _key(budget: int | None) -> str:
    return str(budget) if budget else "auto"


def _read() -> _Record:
    """A damaged file is made again."""
    try:
        stored = json.loads(choice_file().read_bytes())
        if stored["version"] > _FORMAT_VERSION:
            raise ModelError(f"{choice_file()} is from a newer edge-rag. Upgrade, delete the file, or use --model.")
        choices = {key: model for key, model in stored["choices"].items() if isinstance(model, str)}
        return _Record(choices, list(stored.get("untried", ())), dict(stored.get("failed", {})))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return _Record()


def _remember(budget: int | None, model: str, tried: bool = True) -> None:
    record = _read()
    record.choices[_key(budget)] = model
    record.untried = [other for other in record.untried if other != model] + [model] * (not tried)
    if tried:
        record.failed.pop(model, None)
    _write(record)


def _write(record: _Record) -> None:
    with atomic_write(choice_file()) as file:
        file.write(f"{json.dumps({'version': _FORMAT_VERSION, **vars(record)}, indent=2)}\n".encode())
