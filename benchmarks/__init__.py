"""Speed, memory and quality measurements: a folder for each subject, on `harness.py`.

`python -m benchmarks.SUBJECT` runs a subject's main benchmark, and `benchmarks.SUBJECT_PART` its file PART.py.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path


class _Parts:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, command = name.replace("ask_overhead", "answers_overhead").partition(".")
        file = Path(__file__).parent / f"{command.replace('_', '/', 1)}.py"
        return spec_from_file_location(name, file) if package == __name__ and file.is_file() else None


sys.meta_path.append(_Parts)
