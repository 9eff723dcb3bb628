"""Bytes to text, in any usual encoding and line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from edge_rag.readers.source import Skipped

_SAMPLE_BYTES = 1 << 13
# With Thai, Latin-2 or the rare encodings among them, a Windows file's "£" is often taken for one of their letters.
_CANDIDATES = (  # noqa: SIM905
    "ascii utf-8 utf-8-sig utf-16 utf-16-be utf-16-le utf-32 utf-32-be utf-32-le "
    "big5hkscs cp932 cp949 euc_jis_2004 euc_kr gb18030 iso2022_jp_2 iso2022_jp_2004 iso2022_jp_ext shift_jis_2004 "
    "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 koi8-r koi8-u mac-roman cp866"
).split()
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
_ALIASES = {"windows-874": "cp874", "iso-8859-8-i": "iso8859-8"}
# A log's terminal colours, and NULs that pad its words, would make it look binary.
_NOISE = re.compile(rb"\x1b\[[0-9;]*[mK]|(?<=[\t-~]{4})\0+\x1a?")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")


@contextmanager
def open_text(stream: IO[bytes], declared: str | None = None) -> Iterator[TextIO]:
    """The stream as text with LF line ends. `declared` is the encoding that the file claims."""
    encoding = _encoding_of(_sample(stream), _codec(declared))
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    try:
        yield text
    finally:
        if not stream.closed:
            text.detach()


def decode(data: bytes, declared: str | None = None) -> str:
    with open_text(io.BytesIO(data), declared) as text:
        return text.read()


def _encoding_of(sample: bytes, declared: str | None) -> str:
    """Unicode shows itself, and is often declared wrongly. Of the older encodings, a declaration says more."""
    import chardet

    encoding = _codec(chardet.detect(sample, prefer_superset=True, include_encodings=_CANDIDATES)["encoding"])
    if encoding and (encoding.startswith("utf") or not declared or declared.startswith(("utf", "ascii"))):
        return encoding
    if not declared:
        raise Skipped("binary file")
    return declared


def _sample(stream: IO[bytes]) -> bytes:
    """The start, or the part from just before the first byte that needs an encoding, however far in."""
    stream.seek(0)
    sample = block = stream.read(_SAMPLE_BYTES)
    if sample.isascii() and sample.count(0) * 8 < len(sample):
        while block and block.isascii():
            block = stream.read(_SAMPLE_BYTES)
        if first := _BEYOND_ASCII.search(block):
            sample = block[max(0, first.start() - 200) :] + stream.read(_SAMPLE_BYTES)
    return _NOISE.sub(lambda noise: b" " * len(noise[0]), sample) if b"\0" in sample or b"\x1b" in sample else sample


def _codec(label: str | None) -> str | None:
    label = _ALIASES.get((label or "").lower(), label or "")
    try:
        b"a".decode(label, "replace")
        name = codecs.lookup(label).name
    except (LookupError, ValueError):
        return None
    return _SUPERSETS.get(name, name)
