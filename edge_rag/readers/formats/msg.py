"""Outlook's messages, appointments and contacts ([MS-OXMSG]), with their attachments."""

import datetime
import email.parser
import struct
from collections.abc import Iterator
from contextlib import suppress

import compressed_rtf

from edge_rag import readers
from edge_rag.index.records import Locator
from edge_rag.readers import compound, wording
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import Block, Paragraph, Part
from edge_rag.readers.formats import eml, html, rtf
from edge_rag.readers.source import Source, check_piece

_SUBJECT, _SENT, _RECEIVED, _INTERNET_HEADERS, _CLASS = 0x0037, 0x0039, 0x0E06, 0x007D, 0x001A
_BODY, _RTF, _HTML = 0x1000, 0x1009, 0x1013
_CODE_PAGE, _INTERNET_CODE_PAGE = 0x3FFD, 0x3FDE
_RECIPIENT_KIND, _DATA, _MEDIA_TYPE, _CONTENT_ID = 0x0C15, 0x3701, 0x370E, 0x3712
# Names and addresses, in the order in which they are tried.
_SENDER = ((0x0042, 0x0C1A), (0x5D02, 0x5D01, 0x0065, 0x0C1F))
_RECIPIENT = ((0x3001,), (0x39FE, 0x3003))
_FILE_NAMES = (0x3707, 0x3704, 0x3001)
# Each kind of recipient, with the property that lists their names.
_RECIPIENTS = {"To": (1, 0x0E04), "Cc": (2, 0x0E03), "Bcc": (3, 0x0E02)}
_CONTACT = {"Company": 0x3A16, "Job title": 0x3A17, "Work phone": 0x3A08, "Home phone": 0x3A09, "Mobile": 0x3A1C}
_CONTACT |= {"Address": 0x3A15, "Web page": 0x3A51}
# These are known by name, and each file gives them numbers of its own.
_NAMED_TIMES = {"Starts": 0x820D, "Ends": 0x820E, "Due": 0x8105}
_NAMED_TEXTS = {"Location": 0x8208, "Repeats": 0x8232, "Email": 0x8083}
_CHARSETS = {65001: "utf-8", 20127: "ascii", 20866: "koi8-r", 21866: "koi8-u", 50220: "iso-2022-jp", 51932: "euc-jp"}
_CHARSETS |= {28590 + part: f"iso-8859-{part}" for part in range(1, 16)}


