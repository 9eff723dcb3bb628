"""What an ingestion did."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FileNote:
    """A file or folder, and why it is listed."""

    path: str
    reason: str


@dataclass
class IngestReport:
    """Counts are of files, apart from `embedded`, which counts the chunks that needed the embedder."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    embedded: int = 0
    # Could not be read. The library keeps any text that it had for them.
    failed: list[FileNote] = field(default_factory=list)
    # Read, apart from some pages or attachments.
    incomplete: list[FileNote] = field(default_factory=list)
    # Not documents, such as programs, videos and empty files; or not wanted, such as private keys.
    skipped: list[FileNote] = field(default_factory=list)
    # In a dry run, what would be done: each reason is "add", "update" or "remove".
    planned: list[FileNote] = field(default_factory=list)
