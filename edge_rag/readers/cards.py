"""The syntax that calendars (RFC 5545) and contacts (RFC 6350) share: folded lines of NAME;PARAMETERS:value."""

import binascii
import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from edge_rag.readers.cleaning import clean
from edge_rag.readers.decoding import decode
from edge_rag.readers.source import Source

_FOLD = re.compile(rb"(?:\r\n|\r|\n)[ \t]")
_LINE = re.compile(r'(?:([\w-]+)\.)?([\w-]+)((?:;(?:"[^"]*"|[^":;])*+)*+):(.*)', re.S)
_PARAMETER = re.compile(r';(?:([\w-]+)=)?((?:"[^"]*"|[^";])*)')
_ESCAPE = re.compile(r"\\(.)")
_SEMICOLON = re.compile(r"((?:\\.|[^\\;])*+)(?:;|$)")
_DATE = re.compile(r"(\d{4})-?(\d\d)-?(\d\d)(?:T(\d\d):?(\d\d))?")


class Property(NamedTuple):
    """`group` ties a property to its label, in Apple's and Google's contacts."""

    name: str
    parameters: dict[str, str]
    raw: str
    group: str = ""

    @property
    def text(self) -> str:
        return _unescaped(self.raw)

    @property
    def parts(self) -> list[str]:
        """The parts of a value such as an address."""
        return [_unescaped(part) for part in _SEMICOLON.findall(self.raw)]


@dataclass
class Component:
    """What lies between BEGIN and END: a calendar, an event or a card."""

    kind: str
    properties: list[Property] = field(default_factory=list)

    def first(self, name: str) -> Property:
        return next((one for one in self.properties if one.name == name), Property(name, {}, ""))


def components(source: Source) -> Iterator[tuple[Component, Component]]:
    """Each component when it is complete, with the one around it."""
    path = [Component("")]
    for one in _properties(source):
        if one.name == "BEGIN":
            path.append(Component(one.text.upper()))
        elif one.name != "END":
            path[-1].properties.append(one)
        elif len(path) > 1:
            yield path.pop(), path[-1]
    while len(path) > 1:
        yield path.pop(), path[-1]


def moment(text: str) -> datetime.date | None:
    """A date, or a date and time without its zone."""
    with suppress(ValueError):
        if match := _DATE.match(text.strip()):
            year, month, day, hour, minute = (int(part or 0) for part in match.groups())
            return datetime.datetime(year, month, day, hour, minute) if match[4] else datetime.date(year, month, day)
    return None


def _unescaped(raw: str) -> str:
    return _ESCAPE.sub(
        lambda match: "\n" if match[1] in "nN" else match[1] if match[1] in ',;:\\"' else match[0], raw
    ).strip()


def _properties(source: Source) -> Iterator[Property]:
    data = source.whole()
    data = decode(data).encode() if b"\0" in data[:4] else data
    # A line may be folded in the middle of a character, so it is unfolded before it is decoded.
    for line in _lines(clean(decode(_FOLD.sub(b"", data), source.charset))):
        if not (match := _LINE.match(line)):
            continue
        parameters: dict[str, str] = {}
        for name, value in _PARAMETER.findall(match[3])[:100]:
            name = name.upper() or "TYPE"  # In the oldest cards, as in TEL;CELL.
            parameters[name] = ",".join(filter(None, [parameters.get(name), value.replace('"', "")]))
        value = match[4]
        if "QUOTED-PRINTABLE" in match[3].upper():
            value = decode(binascii.a2b_qp(value.encode()), parameters.get("CHARSET"))
        yield Property(match[2].upper(), parameters, value, (match[1] or "").lower())


def _lines(text: str) -> Iterator[str]:
    """A line for each property. Some programs break a text's lines without folding them."""
    pieces: list[str] = []
    is_text = is_quoted = False
    for line in text.split("\n"):
        match = _LINE.match(line)
        is_broken = is_quoted and pieces[-1].endswith("=")
        if pieces and (
            is_broken
            or (
                is_text
                and not (match and (match[2].isupper() or match[2].startswith("X-")))
                and line[:4].upper() != "END:"
            )
        ):
            pieces.append(line)
            continue
        yield "\n".join(pieces)
        pieces = [line]
        is_text = bool(match and match[2] in ("DESCRIPTION", "SUMMARY", "LOCATION", "NOTE"))
        is_quoted = bool(match and "QUOTED-PRINTABLE" in match[3].upper())
    yield "\n".join(pieces)
