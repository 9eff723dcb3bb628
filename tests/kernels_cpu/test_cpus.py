import sys

import pytest

from edge_rag.kernels_cpu import cpus


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_two_threads_of_a_core_count_once(tmp_path):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    write_tree(tmp_path, {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in siblings.items()})
    assert [cpus._cores(some, tmp_path) for some in ({0, 1, 2, 3}, {0, 2}, {8, 9, 10})] == [2, 1, 3]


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
    assert list(cpus._cpu_quotas(tmp_path)) == quotas


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's view of the CPUs")
def test_a_quota_bounds_every_count(monkeypatch):
    monkeypatch.setattr(cpus.os, "sched_getaffinity", lambda _: set(range(9000, 9016)))
    for quotas, expected in ([], 16), ([5, 3], 3):
        monkeypatch.setattr(cpus, "_cpu_quotas", lambda root, quotas=quotas: quotas)
        assert cpus.usable_cpus() == cpus.usable_cores() == expected


@pytest.mark.parametrize(("reported", "expected"), [(4, 4), (0, 8)], ids=["Apple silicon", "Intel"])
def test_the_fast_cores_of_a_mac(monkeypatch, reported, expected):
    assert cpus._sysctl("no.such.number") == 0
    monkeypatch.setattr(cpus, "usable_cores", lambda: 8)
    monkeypatch.setattr(cpus, "_sysctl", {"hw.perflevel0.physicalcpu": reported}.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cpus.fast_cores() == expected
