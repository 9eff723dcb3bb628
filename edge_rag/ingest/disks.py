"""Tells a deleted file from one whose disk is away.

Each document is stamped with a mark, "MOUNT@VOLUME": a hash of its mount point, and the identity of what was mounted
there. Device numbers play no part, since the next disk to be plugged in gets the same one. A volume that has no
identity of its own is given a random one, and is known again by its documents that are still exactly as they were.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from edge_rag.ingest.names import upwards

# Those whose `f_fsid` is made from a UUID. On the others it is the device number, or nothing.
_IDENTIFIED_SYSTEMS = {"ext2", "ext3", "ext4", "btrfs", "zfs", "bcachefs", "tmpfs"}
_BY_UUID = Path("/dev/disk/by-uuid")  # Linux links to every partition there, XFS, FAT and NTFS included

# What the documents with a mark say of their disk. "likely" could also be a copy of it.
Presence = Literal["unseen", "likely", "sure"]


def is_mark(text: str) -> bool:
    """Stamps of the first release have a device number in its place."""
    return "@" in text


def volume_of(mark: str) -> str:
    return mark.partition("@")[2]


def mount_table() -> dict[str, str]:
    """The type of file system at each mount point, bind mounts included."""
    import psutil

    return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}


class Disks:
    """The disks as they are during one run. `marks` are those that the library's documents have."""

    def __init__(self, marks: Callable[[], Iterable[str]], presence: Callable[[str], Presence]) -> None:
        self._marks, self._presence = marks, cache(presence)
        self._mount_of, self._mark_at = cache(self._find_mount), cache(self._identify)
        self._volume_at = cache(self._volume)

    def mark(self, folder: str) -> str:
        return self._mark_at(self._mount_of(folder))

    def is_mount_point(self, folder: str) -> bool:
        return self._mount_of(folder) == os.path.realpath(folder)

    def holds(self, folder: str, mark: str) -> bool:
        """Whether a folder is on the disk that was given this mark."""
        mount = self._mount_of(folder)
        return mark == self._mark_at(mount) or self._is_witnessed(mark, mount)

    def is_where_it_was(self, folder: str, mark: str) -> bool:
        """Whether a folder is under the mount point at which this mark was given, whatever is mounted there now."""
        return mark.startswith(_start_of_mark(self._mount_of(folder)))

    def _is_witnessed(self, mark: str, mount: str) -> bool:
        if not mark.startswith(_start_of_mark(mount)):
            return False
        return self._presence(mark) == "sure" or (self._presence(mark) == "likely" and not self._volume_at(mount))

    @cached_property
    def _mounts(self) -> dict[str, str]:
        return mount_table()

    def _find_mount(self, folder: str) -> str:
        *below, top = upwards(os.path.realpath(folder))
        return next((place for place in below if place in self._mounts), top)

    def _identify(self, mount: str) -> str:
        if volume := self._volume_at(mount):
            return _start_of_mark(mount) + volume
        known = (mark for mark in self._marks() if self._is_witnessed(mark, mount))
        return next(known, _start_of_mark(mount) + os.urandom(8).hex())

    def _volume(self, mount: str) -> str | None:
        try:
            status = os.stat(mount)
            if os.name == "nt":
                return f"{status.st_dev:x}" if status.st_dev else None  # the volume's serial number
            if self._mounts.get(mount) in _IDENTIFIED_SYSTEMS and (identity := os.statvfs(mount).f_fsid):
                return f"{identity:x}-{status.st_ino:x}"  # the inode tells one bind mount from another
        except OSError:
            return None
        if mount == os.sep:
            return "system"  # which is never unplugged
        if not (uuid := _uuid_of(status.st_dev)):
            return None
        # FAT makes up its inode numbers at each mounting, but keeps that of its root.
        return f"{hashlib.sha256(os.fsencode(uuid)).hexdigest()[:16]}-{status.st_ino:x}"


def _uuid_of(device: int) -> str | None:
    for link in _BY_UUID.glob("*"):
        with suppress(OSError):
            if link.stat().st_rdev == device:
                return link.name
    return None


def _start_of_mark(mount: str) -> str:
    return hashlib.sha256(os.fsencode(mount)).hexdigest()[:8] + "@"
