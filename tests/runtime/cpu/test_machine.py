import subprocess
import sys
import time

import psutil
import pytest

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import machine
from edge_rag.runtime.errors import ModelFault

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's view of the CPUs")


def test_a_level_can_be_forced_and_an_unknown_one_is_refused(monkeypatch):
    monkeypatch.setenv("EDGE_RAG_KERNELS", "Portable")
    assert machine.selected_kernels() == "portable"
    monkeypatch.setenv("EDGE_RAG_KERNELS", "sse9")
    with pytest.raises(ModelFault, match=r"'sse9'.*portable"):
        machine.selected_kernels()


def test_a_level_that_must_be_asked_for_is_passed_over(monkeypatch):
    monkeypatch.delenv("EDGE_RAG_KERNELS", raising=False)
    monkeypatch.setattr(_engine, "levels", lambda: [("amx", False), ("avx512-vnni", True), ("portable", True)])
    assert machine.selected_kernels() == "avx512-vnni"


@linux_only
def test_threads_follow_the_affinity_mask():
    script = """import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from edge_rag.runtime.machine import default_threads
print(default_threads())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@linux_only
def test_idle_threads_fall_asleep():
    before = {thread.id for thread in psutil.Process().threads()}
    pool = machine.start_machine(4)
    pool.multiply_in_cache(10)
    workers = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    assert len(workers) == 3
    for _ in range(1000):
        if all(worker.status() == psutil.STATUS_SLEEPING for worker in workers):
            return
        time.sleep(0.01)
    pytest.fail("the workers are still spinning")
