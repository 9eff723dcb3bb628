"""Ingestion: an unchanged folder, one edit, memory against size, large files, and how busy the embedder is.

    python -m benchmarks.ingest [--quick] [--fresh] [--only NAME] [--folder YOUR_DOCUMENTS]

The large runs use a stand-in embedder: the real model is loaded and its tokenizer cuts the chunks, but each vector is
random. The last measure uses the real one.
"""

import argparse
import ctypes
import json
import os
import random
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import textwrap
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import pypdfium2
import pypdfium2.raw as pdfium
from numpy.typing import NDArray

from benchmarks.harness import FOLDER, ResultsLog, command_line
from edge_rag import Library
from edge_rag.index import Embedder
from edge_rag.index.workers import ingesting_threads
from edge_rag.models import search_models

WORK = FOLDER / "ingest"
WORDS = re.findall(r"\b[a-z]+\b", " ".join(topics.values()))
CHUNKS_PER_FILE = 10
BARE_WALK = "import os, sys; [os.stat(os.path.join(d, n)) for d, _, names in os.walk(sys.argv[1]) for n in names]"


class Timed:
    """The real embedder, or the stand-in for it, with a record of when it was at work."""

    def __init__(self, real: Embedder, stand_in: bool) -> None:
        self._real, self._stand_in = real, stand_in
        self.name, self.window, self.english_only = real.name, real.window, real.english_only
        self.spans: list[tuple[float, float]] = []

    def token_starts(self, text: str) -> Sequence[int]:
        return self._real.token_starts(text)

    def embed_passage(self, text: str) -> NDArray[np.float32]:
        if self._stand_in:
            vector = np.random.default_rng(zlib.crc32(text.encode())).standard_normal(384, np.float32)
            return vector / np.linalg.norm(vector)
        started = time.perf_counter()
        vector = self._real.embed_passage(text)
        self.spans.append((started, time.perf_counter()))
        return vector

    embed_query = embed_passage


def ingest_here(library_path: str, folder: str, embedder_kind: str) -> None:
    """The measured process. Its time includes loading the embedder, starting the workers and the final tidying."""
    load, loaded = search_models.load_embedder, []

    def load_timed(name: str, offline: bool, progress: Any) -> Embedder:
        loaded.append(Timed(load(name, offline, progress), embedder_kind == "stand-in"))
        return loaded[0]

    search_models.load_embedder = load_timed
    started = time.perf_counter()
    with Library(library_path) as library:
        report = library.ingest(folder)
        seconds = time.perf_counter() - started
        result = {"embedder": embedder_kind, "files": report.added, "chunks": library.status().chunks}
    busy = reached = 0.0
    for start, end in sorted(loaded[0].spans):
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    every_thread = sum(end - start for start, end in loaded[0].spans) / ingesting_threads()
    shares = {"busy": round(busy / seconds, 3), "busy_over_all_cores": round(every_thread / seconds, 3)}
    used = os.times()
    cpu = {"cpu_seconds": round(sum(used[:4]), 1), "parsing_cpu_seconds": round(sum(used[2:4]), 1)}
    print(json.dumps(result | {"seconds": round(seconds, 2)} | cpu | (shares if busy else {})))


def ingest(name: str, folder: Path, embedder_kind: str) -> dict[str, Any]:
    """One ingestion into a new library, with the peak of its processes' resident memory added together."""
    for old in WORK.glob(f"{name}.db*"):
        old.unlink()
    command = [sys.executable, "-m", "benchmarks.ingest", "--child", f"{WORK / name}.db", str(folder), embedder_kind]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                # A child that has only just been started still shows its parent's memory and command.
                workers = [child for child in process.children() if child.cmdline() != command]
                peak = max(peak, sum(each.memory_info().rss for each in (process, *workers)))
            time.sleep(0.2)
        return {**json.loads(process.stdout.read()), "peak_mb": round(peak / 1e6)}


def paragraph(generator: random.Random) -> str:
    """About one chunk."""
    return " ".join(" ".join(generator.choices(WORDS, k=20)).capitalize() + "." for _ in range(7))


