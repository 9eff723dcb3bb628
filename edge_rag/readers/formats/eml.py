"""Mail messages, with their attachments; and web pages saved as MHTML."""

import binascii
import datetime
import email
import email.policy
import email.utils
import mimetypes
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.message import Message
from itertools import groupby
from typing import cast

from edge_rag import readers
from edge_rag.readers import inline, limits, wording
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import About, Block, Field, Paragraph, Part
from edge_rag.readers.formats import html
from edge_rag.readers.source import Skipped, Source, Unreadable

_HEADERS = ("Subject", "From", "To", "Cc", "Bcc", "Date")
_TRANSFER_ENCODING = "Content-Transfer-Encoding"
_EMLX_LENGTH = re.compile(rb"\A\d+ *\r?\n")
_ENCODED_WORD = re.compile(r"=\?([^?*\s]+)[^?\s]*\?([bq])\?([^?]*)\?=", re.I)
_ENCODED_WORDS = re.compile(rf"{_ENCODED_WORD.pattern}(?:\s*{_ENCODED_WORD.pattern})*", re.I)
# The object identifiers of PKCS #7 (RFC 2315), as they are encoded.
_DATA, _SIGNED = (bytes.fromhex(f"06092a864886f70d01070{number}") for number in (1, 2))
_ENCRYPTED = "a message is encrypted, and only its headers were read; save it from your mail program as a PDF"


class _AsWritten(email.policy.Compat32):
    """Headers stay plain text: the standard library's parsers for them raise on much real mail."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        return " ".join(value.split())


def read(source: Source) -> Iterator[Block]:
    data = source.whole()
    if length := _EMLX_LENGTH.match(data):
        data = data[length.end() :][: int(length[0])]
    yield from read_message(data, source)


def read_message(data: bytes, source: Source, depth: int = 0) -> Iterator[Block]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = decode(data).encode()
    return _message(_parsed(data), source, depth)


def letter(
    headers: Mapping[str, str], date: datetime.date | None, body: Iterable[Block], attached: Iterable[str]
) -> Iterator[Block]:
    """A message's head and body, whatever its format. `attached` are the names of its attachments."""
    yield About(headers.get("Subject", ""), date)
    fields = {**headers, "Attachments": ", ".join(filter(None, attached))}
    yield from (Field(name, value) for name, value in fields.items() if value)
    yield from body


def date_of(header: str) -> datetime.date | None:
    """The day as the sender had it."""
    with suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(header).date()
    return None


def check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise Unreadable(f"has messages nested more than {limits.NESTING} deep")


def _parsed(data: bytes) -> Message:
    return email.message_from_bytes(data, policy=_AsWritten())


def _message(message: Message, source: Source, depth: int) -> Iterator[Block]:
    check_depth(depth)
    headers = {name: _text(", ".join(message.get_all(name, [])), message) for name in _HEADERS}
    body = _Body(source, is_page=depth == 0 and "Snapshot-Content-Location" in message)
    blocks = body.blocks(message, depth)
    yield from letter(headers, date_of(headers["Date"]), blocks, map(_file_name, body.attached))
    yield from _attachments(body.attached, source, depth)


def protected_body(source: Source, data: bytes, depth: int) -> Iterator[Block]:
    """The body and attachments of a signed or encrypted message, which Outlook keeps as they came."""
    is_opaque = data.startswith(b"\x30")
    head = b"Content-Type: application/pkcs7-mime\nContent-Transfer-Encoding: base64\n\n"
    body = _Body(source, is_page=False)
    yield from body.blocks(_parsed(head + binascii.b2a_base64(data) if is_opaque else data), depth)
    yield from _attachments(body.attached, source, depth)


def _attachments(parts: list[Message], source: Source, depth: int) -> Iterator[Block]:
    for part in parts:
        if part.is_multipart():
            yield from (Part(list(_message(inner, source, depth + 1))) for inner in _enclosed(part))
        else:
            name = _file_name(part) or f"attachment{mimetypes.guess_extension(part.get_content_type()) or ''}"
            yield readers.attachment(source, name, _payload(part), charset=part.get_content_charset())


