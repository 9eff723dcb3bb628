"""How much memory this process has, may have, and has used."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_USABLE_SHARE = 0.95
_HELD = (("total_rss", "total_shmem"), ("anon", "shmem"))  # in memory.stat, under each version of cgroups


def installed_bytes() -> int:
    """The most that this process could ever hold: the machine's memory, or its container's limit."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container_limits()])


def usable_bytes() -> int:
    """What a model may take now without crowding out other programs."""
    import psutil

    memory = psutil.virtual_memory()
    # macOS and Windows fill memory with what they can compress or give back, and do not count that as available.
    free = memory.available if sys.platform == "linux" else max(memory.available, memory.total // 2)
    free = min([free, *container_room()]) + resident_bytes()
    return int(_USABLE_SHARE * min(free, installed_bytes()))


def container_limits(root: Path = Path("/")) -> list[int]:
    """The limits of this process's Linux control group and of those above it, under either version of cgroups."""
    return [limit for limit, _ in _control_groups(root)]


def container_room(root: Path = Path("/")) -> list[int]:
    """Each limit, less what the group holds and cannot drop."""
    room = []
    for limit, folder in _control_groups(root):
        try:
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            room.append(limit - sum(int(counts.get(name, 0)) for name in _HELD["anon" in counts]))
        except (OSError, ValueError):
            room.append(limit)
    return room


def _control_groups(root: Path) -> Iterator[tuple[int, Path]]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
            try:
                yield int((folder / name).read_text()), folder
            except (OSError, ValueError):  # not visible from inside the container, or "max"
                continue


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    try:
        # Linux's getrusage starts from the parent's peak, so a small command run by a large program would look large.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held_bytes() -> int:
    """What is resident once garbage is gone."""
    gc.collect()
    release_freed()
    return resident_bytes()


def release_freed() -> None:
    """Hand back what has been freed. The GNU C library keeps much of it, which would count against the budget."""
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
