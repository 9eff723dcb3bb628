"""What an ingestion has to do, decided from the folders' listings alone: no file is opened."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from edge_rag import readers
from edge_rag.index.records import Problem, Stamp
from edge_rag.ingest.absence import Absences
from edge_rag.ingest.names import is_within, key_of, path_of, upwards
from edge_rag.ingest.report import FileNote, IngestReport
from edge_rag.ingest.stamps import Digest, describes, root_of
from edge_rag.ingest.walk import File, Obstacle, Selection, look_at
from edge_rag.readers import ocr, withheld
from edge_rag.readers.source import Skipped

ONLINE_ONLY = "online only (--fetch-online downloads it)"
LISTING_S = 1.0  # for which a question looks for a file that has gone: its folder may be the whole home


@dataclass
class Plan:
    stamps: dict[str, Stamp]
    problems: dict[str, Problem]
    has_passwords: bool = False
    fetch_online: bool = False
    report: IngestReport = field(default_factory=IngestReport)
    to_read: list[File] = field(default_factory=list)
    to_touch: list[Stamp] = field(default_factory=list)
    to_remove: list[str] = field(default_factory=list)
    to_record: list[Problem] = field(default_factory=list)
    # Documents elsewhere, which go if their files turn out to have moved to those that are read.
    elsewhere: list[str] = field(default_factory=list)
    _newcomers: list[File] = field(default_factory=list)

    @cached_property
    def has_ocr(self) -> bool:
        return ocr.available()

    @cached_property
    def absences(self) -> Absences:
        return Absences(self.stamps, self._newcomers)

    def mark_of(self, file: File) -> str:
        """A file that gave a problem is tried again when this changes."""
        named = ":named" * (self.is_named(file) and self._is_withheld(file))
        return f"{readers.VERSION}:{self.has_ocr:d}:{file.size}:{file.mtime_ns}:{file.ctime_ns}{named}"

    def is_named(self, file: File) -> bool:
        return file.is_named or bool(self._digest(file).named)

    def known_checksum(self, file: File) -> str:
        digest = self._digest(file)
        return digest.checksum if digest.readers_version == str(readers.VERSION) else ""

    def stamp_of(self, file: File, format_name: str, checksum: str) -> Stamp:
        disk = self.absences.disks.mark(os.path.dirname(file.path))
        depth, named = max(file.depth, self._digest(file).levels), "1" * self.is_named(file)
        digest = Digest(str(readers.VERSION), str(file.ctime_ns), disk, checksum, str(depth), named)
        return Stamp(key_of(file.path), format_name, file.size, file.mtime_ns, ":".join(digest))

    def named_secrets(self) -> list[str]:
        """Those that are new to the library. A shell's `*` names files that the user never thought of."""
        named = {key_of(file.path) for file in self.to_read if file.is_named} - self.stamps.keys()
        return sorted(key for key in named if withheld.by_name(os.path.basename(key)) in withheld.SECRETS)

    def note(self, problem: Problem) -> None:
        """Report a problem, and have it recorded if it is news."""
        getattr(self.report, problem.kind).append(FileNote(problem.path, problem.reason))
        if self.problems.get(problem.path) != problem:
            self.to_record.append(problem)

    def survey(self, roots: Sequence[str], selection: Selection) -> None:
        """Plan for everything at and below these paths."""
        present = {key_of(root): root for root in roots if os.path.exists(root)}
        seen, clutter = set(), set()
        listing = list(selection.walk(list(present.values())))
        self._newcomers = [each for each in listing if isinstance(each, File) and key_of(each.path) not in self.stamps]
        for found in listing:
            seen.add(key := key_of(found.path))
            if isinstance(found, File):
                self._add_file(key, found)
                continue
            self._add_obstacle(key, found)
            if found.kind == "clutter":
                clutter.add(key)
        missing = {key: root for root in roots if (key := key_of(root)) not in present}
        self.report.failed += (FileNote(key, self._absence(root)) for key, root in missing.items())

        unplugged = set()
        for key in sorted((self.stamps.keys() | self.problems.keys()) - seen):
            places = list(upwards(key))
            if not (above := [present[place] for place in places if place in present]):
                if key in self.stamps and missing.keys().isdisjoint(places):
                    self.elsewhere.append(key)
            elif (
                self._is_unwanted(key, above, selection, clutter.intersection(places))
                or (fate := self.absences.fate(key)).kind == "deleted"
            ):
                self.to_remove.append(key)
            elif fate.kind == "unplugged":
                unplugged.add(fate.place)
        self.report.failed += (FileNote(place, self._absence(place)) for place in sorted(unplugged))

    def review(self, keys: Collection[str]) -> None:
        """Plan for these documents as an ingestion of their folders would, without adding any.

        Where one has been deleted, so may its neighbours have been, and they go with it. One that seems only to have
        moved is left for an ingestion, which then need not embed it again.
        """
        roots = set()
        for key in keys:
            if isinstance(found := look_at(path_of(key)), File) and self.absences.fate(key).kind == "kept":
                self._add_file(key, found)
            elif self._is_deleted(key):
                roots.add(root_of(self.stamps[key]))
            else:
                self.elsewhere.append(key)
                reason = found.reason if isinstance(found, Obstacle) and self.absences.fate(key).kind == "kept" else ""
                self.report.failed.append(FileNote(key, reason or "it is missing, with its folder or its disk"))
        neighbours = {key for root in roots for key in self.absences.tree.under(root)}
        deadline = time.monotonic() + LISTING_S
        listing = takewhile(lambda _: time.monotonic() < deadline, Selection().walk(sorted(map(path_of, roots))))
        found_since = {
            (file.size, file.mtime_ns): key_of(file.path)
            for file in listing
            if isinstance(file, File) and key_of(file.path) not in self.stamps
        }
        for key in filter(self._is_deleted, sorted(neighbours)):
            if place := found_since.get((self.stamps[key].size, self.stamps[key].mtime_ns)):
                self.report.failed.append(FileNote(key, f"it seems to have moved to {place}. Run `edge-rag ingest`"))
            else:
                self.to_remove.append(key)

    def _is_deleted(self, key: str) -> bool:
        """A folder that is missing is reported by an ingestion, and keeps its documents."""
        return self.absences.fate(key).kind == "deleted" and os.path.isdir(path_of(root_of(self.stamps[key])))

    def _is_unwanted(self, key: str, roots: Sequence[str], selection: Selection, clutter: Collection[str]) -> bool:
        """What is excluded keeps its text, and only its failure is forgotten. Clutter goes, unless it was asked for."""
        if (stamp := self.stamps.get(key)) is None:
            return bool(clutter) or all(selection.excludes(path_of(key), root) for root in roots)
        digest = Digest.of(stamp)
        return not digest.named and any(not (digest.depth and is_within(root_of(stamp), place)) for place in clutter)

    def _absence(self, root: str) -> str:
        if not (count := len(self.absences.tree.under(key_of(root)))):
            return _why_unseen(root)
        return (
            f"is missing, so nothing was removed: the library keeps its {count} document{'s' * (count > 1)}. "
            "Connect its disk, or forget it with `edge-rag remove`"
        )

    def _digest(self, file: File) -> Digest:
        return Digest.of(self.stamps.get(key_of(file.path)))

    def _is_withheld(self, file: File) -> bool:
        problem = self.problems.get(key_of(file.path))
        return problem is not None and problem.reason in withheld.KINDS

    def _add_obstacle(self, key: str, obstacle: Obstacle) -> None:
        if obstacle.kind == "fault" or (obstacle.kind == "special" and key in self.stamps):
            self.note(Problem(key, "failed", obstacle.reason, ""))
        else:
            self.report.skipped.append(FileNote(key, obstacle.reason))

    def _is_settled(self, stamp: Stamp, file: File) -> bool:
        """The usual case, which is spared the rules for names: it passed them when it was stamped."""
        digest = Digest.of(stamp)
        return (
            digest[:3]
            == (str(readers.VERSION), str(file.ctime_ns), self.absences.disks.mark(os.path.dirname(file.path)))
            and (stamp.size, stamp.mtime_ns) == (file.size, file.mtime_ns)
            and bool(digest.checksum)
            and not (file.is_online_only or file.depth > digest.levels or (file.is_named and not digest.named))
        )

    def _add_file(self, key: str, file: File) -> None:
        stamp, problem = self.stamps.get(key), self.problems.get(key)
        if stamp and not problem and self._is_settled(stamp, file):
            self.report.unchanged += 1
            return
        name = os.path.basename(file.path)
        try:
            if not self.is_named(file) and (kind := withheld.by_name(name)):
                self.to_remove += [key] * bool(stamp)
                raise Skipped(kind)
            readers.format_of(name)
            if file.is_online_only and not (self.fetch_online or file.is_named):
                raise Skipped(ONLINE_ONLY)
        except Skipped as kind:
            self.report.skipped.append(FileNote(key, str(kind)))
            return
        if problem:
            if problem.mark != self.mark_of(file) or (self.has_passwords and "password" in problem.reason):
                self.to_read.append(file)
                return
            self.note(problem)
            self.report.unchanged += problem.kind == "incomplete"
        elif stamp and describes(stamp, file) and self.known_checksum(file):
            self.report.unchanged += 1
        else:
            self.to_read.append(file)
            return
        if stamp and describes(stamp, file) and (digest := Digest.of(stamp)).readers_version == str(readers.VERSION):
            renewed = self.stamp_of(file, stamp.format, digest.checksum)
            self.to_touch += [renewed] * (renewed != stamp)


def _why_unseen(root: str) -> str:
    try:
        os.stat(root)
    except PermissionError as error:
        return f"cannot be opened: {error.strerror}; check the permissions of the folders above it"
    except OSError:
        pass
    return "does not exist; check the path"
