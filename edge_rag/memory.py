"""How much memory this process has, may have, and has used."""

import os
import sys
from pathlib import Path, PurePosixPath

# The interpreter, the tokenizer, the embedder and the library, beside the language model.
PROCESS_BYTES = 250_000_000


def installed_bytes() -> int:
    """The most that this process could ever hold: the machine's memory, or its container's limit."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container_limits()])


def usable_bytes() -> int:
    """What a model may take without crowding out other programs."""
    import psutil

    memory = psutil.virtual_memory()
    # Systems fill memory with what they can give back, so at least half is always taken to be free.
    return min(installed_bytes(), max(int(memory.available), int(memory.total) // 2))


def container_limits(root: Path = Path("/")) -> list[int]:
    """The limits of this process's Linux control group and of those above it, under either version of cgroups."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    limits = []
    for _, controllers, group in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
            except (OSError, ValueError):  # not visible from inside the container, or "max"
                continue
    return limits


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