class _Body:
    """The text that a mail program shows. The other parts are gathered in `attached`."""

    def __init__(self, source: Source, is_page: bool) -> None:
        self.attached: list[Message] = []
        self._source = source
        self._is_page = is_page or (not source.depth and source.name.lower().endswith((".mht", ".mhtml")))

    def blocks(self, part: Message, depth: int) -> list[Block]:
        kind = part.get_content_type()
        if kind == "multipart/encrypted" or (kind.endswith("pkcs7-mime") and _SIGNED not in _payload(part)[:32]):
            self._source.warn(_ENCRYPTED)
            return []
        if kind.endswith("pkcs7-mime"):
            check_depth(depth)
            return self.blocks(_parsed(_signed_content(_payload(part))), depth + 1)
        if part.get_content_maintype() == "multipart" and part.is_multipart():
            parts = cast(list[Message], part.get_payload())
            forms = [self.blocks(child, depth) for child in parts]
            return _shown_form(parts, forms) if kind.endswith("alternative") else [b for form in forms for b in form]
        is_attachment = part.get_content_disposition() == "attachment"
        is_named = is_attachment or _file_name(part)
        if kind == "text/html" and not is_named:
            return (html.fragment if self._is_page else html.mail_body)(_payload(part), part.get_content_charset())
        if (kind == "text/plain" and not is_named) or part.get_content_maintype() == "multipart":
            return [Paragraph(_plain_text(part))]
        # A picture that the body refers to is part of its design. One that is only shown inline was attached.
        is_referred_to = "Content-ID" in part or "Content-Location" in part or not is_named
        is_design = is_referred_to and (
            kind.startswith(("image/", "font/")) or kind.endswith(("css", "script", "woff"))
        )
        if (is_attachment or not (is_design or self._is_page)) and not kind.endswith(("signature", "amp-html")):
            self.attached.append(part)
        return []


def _shown_form(parts: list[Message], forms: list[list[Block]]) -> list[Block]:
    """The last alternative, which is the richest, unless its words are in pictures."""
    lengths = [len(wording.plain(form)) for form in forms]
    for part, form, length in reversed(list(zip(parts, forms, lengths, strict=True))):
        has_pictures = any(b"<img" in _payload(piece).lower() for piece in part.walk() if not piece.is_multipart())
        if length and (4 * length >= max(lengths) or not has_pictures):
            return form
    return []


def _plain_text(part: Message) -> str:
    text = decode(_payload(part), part.get_content_charset() or "ascii")
    if str(part.get_param("format")).lower() == "flowed":
        text = re.sub(r"(?<!^--) \n(?=[^>\n])", "" if part.get_param("delsp") == "yes" else " ", text, flags=re.M)
    return text.strip()


def _text(raw: str, message: Message) -> str:
    """A header's text, which may hold encoded words, or raw bytes in the body's character set."""
    if not raw.isascii() or "\x1b" in raw:
        raw = _decoded(raw.encode("utf-8", "surrogateescape"), message.get_content_charset() or "ascii")
    return inline.one_line(_ENCODED_WORDS.sub(_decoded_words, raw))


def _decoded_words(run: re.Match[str]) -> str:
    """One character may be split between two words, so those of one set are decoded together."""
    words = groupby(_ENCODED_WORD.findall(run[0]), lambda word: word[0].lower())
    with suppress(ValueError):
        return "".join(_decoded(b"".join(_word_bytes(*word[1:]) for word in alike), name) for name, alike in words)
    return run[0]


def _word_bytes(encoding: str, text: str) -> bytes:
    return binascii.a2b_base64(text + "==") if encoding in "bB" else binascii.a2b_qp(text, header=True)


def _decoded(data: bytes, charset: str | None) -> str:
    with suppress(Skipped):
        return decode(data, charset)
    return data.decode("latin-1")


def _file_name(part: Message) -> str:
    name = part.get_param("filename", header="content-disposition") or part.get_param("name") or ""
    if isinstance(name, tuple):
        return _decoded(email.utils.unquote(name[2]).encode("latin-1", "replace"), name[0])
    return _text(name, part)


def _signed_content(data: bytes) -> bytes:
    """The message within an opaque S/MIME signature: the octet strings that follow the first mark of data."""
    at, pieces = data.index(_DATA) + len(_DATA), []
    while data[at] in (0xA0, 0x24, 0x04):
        tag, length, at = data[at], data[at + 1], at + 2
        if length > 0x80:
            length, at = int.from_bytes(data[at : at + length - 0x80]), at + length - 0x80
        if tag == 0x04:
            pieces.append(data[at : at + length])
            at += length
        elif pieces:
            break
    return b"".join(pieces)


def _enclosed(part: Message) -> list[Message]:
    """The standard forbids base64 for a message within a message, so Python leaves it encoded. Mailers use it."""
    messages = cast(list[Message], part.get_payload())
    if part.get_content_type().endswith("-status"):
        return [
            _parsed(
                b"\n"
                + "\n".join(f"{name}: {value}" for one in messages for name, value in one.items()).encode(
                    errors="replace"
                )
            )
        ]
    if _transfer_encoding(part) != "base64" or len(messages) != 1 or messages[0].keys():
        return messages
    messages[0][_TRANSFER_ENCODING] = "base64"
    return [_parsed(_payload(messages[0]))]


def _transfer_encoding(part: Message) -> str:
    return str(part.get(_TRANSFER_ENCODING, "")).strip(" \t;").lower()


def _payload(part: Message) -> bytes:
    if (encoding := _transfer_encoding(part)) in ("base64", "quoted-printable"):
        part.replace_header(_TRANSFER_ENCODING, encoding)  # With a semicolon after it, Python would not decode.
    return cast(bytes, part.get_payload(decode=True) or b"")
