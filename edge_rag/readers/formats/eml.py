"""Mail messages, with their attachments; and web pages saved as MHTML."""

import email
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import replace
from email.headerregistry import HeaderRegistry
from email.message import EmailMessage
from typing import cast

from edge_rag.readers import limits, read_attachment
from edge_rag.readers.decoding import decode
from edge_rag.readers.formats import html
from edge_rag.readers.source import Section, Source, Unreadable

# Every header is read as plain text: the parsers for addresses and dates raise on much real mail.
_AS_TEXT = HeaderRegistry(use_default_map=False)
_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_TRANSFER_ENCODING = "Content-Transfer-Encoding"
_EMLX_LENGTH = re.compile(rb"\A\d+ *\r?\n")


def read(source: Source) -> Iterator[Section]:
    data = source.whole()
    if length := _EMLX_LENGTH.match(data):
        data = data[length.end() :][: int(length[0])]
    yield from read_message(data, source)


def read_message(data: bytes, source: Source) -> Iterator[Section]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = decode(data).encode()
    yield from _message(email.message_from_bytes(data, policy=email.policy.default), source, 0)


def _message(message: EmailMessage, source: Source, depth: int) -> Iterator[Section]:
    if depth > limits.NESTING:
        raise Unreadable(f"has messages nested more than {limits.NESTING} deep")
    headers = {name: _header(message, name) for name in _HEADERS}
    attached: list[EmailMessage] = []
    body = _body(message, attached)
    headers["Attachments"] = ", ".join(filter(None, (part.get_filename() for part in attached)))
    head = "\n".join(f"{name}: {value}" for name, value in headers.items() if value)
    yield Section(f"{head}\n\n{body}".strip(), title=headers["Subject"])
    for part in attached:
        if part.is_multipart():
            for inner in _enclosed(part):
                yield from _message(inner, source, depth + 1)
            continue
        name = part.get_filename() or f"attachment{mimetypes.guess_extension(part.get_content_type()) or ''}"
        for section in read_attachment(source, name, _payload(part), part.get_content_charset()):
            yield replace(section, title=section.title or headers["Subject"])


def _header(message: EmailMessage, name: str) -> str:
    raw = ", ".join(str(value) for key, value in message.raw_items() if key.lower() == name.lower())
    if not raw.isascii():
        raw = decode(raw.encode("utf-8", "surrogateescape"), message.get_content_charset() or "ascii")
    return str(_AS_TEXT(name, " ".join(raw.split())))


def _body(part: EmailMessage, attached: list[EmailMessage]) -> str:
    """The text that a mail program shows. Other parts are added to `attached`."""
    kind = part.get_content_type()
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        texts = [_body(child, attached) for child in part.iter_parts()]  # type: ignore[arg-type]
        if kind == "multipart/alternative":
            # The plain form, unless it is a stub that points to the HTML one.
            longest = max(map(len, texts), default=0)
            return next((text for text in texts if 2 * len(text) >= longest), "")
        return "\n\n".join(filter(None, texts))
    named = part.is_attachment() or part.get_filename()
    if kind == "text/html" and not named:
        return "\n\n".join(block.text for block in html.parse(_payload(part), part.get_content_charset()).blocks)
    if (kind == "text/plain" and not named) or part.get_content_maintype() == "multipart":
        text = decode(_payload(part), part.get_content_charset() or "ascii")
        if str(part.get_param("format")).lower() == "flowed":
            text = re.sub(r"(?<!^--) \n(?=[^>\n])", "" if part.get_param("delsp") == "yes" else " ", text, flags=re.M)
        return text.strip()
    is_decoration = not part.is_attachment() and (kind.startswith("image/") or kind.endswith(("css", "javascript")))
    if not is_decoration and not kind.endswith("signature"):
        attached.append(part)
    return ""


def _enclosed(part: EmailMessage) -> list[EmailMessage]:
    """The standard forbids base64 for a message within a message, so Python leaves it encoded. Mailers use it."""
    messages = cast(list[EmailMessage], part.get_payload())
    if _transfer_encoding(part) != "base64" or len(messages) != 1 or messages[0].keys():
        return messages
    messages[0][_TRANSFER_ENCODING] = "base64"
    return [email.message_from_bytes(_payload(messages[0]), policy=email.policy.default)]


def _transfer_encoding(part: EmailMessage) -> str:
    return str(part.get(_TRANSFER_ENCODING, "")).strip(" \t;").lower()


def _payload(part: EmailMessage) -> bytes:
    if (encoding := _transfer_encoding(part)) in ("base64", "quoted-printable"):
        part.replace_header(_TRANSFER_ENCODING, encoding)  # With a space after it, Python would not decode.
    return cast(bytes, part.get_payload(decode=True) or b"")
