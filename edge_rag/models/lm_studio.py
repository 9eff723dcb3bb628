"""The models that LM Studio keeps. Its folders are only ever read.

They lie as `OWNER/NAME/FILE`, named after the Hugging Face repositories that they came from. LM Studio itself calls one
by a key: the name in lower case without "-gguf", or a name from its own catalogue, and then perhaps "@quantization".
"""

import json
import os
from contextlib import suppress
from glob import glob
from pathlib import Path

_FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError)


def repositories() -> dict[str, Path]:
    folder = _home() / "models"
    with suppress(*_FAULTS):
        folder = Path(json.loads((_home() / "settings.json").read_bytes())["downloadsFolder"] or folder).absolute()
    return {Path(name).as_posix(): folder / name for name in sorted(glob("*/*/", root_dir=folder))}


def folders_of(repository: str) -> list[Path]:
    return [folder for name, folder in repositories().items() if name.lower() == repository.lower()]


def meanings(key: str) -> list[str]:
    """What a key may stand for, each as `repository[:quantization]`."""
    name, _, quantization = key.partition("@")
    bases = []
    with suppress(*_FAULTS):
        # Its catalogue's names are in lower case. `Qwen/Qwen3-8B` is the repository, on any file system.
        if name == name.lower():
            needed = json.loads((_home() / "hub" / "models" / name / "manifest.json").read_bytes())["dependencies"]
            bases = ["/".join(base.lower().split("/")[:2]) for each in needed for base in each["modelKeys"]]
    meant = []
    for repository in repositories():
        lower = repository.lower()
        keys = [lower.partition("/")[2], lower.partition("/")[2].removesuffix("-gguf"), *[lower] * bool(quantization)]
        if lower in bases or name.lower() in keys:
            meant.append(f"{repository}:{quantization}".removesuffix(":"))
    return meant


def holds(path: Path) -> bool:
    return any(map(path.is_relative_to, repositories().values()))


def _home() -> Path:
    user = Path(os.path.expanduser("~"))
    with suppress(*_FAULTS):
        return Path((user / ".lmstudio-home-pointer").read_text("utf-8-sig").strip())
    return former if os.path.isdir(former := user / ".cache" / "lm-studio") else user / ".lmstudio"
