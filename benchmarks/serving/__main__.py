"""The server beside the Python API: the time to a first token (`overhead`), and 500 requests from 20 clients (`mix`).

The two take turns at one prompt, which both have read, so that the server's part is not lost in the model's.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from benchmarks.harness import ResultsLog, command_line
from benchmarks.serving.mix import CHAT, NOTES, mix
from benchmarks.serving.process import Served, contents, served
from edge_rag import Chat, Library, Model

_PROMPTS = {
    "short": ("model", "Name a river."),
    "long": ("model", " ".join(f"Locker {number} is empty." for number in range(350)) + " Which are empty?"),
    "library": ("edge-rag", "Which locker's key does Chiara keep?"),
}


def overhead(server: Served, library: Library, model: Model, name: str, prompt: str, pairs: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]

    def direct(note_first: Callable[[], None]) -> None:
        stream = (model if name == "model" else Chat(library, model)).stream(prompt, max_tokens=4)
        next(stream)
        note_first()
        stream.result()

    def through_server(note_first: Callable[[], None]) -> None:
        with server.opened(CHAT, {"model": name, "messages": messages, "max_tokens": 4, "stream": True}) as response:
            next(contents(response))
            note_first()
            response.read()

    def milliseconds(ask: Callable[[Callable[[], None]], None]) -> float:
        time.sleep(0.05)  # the other's threads go to sleep
        times = [time.perf_counter()]
        ask(lambda: times.append(time.perf_counter()))
        return 1000 * (times[1] - times[0])

    _warming, *timed = [(milliseconds(direct), milliseconds(through_server)) for _ in range(1 + pairs)]
    added = [through - alone for alone, through in timed]
    return {
        "tokens": model.count(prompt),
        "API ms": round(median(alone for alone, _ in timed), 1),
        "added ms, quartiles": [round(each, 1) for each in quantiles(added)],
    }


def main() -> None:
    parser = command_line(__doc__, "5 pairs and 50 requests")
    parser.add_argument("part", nargs="?", choices=["overhead", "mix"], help="default: both")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    log, quick = ResultsLog("serving", arguments.fresh), arguments.quick
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDGE_RAG_HOME"], notes = folder, Path(folder, "notes")
        notes.mkdir()
        for file, text in NOTES.items():
            (notes / file).write_text(text)
        with Library() as library, Model(arguments.model, head="dense") as model:
            library.ingest(notes)
            with served("--model", arguments.model, "--head", "dense") as server:
                both = server, library, model
                runs = {
                    f"overhead, {key}": partial(overhead, *both, *asked, 5 if quick else 30)
                    for key, asked in _PROMPTS.items()
                }
                for key, run in (runs | {"mix": partial(mix, *both, 50 if quick else 500)}).items():
                    if key.startswith(arguments.part or ""):
                        print(f"{key}: {log.measure(f'{key} {arguments.model} {quick}', run)}", flush=True)


if __name__ == "__main__":
    main()
