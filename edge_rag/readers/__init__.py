"""Files in, sections of text out. A reader yields the blocks of `document`, and `wording` turns them into text.

To add a format, add a module to `formats`, named after its extension. Text with any other extension is read as plain.
"""

import errno
import io
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import IO, TypeVar

from edge_rag.index.records import Locator
from edge_rag.readers import formats, withheld, wording
from edge_rag.readers.document import Block, Part, Table
from edge_rag.readers.source import OLE_SIGNATURE, Reading, Section, Skipped, Source, Unreadable

# Raise this when the readers' output changes: the next ingestion then reads every file again.
VERSION = 3

_OTHER_EXTENSIONS = {
    "csv": "tsv tab psv",
    "docx": "docm dotx dotm",
    "eml": "emlx mht mhtml",
    "gz": "bz2 xz tgz tbz tbz2 txz",
    "html": "htm xhtml shtml",
    "ics": "ical vcs",
    "jsonl": "ndjson jsonlines",
    "mbox": "mbx",
    "md": "markdown mdown mkd mdx rmd qmd",
    "msg": "oft",
    "odt": "ott odp otp odg fodt fodp fodg",
    "png": "jpg jpeg tif tiff bmp webp gif",
    "ppt": "pps",
    "pptx": "pptm ppsx ppsm potx",
    "srt": "vtt sbv ass ssa",
    "vcf": "vcard",
    "xls": "xlt xlsb ods ots fods",
    "xlsx": "xlsm xltx xltm",
    "xml": "enex rss atom opml gpx kml fb2",
}
_NOT_DOCUMENTS = {
    "archive (unpack it to ingest its files)": "7z rar zst jar whl iso dmg deb rpm",
    "audio or video": "mp3 m4a aac flac ogg opus wav wma mp4 m4v mov mkv avi webm wmv",
    "binary file": "exe dll so dylib o a class pyc db sqlite sqlite3 db-wal db-shm ttf otf woff woff2 gguf safetensors",
    "unsupported picture": "svg ico heic psd eps cr2 nef arw dng",
    "unsupported format (save it as DOCX, PPTX, EML or PDF)": "pst pages numbers mobi azw3 djvu",
}
_FORMATS = {module.name: module.name for module in pkgutil.iter_modules(formats.__path__)}
_FORMATS |= {extension: name for name, others in _OTHER_EXTENSIONS.items() for extension in others.split()}
_SKIPPED = {extension: kind for kind, extensions in _NOT_DOCUMENTS.items() for extension in extensions.split()}
# What a file starts with counts for more than its name: downloads lose their extensions, and mail has none.
_SIGNATURES = {
    "pdf": re.compile(rb"%PDF-\d"),
    "rtf": re.compile(rb"\{\\rtf\d"),
}
_SIGNATURES_OF_UNNAMED = {
    "html": re.compile(rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype html|html)"),
    "mbox": re.compile(rb"From \S+ .*\d\d:\d\d.*\n[\w-]+: "),
    # The values count too, or any YAML with a field called "received" would be mail.
    "eml": re.compile(
        rb"(?i)(([\w-]+:|[ \t]).*\n)*?((Return-Path|Message-ID):\s+(<|\S+@)|Delivered-To: .*@|MIME-Version: 1\.0"
        rb"|Received:\s+((from|by) \S+\s+(\(|by |with )|\(qmail ))"
    ),
    "docx": re.compile(rb"(?s)PK\x03\x04.*word/"),
    "ics": re.compile(rb"(\xef\xbb\xbf)?BEGIN:VCALENDAR"),
    "vcf": re.compile(rb"(\xef\xbb\xbf)?BEGIN:VCARD"),
    "xml": re.compile(rb"(?s).{0,200}<\?mso-application "),
}
_T = TypeVar("_T")


def format_of(name: str) -> str | None:
    """The format that a file's name claims, if any. Raises `Skipped` for a kind of file that is not read."""
    extension = name.rpartition(".")[2].strip().lower() if "." in name else ""
    if extension in _SKIPPED:
        raise Skipped(_SKIPPED[extension])
    return _FORMATS.get(extension)


def detect_format(source: Source) -> str:
    head, named = source.head(), format_of(source.name)
    if head.startswith(OLE_SIGNATURE):
        return import_module("edge_rag.readers.compound").format_of(source) or named or "txt"
    if named in ("doc", "ppt") and head.startswith(b"PK"):
        return f"{named}x"
    # Programs save web pages, mail and plain text under these names, so that Office opens them.
    if named in ("doc", "ppt", "msg") and head and b"\0\0\0\0" not in head:
        named = None
    signatures = _SIGNATURES if named else _SIGNATURES | _SIGNATURES_OF_UNNAMED
    return next((name for name, signature in signatures.items() if signature.match(head)), named or "txt")


def read(source: Source) -> Iterator[Section]:
    """A file's text, in sections. Raises `Unreadable` or `Skipped`."""
    return wording.sections(blocks(source))


def blocks(source: Source) -> Iterator[Block]:
    """A file's blocks, from the reader of its format. Raises `Unreadable` or `Skipped`."""
    name = detect_format(source)
    reader = import_module(f"{formats.__name__}.{name}")
    with _explained(source, name):
        _check_wanted(source, name)
        yield from _guarded(reader.read(source), lambda: _explained(source, name), source.reading)


def _check_wanted(source: Source, format_name: str) -> None:
    """Naming "prod.env.gz" names what it holds. Naming an archive or a message does not."""
    named = source.reading.named
    stem, _, extension = named.rpartition(".")
    if named and (not source.depth or (source.name == stem and _FORMATS.get(extension.lower()) == "gz")):
        return
    kind = withheld.by_name(re.split(r"[/\\]", source.name)[-1] if source.depth else source.name)
    if not kind and format_name in ("txt", "md", "csv", "json", "xml"):
        kind = withheld.by_content(source.head(withheld.HEAD_BYTES))
    if kind:
        raise Skipped(kind)


def attachment(
    parent: Source, name: str, content: bytes | IO[bytes], size: int = 0, charset: str | None = None
) -> Part:
    """A file within a file, as bytes or as a seekable stream of `size`. What cannot be read of it is a warning."""
    stream, size = (io.BytesIO(content), len(content)) if isinstance(content, bytes) else (content, size)
    source = parent.inner(name, stream, size, charset)
    return Part(_guarded(blocks(source), lambda: _reported(source), source.reading), Locator(part=name))


def _guarded(items: Iterable[_T], guard: Callable[[], AbstractContextManager[None]], reading: Reading) -> Iterator[_T]:
    """Rows and parts are read after their block is yielded, so they need the guard too."""
    with guard():
        for item in items:
            reading.sign_of_life()
            if isinstance(item, Table):
                yield replace(item, rows=_guarded(item.rows, guard, reading))
            elif isinstance(item, Part):
                yield replace(item, blocks=_guarded(item.blocks, guard, reading))
            else:
                yield item


@contextmanager
def _reported(source: Source) -> Iterator[None]:
    try:
        yield
    except Skipped as kind:
        source.warn(f"was passed over: {kind}")
    except Unreadable as fault:
        source.warn(str(fault))


@contextmanager
def _explained(source: Source, name: str) -> Iterator[None]:
    try:
        yield
    except (Unreadable, Skipped, MemoryError):
        raise
    except RecursionError as error:
        raise Unreadable("is nested too deeply") from error
    except Exception as error:
        # Parsers meet damage with any exception at all. Only the system's own errors say nothing of the content.
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise
        if not source.size:
            raise Unreadable("is empty") from error
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise Unreadable(f"is damaged, or is not really {name.upper()} ({detail})") from error
