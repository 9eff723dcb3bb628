"""Finding the files under a folder."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from edge_rag.errors import InputError
from edge_rag.ingest.names import folded, is_within, upwards
from edge_rag.readers import clutter

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_LITTER = {"thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "lost+found", "__pycache__"}
# A cloud's placeholder, which opening would download: SF_DATALESS on macOS; and on Windows, the attributes OFFLINE,
# RECALL_ON_OPEN and RECALL_ON_DATA_ACCESS.
_DATALESS = 0x40000000
_RECALLED = 0x1000 | 0x40000 | 0x400000
_HAS_HIDDEN_FLAGS = sys.platform in ("darwin", "win32")


class File(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    is_online_only: bool = False
    depth: int = 0  # below the folder that was named
    is_named: bool = False


class Obstacle(NamedTuple):
    """Something that is passed over by rule, is not a file, or may hold documents and cannot be opened."""

    path: str
    reason: str
    kind: Literal["rule", "clutter", "special", "fault"] = "special"


class _Ignores(NamedTuple):
    folder: str
    patterns: "GitIgnoreSpec"


class Selection:
    """Which files to take. Patterns are those of .gitignore, in any letter case.

    `own` are paths to pass over in silence. `start` stands in for the current folder.
    """

    def __init__(
        self, include: Sequence[str] = (), exclude: Sequence[str] = (), own: Sequence[str] = (), start: str = ""
    ) -> None:
        self._include, self._exclude = _user_patterns(include), _user_patterns(exclude)
        self._own, self._start = set(own), start

    def walk(self, roots: Sequence[str]) -> Iterator[File | Obstacle]:
        """Every file once, in a repeatable order. A file that is named is taken even if it is hidden or ignored."""
        visited: set[str] = set()
        named = set(roots)
        for root in roots:
            if root in visited:
                continue
            if os.path.isdir(root):
                yield from self._tree(root, named, visited)
            elif self._wants(root, os.path.dirname(root), is_folder=False):
                visited.add(root)
                yield look_at(root, is_named=True)

    def excludes(self, path: str, root: str, is_folder: bool = False) -> bool:
        return self._exclude is not None and _matches(self._exclude, path, root, is_folder, self._start)

    def _tree(self, root: str, roots: Set[str], visited: set[str]) -> Iterator[File | Obstacle]:
        # A stack, since folders may nest deeper than Python's calls can.
        folders = [(root, root, 1, _inherited_ignores(root))]
        while folders:
            folder, real_folder, depth, ignores = folders.pop()
            if real_folder in visited:
                continue
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                yield Obstacle(folder, f"the folder cannot be listed: {error.strerror}", "fault")
                visited.add(real_folder)
                continue
            names = {entry.name for entry in entries}
            if folder != root and (kind := clutter.kind_of(folder, names)):
                if folder not in roots:  # or else it has a turn of its own
                    yield Obstacle(folder, kind, "clutter")
                continue
            visited.add(real_folder)
            if ".gitignore" in names:
                ignores = [*_ignores_in(folder), *ignores]
            below = []
            for entry in entries:
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if entry.path in visited or not self._wants(entry.path, root, is_folder):
                    continue
                if _is_hidden(entry) or _is_ignored(entry.path, is_folder, ignores):
                    if entry.path not in roots:
                        yield Obstacle(entry.path, "hidden" if _is_hidden(entry) else "in .gitignore", "rule")
                    continue
                if not is_folder:
                    visited.add(entry.path)
                    yield look_at(entry.path, depth, entry.path in roots)
                    continue
                real = os.path.realpath(entry)
                if real == os.path.join(real_folder, entry.name) or not _leads_back(real, root, roots):
                    below.append((entry.path, real, depth + 1, ignores))
                else:
                    yield Obstacle(entry.path, "link back into the folder, or to one above it")
            folders += reversed(below)

    def _wants(self, path: str, root: str, is_folder: bool) -> bool:
        if path in self._own:
            return False
        if self.excludes(path, root, is_folder):
            return False
        return is_folder or self._include is None or _matches(self._include, path, root, is_folder, self._start)


def local_files(root: str) -> list[File]:
    """Those that an ingestion would open by default."""
    files = (found for found in Selection().walk([root]) if isinstance(found, File))
    return [file for file in files if file.is_named or not file.is_online_only]


def _matches(
    patterns: "tuple[GitIgnoreSpec, GitIgnoreSpec]", path: str, root: str, is_folder: bool, start: str
) -> bool:
    """A pattern may be written from the root, from the current folder or in full."""
    anywhere, anchored = patterns
    starts = [folder for folder in (root, start or os.getcwd()) if is_within(path, folder)]
    names = [folded(_relative(path, folder, is_folder)) for folder in starts]
    full = folded(path.replace(os.sep, "/")) + "/" * is_folder
    return anywhere.match_file(names[0]) or any(map(anchored.match_file, [*names[1:], full]))


def _user_patterns(patterns: Sequence[str]) -> "tuple[GitIgnoreSpec, GitIgnoreSpec] | None":
    """All the patterns, and those of them that spell out a path."""
    if not patterns:
        return None
    from pathspec import GitIgnoreSpec

    lines = [folded(os.path.expanduser(line).replace(os.sep, "/").removeprefix("./")) for line in patterns]
    paths = [line for line in lines if "/" in line.rstrip("/") and not line.startswith("*")]
    try:
        return GitIgnoreSpec.from_lines(lines), GitIgnoreSpec.from_lines(paths)
    except ValueError as error:
        raise InputError(f"Cannot use a pattern: {error}. Write it as in a .gitignore file, like *.pdf.") from error


def _leads_back(target: str, root: str, roots: Set[str]) -> bool:
    return is_within(root, target) or not roots.isdisjoint(upwards(target))


def look_at(path: str, depth: int = 0, is_named: bool = False) -> File | Obstacle:
    """It opens nothing, and so downloads nothing."""
    try:
        status = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            return Obstacle(path, "broken link")
        return Obstacle(path, f"cannot be opened: {error.strerror}", "fault")
    if not stat.S_ISREG(status.st_mode):
        return Obstacle(path, "pipe, socket or device")
    is_online_only = getattr(status, "st_flags", 0) & _DATALESS or getattr(status, "st_file_attributes", 0) & _RECALLED
    return File(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, bool(is_online_only), depth, is_named)


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    # Office keeps "~$report.docx" beside a document that is open.
    if entry.name.startswith((".", "~$")) or entry.name.lower() in _LITTER:
        return True
    if not _HAS_HIDDEN_FLAGS:
        return False
    try:
        status = entry.stat(follow_symlinks=False)
    except OSError:
        return False
    attributes, flags = getattr(status, "st_file_attributes", 0), getattr(status, "st_flags", 0)
    return bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN or flags & stat.UF_HIDDEN)


def _relative(path: str, folder: str, is_folder: bool) -> str:
    return path[len(folder) :].replace(os.sep, "/").lstrip("/") + "/" * is_folder


def _is_ignored(path: str, is_folder: bool, ignores: list[_Ignores]) -> bool:
    """The nearest .gitignore with a pattern that matches decides."""
    for folder, patterns in ignores:
        if (verdict := patterns.check_file(_relative(path, folder, is_folder)).include) is not None:
            return verdict
    return False


def _ignores_in(folder: str) -> list[_Ignores]:
    file = Path(folder, ".gitignore")
    try:
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    def is_valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False  # Git passes over such a line too.
        return True

    return [_Ignores(folder, GitIgnoreSpec.from_lines(filter(is_valid, lines)))] if lines else []


def _inherited_ignores(root: str) -> list[_Ignores]:
    """Those of the repository that the root lies in, unless they ignore the root itself, which was asked for."""
    above = [root, *map(str, Path(root).parents)]
    top = next((depth for depth, folder in enumerate(above) if os.path.exists(os.path.join(folder, ".git"))), 0)
    ignores = [item for folder in above[1 : top + 1] for item in _ignores_in(folder)]
    return [] if _is_ignored(root, True, ignores) else ignores
