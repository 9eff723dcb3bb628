"""How many CPUs this process may use, by its affinity mask and its container's quota."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> int:
    """Each of a core's threads counts."""
    if sys.platform == "linux":
        return _within_quotas(len(os.sched_getaffinity(0)))
    return os.cpu_count() or 1


def usable_cores() -> int:
    if sys.platform == "linux":
        return _within_quotas(_cores(os.sched_getaffinity(0), Path("/sys")))
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(psutil.Process().cpu_affinity())) if sys.platform == "win32" else cores


def fast_cores() -> int:
    """Without the efficiency cores of Apple silicon. For work in equal shares, which waits for the slowest core."""
    cores = usable_cores()
    return min(_sysctl("hw.perflevel0.physicalcpu") or cores, cores) if sys.platform == "darwin" else cores


def _sysctl(name: str) -> int:
    """0 if the system has no such number."""
    import subprocess

    try:
        return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, check=False).stdout)
    except (OSError, ValueError):
        return 0


def _within_quotas(count: int) -> int:
    return max(1, min([count, *_cpu_quotas(Path("/"))]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cores(cpus: set[int], sysfs: Path) -> int:
    return len({_read(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def _cpu_quotas(root: Path) -> Iterator[int]:
    """The CPU limits of this process's control group and of those above it, rounded up."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            limit = _read(folder / "cpu.max").split()
            quota, period = limit or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
            if quota.isdigit():
                yield math.ceil(int(quota) / int(period))
