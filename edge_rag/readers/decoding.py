"""Bytes to text, in any usual encoding and line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from edge_rag.readers.source import Skipped, Source, check_text

_SAMPLE_BYTES = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Files that name these sets are written in their supersets, as browsers assume.
_SUPERSETS = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "shift_jis": "cp932",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "euc_kr": "cp949",
    "big5": "cp950",
}
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1a\x1b"))
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WIDE_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")
# chardet knows more encodings, but below this confidence (short or nearly ASCII files) chardetng is right more often.
_CONFIDENT = 0.3


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return stray.decode("cp1252", "replace") if len(stray) == 1 else "\ufffd", error.end


# A stray byte in UTF-8 is nearly always a character that a Windows program appended.
codecs.register_error("edge-rag-stray", _as_windows_1252)


@contextmanager
def open_text(stream: IO[bytes], declared: str | None = None) -> Iterator[TextIO]:
    """The stream as text with LF line ends. `declared` is the encoding that the file claims."""
    encoding = _encoding_of(stream, declared)
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding, errors="edge-rag-stray" if encoding.startswith("utf-8") else "replace")
    try:
        yield text
    finally:
        if not stream.closed:
            text.detach()


def text_of(source: Source) -> str:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        return text.read()


def decode(data: bytes, declared: str | None = None) -> str:
    with open_text(io.BytesIO(data), declared) as text:
        return text.read()


def _encoding_of(stream: IO[bytes], declared: str | None) -> str:
    stream.seek(0)
    head = stream.read(_SAMPLE_BYTES)
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    claimed = _codec(declared)
    if _has_many_controls(head):
        import chardet

        wide = chardet.detect(head)["encoding"] or ""
        if wide.lower().startswith(("utf-16", "utf-32")):
            return wide
        if not claimed:
            raise Skipped("binary file")
    if head.isascii() and b"\x1b$" in head:
        return claimed if claimed and claimed.startswith("iso2022") else "iso2022_jp_ext"
    sample = _first_beyond_ascii(stream, head)
    if _is_mostly_utf8(sample):
        return "utf-8"
    if claimed and not claimed.startswith(("utf", "ascii")):
        return claimed
    return _guess(sample)


def _has_many_controls(head: bytes) -> bool:
    """Fixed-width exports pad text with runs of NULs. UTF-16 and binary files have more of them, or other codes."""
    words = [word for word in head.split(b"\0") if word]
    body = b"".join(words)
    controls = len(body) - len(body.translate(None, _CONTROLS))
    if len(words) * 6 > len(body) + 6 or not _is_mostly_utf8(body):
        controls += len(words) - 1
    return controls * 100 > len(body) or (bool(head) and not body)


def _codec(label: str | None) -> str | None:
    try:
        b"a".decode(label or "", "replace")
        name = codecs.lookup(label or "").name
    except (LookupError, ValueError):
        return None
    return _SUPERSETS.get(name, name)


def _first_beyond_ascii(stream: IO[bytes], block: bytes) -> bytes:
    """A sample that starts just before the first byte that needs an encoding, however far in."""
    while block and block.isascii():
        block = stream.read(_SAMPLE_BYTES)
    first = _BEYOND_ASCII.search(block)
    return block[max(0, first.start() - 200) :] + stream.read(_SAMPLE_BYTES) if first else b""


def _is_mostly_utf8(sample: bytes) -> bool:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, len(sample) < _SAMPLE_BYTES)
    return len(_STRAY_BYTE.findall(text)) <= len(_WIDE_CHARACTER.findall(text)) / 2


def _guess(sample: bytes) -> str:
    import chardet
    import chardetng_py

    guess = chardet.detect(sample)
    confident = guess["encoding"] if guess["confidence"] >= _CONFIDENT else None
    return _codec(confident) or _codec(chardetng_py.detect(sample).replace("windows-", "cp")) or "cp1252"