def generated(name: str, fill: Callable[[Path, random.Random], None]) -> Path:
    folder, unfinished = WORK / name, WORK / "unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished, random.Random(0))
        unfinished.rename(folder)
    return folder


def many_files(count: int, chunks_each: int) -> Path:
    def fill(folder: Path, generator: random.Random) -> None:
        for number in range(count):
            texts = [paragraph(generator) for _ in range(chunks_each)]
            forms = {
                "txt": "\n\n".join(texts),
                "md": "".join(f"## Part {part}\n\n{text}\n\n" for part, text in enumerate(texts)),
                "html": "".join(f"<p>{text}</p>" for text in texts),
                "jsonl": "".join(json.dumps({"_id": part, "text": text}) + "\n" for part, text in enumerate(texts)),
            }
            extension = list(forms)[number % len(forms)]
            path = folder / str(number // 100) / f"{number}.{extension}"
            path.parent.mkdir(exist_ok=True)
            path.write_text(forms[extension])

    return generated(f"files-{count}x{chunks_each}", fill)


def one_line(megabytes: float) -> Path:
    def fill(folder: Path, generator: random.Random) -> None:
        with (folder / "line.txt").open("w") as file:
            while file.tell() < megabytes * 1e6:
                file.write(" ".join(generator.choices(WORDS, k=2000)) + " ")

    return generated(f"line-{megabytes}", fill)


def server_log(megabytes: float) -> Path:
    """With one emoji, which would make a Python string of it four times the size."""

    def fill(folder: Path, generator: random.Random) -> None:
        with (folder / "server.log").open("w", encoding="utf-8") as file:
            file.write("Started 🚀\n")
            while file.tell() < megabytes * 1e6:
                words = " ".join(generator.choices(WORDS, k=12))
                file.write(
                    f"2024-05-01 12:{generator.randrange(60):02} INFO worker {generator.randrange(99)} {words}\n"
                )

    return generated(f"log-{megabytes}", fill)


def table(rows: int) -> Path:
    def fill(folder: Path, generator: random.Random) -> None:
        with (folder / "orders.csv").open("w") as file:
            file.write("Order,Date,Customer,Item,Quantity,Price\n")
            for number in range(rows):
                customer, *item = generator.choices(WORDS, k=4)
                date = f"2024-{generator.randint(1, 12):02}-{generator.randint(1, 28):02}"
                file.write(f"{number},{date},{customer},{' '.join(item)},{number % 9},{generator.random() * 99:.2f}\n")

    return generated(f"table-{rows}", fill)


def long_pdf(pages: int) -> Path:
    """Each page has a running header and a number, three paragraphs and a table."""

    def fill(folder: Path, generator: random.Random) -> None:
        document = pypdfium2.PdfDocument.new()
        for number in range(1, pages + 1):
            texts = [(50, 760, "Annual report"), (300, 30, str(number))]
            for block in range(3):
                lines = textwrap.wrap(paragraph(generator), 110)
                texts += [(50, 720 - 140 * block - 12 * row, line) for row, line in enumerate(lines)]
            for row in range(12):
                amounts = (f"{generator.random() * 9999:,.2f}" for _ in range(3))
                cells = [generator.choice(WORDS).title(), *amounts] if row else ["Item", "North", "South", "West"]
                texts += [(50 + 120 * column, 280 - 15 * row, cell) for column, cell in enumerate(cells)]
            page = document.new_page(612, 792)
            for x, y, text in texts:
                item = pdfium.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
                pdfium.FPDFText_SetText(item, (ctypes.c_ushort * (len(text) + 1))(*map(ord, text)))
                pdfium.FPDFPageObj_Transform(item, 1, 0, 0, 1, x, y)
                pdfium.FPDFPage_InsertObject(page, item)
            page.gen_content()
            page.close()
        document.save(folder / "report.pdf")

    return generated(f"pdf-{pages}", fill)


def unchanged(count: int) -> dict[str, Any]:
    """The whole command, from the start of its process, beside a process that only lists the same folder."""
    folder, library = many_files(count, CHUNKS_PER_FILE), WORK / f"memory-{count * CHUNKS_PER_FILE}.db"
    commands = {
        "seconds": [sys.executable, "-m", "edge_rag", "ingest", str(folder), "--library", str(library), "--json"],
        "bare_walk_seconds": [sys.executable, "-c", BARE_WALK, str(folder)],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(5):
        for name, command in commands.items():
            started = time.perf_counter()
            output = subprocess.run(command, capture_output=True, check=True).stdout
            times[name].append(time.perf_counter() - started)
            assert not output or json.loads(output)["unchanged"] == count
    return {name: round(statistics.median(seconds), 2) for name, seconds in times.items()}


def edited(count: int) -> dict[str, Any]:
    """One file of a library is edited and ingested, with the models loaded; beside a rewrite of the whole file."""
    file, path = many_files(count, CHUNKS_PER_FILE) / "0" / "0.txt", WORK / "edited.db"
    original, times = file.read_text(), dict[str, list[float]](seconds=[], rewrite_seconds=[])
    shutil.copy(WORK / f"memory-{count * CHUNKS_PER_FILE}.db", path)
    load = search_models.load_embedder
    with (
        patch.object(search_models, "load_embedder", lambda *given: Timed(load(*given), True)),
        Library(path) as library,
    ):
        library.search("loading", 1)
        for number in range(5):
            file.write_text(f"{original} Edit {number}.")
            time.sleep(0.05)
            started = time.perf_counter()
            assert library.ingest(file).updated == 1
            times["seconds"].append(time.perf_counter() - started)
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                started = time.perf_counter()
                db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
                times["rewrite_seconds"].append(time.perf_counter() - started)
    file.write_text(original)
    return {name: round(statistics.median(seconds), 2) for name, seconds in times.items()}


def main() -> None:
    parser = command_line(__doc__, quick="a tenth of every size")
    parser.add_argument("--only", default="", help="run the measures whose names start so")
    parser.add_argument("--folder", type=Path, help="also measure the real embedder on these documents")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        ingest_here(*options.child)
        return

    scale = 10 if options.quick else 1
    files = 10_000 // scale
    runs: dict[str, tuple[Callable[[], Path], str]] = {}
    for count in (files // 10, files):
        runs[f"memory-{count * CHUNKS_PER_FILE}"] = partial(many_files, count, CHUNKS_PER_FILE), "stand-in"
    for megabytes in (5 / scale, 50 / scale):
        runs[f"line-{megabytes:g}MB"] = partial(one_line, megabytes), "stand-in"
    for megabytes in (6 / scale, 60 / scale):
        runs[f"log-{megabytes:g}MB"] = partial(server_log, megabytes), "stand-in"
    for count in (2 * files, 20 * files):
        runs[f"table-{count}-rows"] = partial(table, count), "stand-in"
    for count in (files // 50, files // 5):
        runs[f"pdf-{count}-pages"] = partial(long_pdf, count), "stand-in"
    runs[f"busy-{files // 2}-rows"] = partial(table, files // 2), "real"
    runs[f"busy-{files // 10}-small-files"] = partial(many_files, files // 10, 2), "real"
    if options.folder:
        runs[f"busy-{options.folder.resolve().name}"] = options.folder.resolve, "real"

    def run(name: str) -> dict[str, Any]:
        prepare, embedder_kind = runs[name]
        return ingest(name, prepare(), embedder_kind)

    measures = {name: partial(run, name) for name in runs} | {f"unchanged-{files}": partial(unchanged, files)}
    measures |= {f"edited-{count}": partial(edited, count) for count in (files // 10, files)}
    log = ResultsLog("ingest", options.fresh)
    WORK.mkdir(exist_ok=True)
    for name, measure in measures.items():
        if name.startswith(options.only):
            print(f"{name:26}", json.dumps(log.measure(name, measure)), flush=True)


if __name__ == "__main__":
    main()
