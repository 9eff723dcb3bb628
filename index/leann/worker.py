"""Runs leann in a process of its own, which keeps its torch, its printing and its downloads out of ours.

A request is a line of JSON, `[query, count]`, and its reply is a line with `[id, score]` for each hit.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import psutil

from edge_rag.index.errors import IndexFault
from edge_rag.index.leann.files import LeannFiles

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LEANN_QUERY_LOG": ""}
_LEANN_DEFAULT_WIDTH = 64


class Worker:
    def __init__(self, files: LeannFiles) -> None:
        files.require_local_embedder()
        if find_spec("leann") is None:
            raise IndexFault(
                "Searching a leann index by meaning needs the leann extra: run `pip install '.[leann]'` in edge-rag's "
                f"folder. Without it, use --mode keyword, or run `edge-rag ingest {files.passages}`."
            )
        self._files = files
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        recompute = files.meta.get("is_pruned", files.meta.get("backend_kwargs", {}).get("is_recompute", False))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(files.base), json.dumps(bool(recompute))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _OFFLINE,
        )

    def nearest(self, query: str, count: int) -> list[tuple[str, float]]:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):  # if it has died, its log says why
            self._process.stdin.write(f"{json.dumps([query, count])}\n".encode())
            self._process.stdin.flush()
        if reply := self._process.stdout.readline():
            return [(id, score) for id, score in json.loads(reply)]
        self._log.seek(0)
        reason = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise IndexFault(
            f"leann could not search {self._files.base} ({reason}). Check that leann itself can, and that its "
            f"embedder {self._files.embedder} is on this machine."
        )

    def close(self) -> None:
        with suppress(psutil.Error):
            for server in psutil.Process(self._process.pid).children(recursive=True):
                server.kill()
        self._process.kill()
        self._process.communicate()
        self._log.close()


def _serve(base: str, recompute: bool) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    leann = import_module("leann")
    with leann.LeannSearcher(base, enable_warmup=False, recompute_embeddings=recompute, use_daemon=False) as searcher:
        for query, count in map(json.loads, sys.stdin):
            hits = searcher.search(query, top_k=count, complexity=max(count, _LEANN_DEFAULT_WIDTH))
            print(json.dumps([(str(hit.id), float(hit.score)) for hit in hits]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
