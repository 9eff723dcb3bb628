"""Keeps an answer from resting on text that its file no longer has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from edge_rag.library import Library
from edge_rag.runtime import ProgressCallback

_MOST_NAMED = 3


@dataclass(frozen=True)
class Exchange:
    """A finished turn, and the version of each document that its answer may quote."""

    question: str
    answer: str
    origins: Mapping[str, str]

    def is_current(self, versions: Mapping[str, str]) -> bool:
        return all(versions.get(path) == version for path, version in self.origins.items())


def origins_of(exchanges: Iterable[Exchange]) -> dict[str, str]:
    return {path: version for exchange in exchanges for path, version in exchange.origins.items()}


class Changed(Exception):
    """A document that was about to be used has been read again or dropped, so the search must be made again."""


class Check:
    """The files that one question has looked at. Each is looked at once, so searching again comes to an end."""

    def __init__(self, library: Library, progress: ProgressCallback | None) -> None:
        self._library, self._progress = library, progress
        self._seen: set[str] = set()
        self._old: dict[str, str] = {}  # with the reasons
        self._reread: list[str] = []
        self._dropped: list[str] = []

    def refresh(self, paths: Iterable[str]) -> bool:
        """Whether the library's text of any of them has changed."""
        if not (unseen := sorted(set(paths) - self._seen)):
            return False
        self._seen.update(unseen)
        before = self._library.versions(*unseen)
        self._old |= {note.path: note.reason for note in self._library.refresh(*unseen, progress=self._progress)}
        after = self._library.versions(*unseen)
        self._reread += (path for path in after if after[path] != before.get(path))
        self._dropped += (path for path in before if path not in after)
        return before != after

    def verify(self, paths: Iterable[str]) -> None:
        if self.refresh(paths):
            raise Changed

    def notices(self, used: Iterable[str]) -> list[str]:
        kinds = (
            (self._reread, "has changed, and was read again", "have changed, and were read again"),
            (self._dropped, "is gone or empty, and has left the library", "are gone, and have left the library"),
        )
        notices = [f"{_some(paths)} {several if paths[1:] else one}." for paths, one, several in kinds if paths]
        old = [path for path in dict.fromkeys(used) if path in self._old]
        return notices + [f"The text used from {path} may be old: {self._old[path]}." for path in old]


def _some(paths: Sequence[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
