"""What an ingestion has to do, decided from the folders' listings alone: no file is opened."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from edge_rag import readers
from edge_rag.index.records import Problem, Stamp
from edge_rag.ingest.names import is_within, key_of, path_of
from edge_rag.ingest.report import FileNote, IngestReport
from edge_rag.ingest.walk import File, Obstacle, Selection
from edge_rag.readers import ocr
from edge_rag.readers.source import Skipped


class Digest(NamedTuple):
    """What a stamp's digest holds. The change time shows an edit that kept the size and the modification time."""

    readers_version: str = ""
    ctime_ns: str = ""
    device: str = ""
    # Empty if the text is not the whole file's.
    checksum: str = ""

    @classmethod
    def of(cls, stamp: Stamp | None) -> "Digest":
        return cls(*stamp.digest.split(":")[:4]) if stamp else cls()


def stamp_of(file: File, format_name: str, checksum: str) -> Stamp:
    digest = f"{readers.VERSION}:{file.ctime_ns}:{file.device}:{checksum}"
    return Stamp(key_of(file.path), format_name, file.size, file.mtime_ns, digest)


@dataclass
class Plan:
    stamps: dict[str, Stamp]
    problems: dict[str, Problem]
    report: IngestReport = field(default_factory=IngestReport)
    to_read: list[File] = field(default_factory=list)
    to_remove: list[str] = field(default_factory=list)
    to_record: list[Problem] = field(default_factory=list)

    @cached_property
    def has_ocr(self) -> bool:
        return ocr.available()

    def mark_of(self, file: File) -> str:
        """A file that gave a problem is tried again when this changes."""
        return f"{readers.VERSION}:{self.has_ocr:d}:{file.size}:{file.mtime_ns}:{file.ctime_ns}"

    def known_checksum(self, file: File) -> str:
        digest = Digest.of(self.stamps.get(key_of(file.path)))
        return digest.checksum if digest.readers_version == str(readers.VERSION) else ""

    def note(self, problem: Problem) -> None:
        """Report a problem, and have it recorded if it is news."""
        getattr(self.report, problem.kind).append(FileNote(problem.path, problem.reason))
        if self.problems.get(problem.path) != problem:
            self.to_record.append(problem)

    def survey(self, roots: Sequence[str], selection: Selection, has_passwords: bool) -> None:
        present = [root for root in roots if os.path.exists(root)]
        seen = set()
        for found in selection.walk(present):
            seen.add(key := key_of(found.path))
            if isinstance(found, Obstacle):
                self._add_obstacle(key, found)
            else:
                self._add_file(key, found, has_passwords)
        self.report.failed += (FileNote(key_of(root), self.absence(root)) for root in roots if root not in present)
        self._add_absent(present, seen, selection)

    def absence(self, root: str) -> str:
        count = sum(is_within(path, key_of(root)) for path in self.stamps)
        if not count:
            return _why_unseen(root)
        return (
            f"is missing, so nothing was removed: the library keeps its {count} document{'s' * (count > 1)}. "
            "Connect its disk, or forget it with `edge-rag remove`"
        )

    def _add_obstacle(self, key: str, obstacle: Obstacle) -> None:
        if obstacle.kind == "fault" or (obstacle.kind == "special" and key in self.stamps):
            self.note(Problem(key, "failed", obstacle.reason, ""))
        else:
            self.report.skipped.append(FileNote(key, obstacle.reason))

    def _add_file(self, key: str, file: File, has_passwords: bool) -> None:
        try:
            readers.format_of(os.path.basename(file.path))
        except Skipped as kind:
            self.report.skipped.append(FileNote(key, str(kind)))
            return
        stamp, problem = self.stamps.get(key), self.problems.get(key)
        if problem:
            if problem.mark != self.mark_of(file) or (has_passwords and "password" in problem.reason):
                self.to_read.append(file)
            else:
                self.note(problem)
                self.report.unchanged += problem.kind == "incomplete"
        elif (
            stamp
            and (stamp.size, stamp.mtime_ns) == (file.size, file.mtime_ns)
            and (digest := Digest.of(stamp)).checksum
            and digest[:2] == (str(readers.VERSION), str(file.ctime_ns))
        ):
            self.report.unchanged += 1
        else:
            self.to_read.append(file)

    def _add_absent(self, roots: list[str], seen: set[str], selection: Selection) -> None:
        """Only what is known to be deleted is removed: not what is excluded, unlistable or on an unplugged disk."""
        listing = cache(_listing)
        devices = {Digest.of(self.stamps.get(key)).device for key in seen}
        unplugged = set()
        for key in sorted((self.stamps.keys() | self.problems.keys()) - seen):
            if not (above := [root for root in roots if is_within(key, key_of(root))]):
                continue
            path = path_of(key)
            if key not in self.stamps and all(selection.excludes(path, root) for root in above):
                self.to_remove.append(key)  # It has no text to lose: only its failure is forgotten.
                continue
            folder, name = os.path.split(path)
            while (not os.path.lexists(folder) or os.path.isfile(folder)) and name:
                folder, name = os.path.split(folder)
            names = listing(folder)
            if names is None or (name in names and os.path.isfile(path)):
                continue
            device = Digest.of(self.stamps.get(key)).device
            lost_folder = not names or folder != os.path.dirname(path)
            if device and lost_folder and device not in devices and device != str(os.stat(folder).st_dev):
                unplugged.add(key_of(os.path.join(folder, name) if names else folder))
            else:
                self.to_remove.append(key)
        self.report.failed += (FileNote(place, self.absence(place)) for place in sorted(unplugged))


def _why_unseen(root: str) -> str:
    try:
        os.stat(root)
    except PermissionError as error:
        return f"cannot be opened: {error.strerror}; check the permissions of the folders above it"
    except OSError:
        pass
    return "does not exist; check the path"


def _listing(folder: str) -> set[str] | None:
    """Names are compared with the listing, since on macOS and Windows a file renamed in case alone still "exists"."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return None