def read(source: Source) -> Iterator[Block]:
    storage = compound.Storage.of(source)
    if storage.format() != "msg":
        raise ValueError("it holds no message")
    names = (
        storage.folder("__nameid_version1.0").data("__substg1.0_00030102") if "__nameid_version1.0" in storage else b""
    )
    entries = struct.iter_unpack("<IHH", names[: len(names) // 8 * 8])
    yield from _message(
        source, _Item(storage, 32), {name: 0x8000 + at for name, kind, at in entries if not kind & 1}, 0
    )


class _Item:
    """A message, recipient or attachment. Properties of a fixed size follow a header; the others are streams."""

    def __init__(self, storage: compound.Storage, header_size: int, charset: str | None = None) -> None:
        self.storage = storage
        data = storage.data("__properties_version1.0")[header_size:]
        self._fixed: dict[int, int] = dict(struct.iter_unpack("<2xH4xQ", data[: len(data) // 16 * 16]))
        self.charset = self.charset_in(_CODE_PAGE) or self.charset_in(_INTERNET_CODE_PAGE) or charset

    def number(self, key: int) -> int:
        return self._fixed.get(key, 0) & 0xFFFFFFFF

    def charset_in(self, key: int) -> str | None:
        return _CHARSETS.get(page, f"cp{page}") if (page := self.number(key)) else None

    def time(self, key: int) -> datetime.datetime | None:
        with suppress(OverflowError, KeyError):
            since = datetime.timedelta(seconds=self._fixed[key] // 10**7)
            return datetime.datetime(1601, 1, 1) + since if 0 < since.days < 10**6 else None
        return None

    def data(self, key: int, kind: str = "0102") -> bytes:
        return self.storage.data(f"__substg1.0_{key:04X}{kind}")

    def text(self, *keys: int) -> str:
        """The first of the properties that has any."""
        texts = (
            self.data(key, "001F").decode("utf-16-le", "replace")
            or decode(self.data(key, "001E").rstrip(b"\0"), self.charset)
            for key in keys
        )
        return next(filter(None, (text.strip("\0 \r\n") for text in texts)), "")

    def person(self, keys: tuple[tuple[int, ...], tuple[int, ...]]) -> str:
        """Exchange's own addresses, which have no @, mean nothing to a reader."""
        name, address = self.text(*keys[0]), next((text for text in map(self.text, keys[1]) if "@" in text), "")
        return f"{name} <{address}>" if name and address and address not in name else name or address

    def within(self, prefix: str) -> list["_Item"]:
        return [_Item(self.storage.folder(name), 8, self.charset) for name in self.storage if name.startswith(prefix)]


def _message(source: Source, item: _Item, named: dict[int, int], depth: int) -> Iterator[Block]:
    eml.check_depth(depth)
    headers, date = _headers(item, named)
    attached = [one for one in item.within("__attach_") if not _is_design(one)]
    if ".smime" in item.text(_CLASS).lower() and attached:
        body = eml.protected_body(source, attached.pop(0).data(_DATA), depth)
    else:
        body = iter(_body(item))
    yield from eml.letter(headers, date, body, (one.text(*_FILE_NAMES) for one in attached))
    for one in attached:
        name, folder = one.text(*_FILE_NAMES) or "attachment", f"__substg1.0_{_DATA:04X}000D"
        if folder not in one.storage and (data := one.data(_DATA)):
            yield readers.attachment(source, name, data)
        elif folder not in one.storage:
            source.warn(f"{name}: is only a link to a file")
        elif (inner := one.storage.folder(folder)).format() == "msg":
            yield Part(_message(source, _Item(inner, 24, item.charset), named, depth + 1), Locator(part=name))
        else:
            shown = compound.embedded_storage(source, inner)
            yield Paragraph(shown) if isinstance(shown, str) else shown


def _headers(item: _Item, named: dict[int, int]) -> tuple[dict[str, str], datetime.date | None]:
    headers = {"Subject": item.text(_SUBJECT), "From": item.person(_SENDER)}
    recipients = item.within("__recip_")
    for label, (kind, names) in _RECIPIENTS.items():
        people = (one.person(_RECIPIENT) for one in recipients if one.number(_RECIPIENT_KIND) & 3 == kind)
        headers[label] = ", ".join(people) or item.text(names)
    # Mail that came over the internet has the sender's own time. Outlook keeps all others in UTC.
    written = str(email.parser.HeaderParser().parsestr(item.text(_INTERNET_HEADERS)).get("Date", ""))
    sent = item.time(_SENT) or item.time(_RECEIVED)
    headers["Date"] = written or _shown(sent)
    headers |= {label: _shown(item.time(named.get(name, 0))) for label, name in _NAMED_TIMES.items()}
    headers |= {label: item.text(named.get(name, 0)) for label, name in _NAMED_TEXTS.items()}
    if item.text(_CLASS).lower().startswith("ipm.contact"):
        headers |= {label: item.text(key) for label, key in _CONTACT.items()}
    return headers, eml.date_of(written) or (sent.date() if sent else None)


def _shown(time: datetime.datetime | None) -> str:
    return f"{time.isoformat(' ', 'minutes')} UTC" if time else ""


def _is_design(attachment: _Item) -> bool:
    """Whether it is a picture that the body refers to, such as a logo."""
    name = attachment.text(*_FILE_NAMES).lower()
    is_picture = attachment.text(_MEDIA_TYPE).startswith("image/") or name.endswith((".png", ".jpg", ".gif", ".jpeg"))
    return is_picture and bool(attachment.text(_CONTENT_ID))


def _body(item: _Item) -> list[Block]:
    """The richest form that has any text."""
    blocks: list[Block] = []
    if markup := item.data(_HTML):
        blocks = html.mail_body(markup, item.charset_in(_INTERNET_CODE_PAGE))
    elif text := item.text(_HTML):
        blocks = html.mail_body(text.encode(), "utf-8")
    elif packed := item.data(_RTF):
        check_piece(len(packed) * 8, "its unpacked text")
        with suppress(Exception):  # The library raises nothing narrower for damage, and the plain form remains.
            blocks = rtf.read_mail(compressed_rtf.decompress(packed))
    return blocks if wording.plain(blocks) else [Paragraph(item.text(_BODY))]
