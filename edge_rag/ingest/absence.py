"""What has become of a document whose file was not found. Only one that is known to be deleted or moved is removed."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache, cached_property
from typing import Literal, NamedTuple

from edge_rag.index.records import Stamp
from edge_rag.ingest.disks import Disks, Presence, is_mark, volume_of
from edge_rag.ingest.names import Tree, as_on_disk, folded, key_of, path_of, upwards
from edge_rag.ingest.stamps import Digest, describes, is_current
from edge_rag.ingest.walk import File

_FAT_TICK_NS = 10**7


class Fate(NamedTuple):
    """A file is "kept" if it is there after all, if it cannot be looked for, or if it is a broken link."""

    kind: Literal["kept", "deleted", "unplugged"]
    place: str = ""  # the outermost folder that is missing or empty, or else the file


class Absences:
    """`newcomers` are files that the library does not hold, which may be its documents at other paths."""

    def __init__(self, stamps: Mapping[str, Stamp], newcomers: Iterable[File] = ()) -> None:
        self._stamps = stamps
        self._newcomers = defaultdict(list)
        for file in newcomers:
            self._newcomers[os.path.basename(key_of(file.path)), file.size, file.mtime_ns].append(file)
        self._listing = cache(_listing)
        self._has_witness_in = cache(lambda folder: any(map(is_current, self._by_folder[folder])))
        self.disks = Disks(lambda: self._by_disk, self._presence)

    def fate(self, key: str) -> Fate:
        path = path_of(key)
        folder, name = os.path.split(path)
        while (not os.path.lexists(folder) or os.path.isfile(folder)) and name:
            folder, name = os.path.split(folder)
        names = self._listing(folder)
        # iCloud used to leave a hidden stub in place of a file that it had taken off the disk.
        if names is None or f".{name}.icloud" in names:
            return Fate("kept")
        if name in names and (os.path.isfile(path) or (key in self._stamps and _is_out_of_reach(path))):
            return Fate("kept")
        if key not in self._stamps:
            is_deleted = True  # it has no text to lose
        elif is_mark(mark := Digest.of(self._stamps[key]).disk):
            is_deleted = self.disks.holds(folder, mark)
        else:
            is_ordinary = bool(names) and not self.disks.is_mount_point(folder)
            is_deleted = folder == os.path.dirname(path) and (is_ordinary or self._has_witness_in(os.path.dirname(key)))
        place = key_of(os.path.join(folder, name) if names else folder)
        return Fate("deleted" if is_deleted else "unplugged", place)

    def moved(self, keys: Collection[str], stamps: Mapping[str, Stamp]) -> set[str]:
        """Those of `keys` that live on at another path among `stamps`, and the rest of a folder that was renamed."""
        twins = defaultdict(list)
        for stamp in stamps.values() if keys else ():
            if checksum := Digest.of(stamp).checksum:
                twins[checksum].append(stamp)
        live_twins = cache(lambda checksum: [twin.path for twin in twins[checksum] if is_current(twin)])
        live_volumes = cache(lambda checksum: {_volume(stamps[path]) for path in live_twins(checksum)})
        moved, renamings = _respelt(keys, stamps), set()
        for key in keys:
            checksum = Digest.of(stamps[key]).checksum
            if len(twins[checksum]) < 2 or self.fate(key).kind == "kept" or not live_twins(checksum):
                continue
            if self.may_have_moved(key):
                moved.add(key)
                renamings.add(_renaming(key, live_twins(checksum)))
            elif _volume(stamps[key]) in live_volumes(checksum):  # its disk is back, under another name
                moved.add(key)
        for old, new in filter(None, renamings):
            held = self.tree.under(old)
            succeeded = [key for key in held if new + key[len(old) :] in stamps]
            if 2 * len(succeeded) >= len(held):
                moved.update(filter(self.may_have_moved, succeeded))
                moved.update(key for key in held if self.fate(key).kind == "deleted")
        return moved

    def may_have_moved(self, key: str) -> bool:
        """A copy of what is on an unplugged disk is no move. With no mark to tell by, no text is lost either way."""
        kind = self.fate(key).kind
        return kind == "deleted" or (kind == "unplugged" and not is_mark(Digest.of(self._stamps[key]).disk))

    def _presence(self, mark: str) -> Presence:
        """A change time cannot be copied, so one file shows its disk. FAT and some shares keep none, and need most."""
        stamps, seen = self._by_disk[mark], 0
        for stamp in stamps:
            if is_current(stamp) or self._is_a_newcomer(stamp, mark):
                if Digest.of(stamp).ctime_ns != str(stamp.mtime_ns) or stamp.mtime_ns % _FAT_TICK_NS:
                    return "sure"
                seen += 1
        return "likely" if 2 * seen > len(stamps) else "unseen"

    def _is_a_newcomer(self, stamp: Stamp, mark: str) -> bool:
        """Renaming a folder leaves the times of the files in it as they were."""
        return any(
            describes(stamp, file) and self.disks.is_where_it_was(os.path.dirname(file.path), mark)
            for file in self._newcomers.get((os.path.basename(stamp.path), stamp.size, stamp.mtime_ns), ())
        )

    @cached_property
    def tree(self) -> Tree:
        return Tree(self._stamps)

    @cached_property
    def _by_disk(self) -> dict[str, list[Stamp]]:
        groups = defaultdict(list)
        for stamp in self._stamps.values():
            groups[Digest.of(stamp).disk].append(stamp)
        return groups

    @cached_property
    def _by_folder(self) -> dict[str, list[Stamp]]:
        groups = defaultdict(list)
        for stamp in self._stamps.values():
            groups[os.path.dirname(stamp.path)].append(stamp)
        return groups


def _respelt(keys: Collection[str], stamps: Mapping[str, Stamp]) -> set[str]:
    """Those that are held a second time, in the letter case and the accents that the disk has."""
    counts = Counter(map(folded, stamps)) if keys else Counter()
    spellings = {key: key_of(as_on_disk(path_of(key))) for key in keys if counts[folded(key)] > 1}
    return {key for key, true in spellings.items() if true != key and true in stamps}


def _is_out_of_reach(path: str) -> bool:
    """A link may lead to a disk that is away. A lack of permission, or a failing disk, says nothing of the file."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return os.path.islink(path)
    except OSError:
        return True
    return False


def _volume(stamp: Stamp) -> str:
    return volume_of(Digest.of(stamp).disk)


def _renaming(key: str, twins: Iterable[str]) -> tuple[str, str] | None:
    """The outermost missing folder above a file, and the one in which a twin has the same place."""
    missing = [folder for folder in upwards(os.path.dirname(key)) if not os.path.lexists(path_of(folder))]
    for old in reversed(missing):
        if twin := next((twin for twin in twins if twin.endswith(key[len(old) :])), None):
            return old, twin.removesuffix(key[len(old) :])
    return None


def _listing(folder: str) -> set[str] | None:
    """Names are compared with the listing, since on macOS and Windows a file renamed in case alone still "exists"."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return None
