import subprocess
import sys
import time

import psutil
import pytest

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.native import machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's view of the CPUs")


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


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
from edge_rag.runtime.native.machine import default_threads
print(default_threads())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_two_threads_of_a_core_count_once(tmp_path):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    write_tree(tmp_path, {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in siblings.items()})
    assert [machine._cores(cpus, tmp_path) for cpus in ({0, 1, 2, 3}, {0, 2}, {8, 9, 10})] == [2, 1, 3]


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [4]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas(tmp_path, groups, files, quotas):
    write_tree(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert list(machine._cpu_quotas(tmp_path)) == quotas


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
