"""edge-rag beside leann with llama-cpp-python, on the same questions, corpus and weights."""

import gzip
import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.answers.data import Question, corpus_library, squad_questions
from benchmarks.harness import ResultsLog, Worker
from benchmarks.joint import peer as joint_peer
from benchmarks.joint import setting
from benchmarks.joint.setting import Result
from benchmarks.peers import llama_cpp_peer
from benchmarks.shared.footprint import bytes_in, installed_bytes, peak_of_family
from edge_rag import paths
from edge_rag.models import search_models

STACKS = {"ours": "edge-rag", "default": "leann + llama.cpp", "stored": "The same, vectors stored"}
Answered = list[tuple[Question, Result]]


@dataclass
class Comparison:
    data: Path
    leann_python: str
    threads: int
    log: ResultsLog

    def timed(self, count: int) -> dict[str, Answered]:
        """All three are loaded and idle, and take each question in turn."""
        return self._ask("timed", list(STACKS), squad_questions(self.data, "report")[:count])

    def untimed(self, start: int, count: int) -> dict[str, Answered]:
        """More questions, for accuracy alone."""
        return self._ask("untimed", ["ours", "stored"], squad_questions(self.data, "report")[start:count])

    def disk(self) -> dict[str, dict[str, int]]:
        def measure() -> dict[str, dict[str, int]]:
            from huggingface_hub import hf_hub_download

            with self._peer() as peer:
                theirs = peer.call("installed_bytes")
            built, binding = llama_cpp_peer.tools_folder(), llama_cpp_peer.package_folder() / "llama_cpp"
            theirs += bytes_in(binding, built / "libllama.so", *built.glob("libggml*.so"))
            model = bytes_in(setting.weights())
            embedder = bytes_in(Path(hf_hub_download(joint_peer.EMBEDDER, "model.safetensors")))
            sizes = {
                name: {"index": bytes_in(self._indexes() / name), "models": model + embedder, "installed": theirs}
                for name in joint_peer.INDEXES
            }
            names = search_models.embedder_name(None), search_models.reranker_name(None)
            searching = bytes_in(*(search_models.folder_of(name, False, None) for name in names))
            sizes["ours"] = {
                "index": bytes_in(self.library()),
                "models": model + searching,
                "prepared": bytes_in(*paths.packed_folder().glob(f"{setting.weights().stem}*")),
                "installed": installed_bytes("edge-rag"),
            }
            return sizes

        sizes: dict[str, dict[str, int]] = self.log.measure("disk", measure)
        return sizes

    def library(self) -> Path:
        with corpus_library(self.data) as library:
            return library.path

    def _ask(self, kind: str, names: list[str], questions: list[Question]) -> dict[str, Answered]:
        keys = {(name, question): f"{kind}, {name}: {question.id}" for question in questions for name in names}
        unfinished = {name for (name, _), key in keys.items() if key not in self.log.results}
        answered: dict[str, Answered] = {name: [] for name in names}
        with ExitStack() as running:
            workers = {name: running.enter_context(self._open(name)) for name in names if name in unfinished}

            def ask(name: str, question: Question) -> Result:
                print(f"{STACKS[name]}: {question.text}", file=sys.stderr)
                until = {"until": question.answers} if (kind, name) == ("untimed", "stored") else {}
                result: Result = workers[name].call("ask", question=question.text, **until)
                stored_kv = bytes_in(setting.kv_folder()) if name == "ours" else 0
                return result | {"peak_bytes": peak_of_family(workers[name].pid), "kv_bytes": stored_kv}

            for (name, question), key in keys.items():
                answered[name].append((question, self.log.measure(key, partial(ask, name, question))))
        return answered

    def _open(self, name: str) -> AbstractContextManager[Worker]:
        if name != "ours":
            return self._open_peer(name)
        setting.prepare(self.log, setting.weights())
        setting.forget_stored_kv()
        return setting.edge_rag(self.library(), model=setting.weights(), threads=self.threads, context=setting.CONTEXT)

    @contextmanager
    def _open_peer(self, index: str) -> Iterator[Worker]:
        folder, limits = self._indexes(), {"context": setting.CONTEXT, "max_tokens": setting.MAX_TOKENS}
        with self._peer() as peer:
            peer.call("open", folder=folder, index=index, file=setting.weights(), threads=self.threads, **limits)
            yield peer

    def _peer(self) -> Worker:
        llama_cpp_peer.tools_folder()
        return Worker(self.leann_python, "benchmarks.joint.peer", setting.work_folder() / "leann.log")

    def _indexes(self) -> Path:
        """Built in a process of their own, whose peak is not counted."""
        folder = setting.work_folder() / "leann"
        if not all((folder / name / "corpus.leann.meta.json").exists() for name in joint_peer.INDEXES):
            rows = map(json.loads, gzip.decompress((self.data / "corpus.jsonl.gz").read_bytes()).splitlines())
            with self._peer() as peer:
                peer.call("build", folder=folder, records=[f"{row['title']}\n{row['text']}" for row in rows])
        return folder
