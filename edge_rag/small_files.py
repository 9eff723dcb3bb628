"""What is remembered between runs in a line or two of JSON."""

import json
import os
from pathlib import Path


def write_json(path: Path, value: object) -> None:
    """The file appears whole or not at all, whoever else is writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        draft.write_text(json.dumps(value, indent=2) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
