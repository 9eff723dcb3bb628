"""Tells a deleted file from one whose disk is away.

Each document is stamped with a mark, "MOUNT@VOLUME": a hash of its mount point, and the identity of what was mounted
there. Device numbers play no part, since the next disk to be plugged in gets the same one. A volume that has no
identity of its own is given a random one, and is known again by any of its documents that is still exactly as it was.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache, cached_property

from edge_rag.ingest.names import upwards

# Those whose `f_fsid` is made from a UUID. On the others it is the device number, or nothing.
_IDENTIFIED_SYSTEMS = {"ext2", "ext3", "ext4", "btrfs", "zfs", "bcachefs", "tmpfs"}


def is_mark(text: str) -> bool:
    """Stamps of the first release have a device number in its place."""
    return "@" in text


def mount_table() -> dict[str, str]:
    """The type of file system at each mount point, bind mounts included."""
    import psutil

    return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}


class Disks:
    """The disks as they are during one run. `is_witnessed` says whether a document with one of `marks` is in place."""

    def __init__(self, marks: Callable[[], Iterable[str]], is_witnessed: Callable[[str], bool]) -> None:
        self._marks, self._is_witnessed = marks, cache(is_witnessed)
        self._mount_of, self._mark_at = cache(self._find_mount), cache(self._identify)

    def mark(self, folder: str) -> str:
        return self._mark_at(self._mount_of(folder))

    def is_mount_point(self, folder: str) -> bool:
        return self._mount_of(folder) == os.path.realpath(folder)

    def holds(self, folder: str, mark: str) -> bool:
        """Whether a folder is on the disk that was given this mark."""
        present = self.mark(folder)
        return mark == present or (_same_mount(mark, present) and self._is_witnessed(mark))

    @cached_property
    def _mounts(self) -> dict[str, str]:
        return mount_table()

    def _find_mount(self, folder: str) -> str:
        *below, top = upwards(os.path.realpath(folder))
        return next((place for place in below if place in self._mounts), top)

    def _identify(self, mount: str) -> str:
        start = hashlib.sha256(os.fsencode(mount)).hexdigest()[:8] + "@"
        if volume := self._volume(mount):
            return start + volume
        known = (mark for mark in self._marks() if _same_mount(mark, start) and self._is_witnessed(mark))
        return next(known, start + os.urandom(8).hex())

    def _volume(self, mount: str) -> str | None:
        try:
            status = os.stat(mount)
            if os.name == "nt":
                return f"{status.st_dev:x}" if status.st_dev else None  # the volume's serial number
            if self._mounts.get(mount) in _IDENTIFIED_SYSTEMS and (identity := os.statvfs(mount).f_fsid):
                return f"{identity:x}-{status.st_ino:x}"  # the inode tells one bind mount from another
        except OSError:
            return None
        return "system" if mount == os.sep else None  # which is never unplugged


def _same_mount(one: str, other: str) -> bool:
    return one.partition("@")[0] == other.partition("@")[0]
