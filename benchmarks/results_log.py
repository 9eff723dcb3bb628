"""Results saved as they arrive, so that an interrupted benchmark resumes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"


class ResultsLog:
    """One JSON line a result, in `benchmarks/results/NAME.jsonl`. The last line for a key wins."""

    def __init__(self, name: str, fresh: bool = False) -> None:
        FOLDER.mkdir(exist_ok=True)
        self.path = FOLDER / f"{name}.jsonl"
        if fresh:
            self.path.unlink(missing_ok=True)
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.results: dict[str, Any] = {row["key"]: row["value"] for row in map(json.loads, lines)}

    def measure(self, key: str, run: Callable[[], Any]) -> Any:
        """The saved result for a key; `run` makes it if there is none."""
        if key not in self.results:
            self.results[key] = run()
            with self.path.open("a") as file:
                file.write(json.dumps({"key": key, "value": self.results[key]}) + "\n")
        return self.results[key]
