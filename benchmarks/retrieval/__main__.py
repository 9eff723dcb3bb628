"""The index beside exact search and the leann package.

    python -m benchmarks.retrieval quality FOLDER...   size, recall and relevance on BEIR-style folders
    python -m benchmarks.retrieval speed FOLDER...     ingestion and queries, beside leann
    python -m benchmarks.retrieval scale               up to a million synthetic vectors

Each result is saved as it arrives, and a second run resumes.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

from benchmarks.harness import FOLDER, ResultsLog, command_line
from benchmarks.retrieval import scale, speed
from benchmarks.retrieval.data import MINILM, RememberingReranker
from benchmarks.retrieval.quality import DataSet
from edge_rag.index import Mode
from edge_rag.models.search_models import embedder_name, load_reranker

Measures = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def _quality(data: DataSet, options: argparse.Namespace) -> Measures:
    for mode in get_args(Mode):
        yield mode, partial(data.relevance, mode)
    for index in ("scan", "graph"):
        yield index, partial(data.recall_and_size, index)
        yield f"{index} after churn", partial(data.churned_recall, index)
    yield "reranked", lambda: data.relevance("hybrid", RememberingReranker(load_reranker(False, None)))
    if options.leann_python:
        yield "leann", partial(data.leann_recall_and_size, options.leann_python)


def _speed(data: DataSet, options: argparse.Namespace) -> Measures:
    python = options.leann_python or sys.executable
    yield "leann", partial(data.leann_recall_and_size, python)  # builds its indexes
    yield "ingestion", partial(speed.ingestion, data, python, 50 if options.quick else 300)
    yield "hybrid query", lambda: speed.hybrid_query(data, python, load_reranker(False, None))
    queries = 1 if options.quick else 5
    for number in range(queries):
        yield f"vector query {number + 1}", partial(speed.vector_query, data, python, number, queries)


def _measures(options: argparse.Namespace, work: Path) -> Measures:
    if options.part == "scale":
        for count in (30_000, 100_000) if options.quick else (30_000, 100_000, 300_000, 1_000_000):
            path = work / f"synthetic-{count}.db"
            yield f"synthetic {count:,}: vectors", partial(scale.fill, path, count)
            for name, run in (("scan", scale.query), ("building", scale.build_graph), ("graph", scale.query)):
                yield f"synthetic {count:,}: {name}", partial(scale.in_new_process, run, path)
    for folder in options.folders:
        queries, records = (50, 200) if options.quick else (1000, None)
        data = DataSet(folder.resolve(), work, queries, records, options.embedder)
        measures = (_quality if options.part == "quality" else _speed)(data, options)
        yield from ((f"{folder.resolve().name}: {name}", run) for name, run in measures)


def main() -> None:
    parser = command_line(__doc__, quick="200 records, 50 queries, 100,000 vectors")
    parser.add_argument("part", choices=("quality", "speed", "scale"))
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--leann-python", metavar="PYTHON", help="a Python that has leann; for speed, this one")
    parser.add_argument("--only", default="", metavar="TEXT", help="the measures whose names hold this")
    parser.add_argument("--stop-after", type=float, metavar="SECONDS", help="start no measure after this long")
    parser.add_argument("--embedder", help="by default ours, or MiniLM where leann is measured too")
    options = parser.parse_args()
    if options.leann_python or options.part == "speed":
        options.embedder = MINILM
    if (options.part == "scale") == bool(options.folders):
        parser.error("quality and speed take folders, and scale takes none")

    name = "retrieval-quick" if options.quick else "retrieval"
    name += f"-{Path(embedder_name(options.embedder)).name}"
    log, work = ResultsLog(name, options.fresh), FOLDER / name
    if options.fresh:
        shutil.rmtree(work, ignore_errors=True)
    work.mkdir(exist_ok=True)
    start = time.monotonic()
    for key, run in _measures(options, work):
        if options.only not in key:
            continue
        if key not in log.results and options.stop_after and time.monotonic() - start > options.stop_after:
            raise SystemExit("Stopped. Run it again to go on.")
        result = log.measure(key, run)
        figures = (
            f"{what} {value:.4g}" if isinstance(value, float) else f"{what} {value}" for what, value in result.items()
        )
        print(f"{key:34}", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
