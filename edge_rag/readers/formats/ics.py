"""Calendars: each event, task or journal entry with its times, place and people."""

import base64
import datetime
import re
import zoneinfo
from collections.abc import Iterator
from contextlib import suppress

from edge_rag import readers
from edge_rag.index.records import Locator
from edge_rag.readers import cards, wording
from edge_rag.readers.document import About, Block, Field, Part
from edge_rag.readers.formats import html, txt
from edge_rag.readers.source import Source

_KINDS = {"VEVENT": "Event", "VTODO": "Task", "VJOURNAL": "Entry"}
_TIMES = {"DTSTART": "Starts", "DTEND": "Ends", "DUE": "Due", "COMPLETED": "Completed", "RDATE": "Also on"}
_TIMES |= {"EXDATE": "Except on", "RECURRENCE-ID": "In place of"}
_TEXTS = {"STATUS": "Status", "LOCATION": "Location", "CATEGORIES": "Categories", "URL": "Link", "CONTACT": "Contact"}
_TEXTS |= {"DESCRIPTION": "Description", "COMMENT": "Comment"}
_PEOPLE = {"ORGANIZER": "Organiser", "ATTENDEE": "Attendee"}
_ORDER = {name: at for at, name in enumerate([*_TIMES, "DURATION", "RRULE", "STATUS", "LOCATION", *_PEOPLE])}
_DAYS = {day[:2].upper(): day for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")}
_PERIODS = {"DAILY": "day", "WEEKLY": "week", "MONTHLY": "month", "YEARLY": "year", "HOURLY": "hour"}
_ORDINALS = {"1": "first", "2": "second", "3": "third", "4": "fourth", "5": "fifth", "-1": "last", "-2": "second last"}
_UNITS = {"W": "weeks", "D": "days", "H": "hours", "M": "minutes", "S": "seconds"}
_MARKUP = re.compile(r"</(p|div|span|a|b|i|u|li)>|<br\s*/?>", re.I)


def read(source: Source) -> Iterator[Block]:
    count, is_calendar = 0, False
    outer: tuple[cards.Component | None, dict[str, str]] = (None, {})
    for component, calendar in cards.components(source):
        is_calendar = True
        if component.kind in _KINDS:
            count += 1
            if outer[0] is not calendar:
                outer = calendar, {one.name: one.text for one in calendar.properties}
            place = Locator(part=f"{_KINDS[component.kind].lower()} {count}")
            yield Part(list(_entry(source, component, outer[1])), place)
    if not is_calendar:
        yield from txt.read(source)


def _entry(source: Source, entry: cards.Component, calendar: dict[str, str]) -> Iterator[Block]:
    zone, summary = calendar.get("X-WR-TIMEZONE", ""), entry.first("SUMMARY").text
    start = entry.first("DTSTART" if entry.first("DTSTART").raw else "DUE")
    when = _local(start.raw, start, zone)[0]
    yield About(summary, when.date() if isinstance(when, datetime.datetime) else when)
    yield Field(_KINDS[entry.kind], summary)
    if calendar.get("METHOD") == "CANCEL" and not entry.first("STATUS").raw:
        yield Field("Status", "cancelled")
    for one in sorted(entry.properties, key=lambda one: _ORDER.get(one.name, len(_ORDER))):
        if one.name in _TIMES:
            yield Field(_TIMES[one.name], ", ".join(_time(raw, one, zone, when) for raw in one.raw.split(",")))
        elif one.name == "DURATION":
            yield Field(
                "Lasts",
                " ".join(f"{n} {_UNITS[unit]}" for n, unit in re.findall(r"(?<!\d)([1-9]\d*)([WDHMS])", one.raw)),
            )
        elif one.name == "RRULE":
            yield Field("Repeats", _rule(one.raw))
        elif one.name in _PEOPLE:
            yield Field(_PEOPLE[one.name], _person(one))
        elif one.name in _TEXTS and (text := one.text.lower() if one.name == "STATUS" else one.text):
            is_markup = _MARKUP.search(text)
            shown = wording.plain(html.mail_body(text.replace("\n", "<br>").encode(), "utf-8")) if is_markup else text
            yield Field(_TEXTS[one.name], shown)
        elif one.name == "ATTACH" and "ENCODING" not in one.parameters:
            yield Field("Attachment", f"{one.parameters.get('FILENAME', '')} {one.text}")
        elif one.name == "ATTACH":
            name = next((name for key, name in one.parameters.items() if key.endswith("FILENAME")), "attachment")
            try:
                yield readers.attachment(source, name, base64.b64decode(one.raw + "=="))
            except ValueError:
                source.warn(f"{name}: is damaged")


def _local(raw: str, one: cards.Property, zone: str) -> tuple[datetime.date | None, str]:
    """A time and its zone's name. One in UTC is given in the calendar's own zone, where that is known."""
    when = cards.moment(raw)
    if not isinstance(when, datetime.datetime):
        return when, ""
    if not raw.strip().endswith("Z"):
        return when, one.parameters.get("TZID", "")
    with suppress(KeyError, ValueError, OSError, OverflowError):
        return when.replace(tzinfo=datetime.UTC).astimezone(zoneinfo.ZoneInfo(zone)).replace(tzinfo=None), zone
    return when, "UTC"


def _time(raw: str, one: cards.Property, zone: str, start: datetime.date | None) -> str:
    when, name = _local(raw, one, zone)
    if when is None:
        return raw
    if one.name == "DTEND" and not isinstance(when, datetime.datetime) and when not in (start, datetime.date.min):
        when -= datetime.timedelta(days=1)  # Whole days end at the start of the day after the last.
    shown = when.isoformat(" ", "minutes") if isinstance(when, datetime.datetime) else when.isoformat()
    return f"{list(_DAYS.values())[when.weekday()]} {shown} {name}".rstrip()


def _rule(raw: str) -> str:
    parts = {name: value for name, _, value in (part.partition("=") for part in raw.strip().upper().split(";"))}
    if (period := _PERIODS.get(parts.pop("FREQ", ""))) is None:
        return raw
    interval = parts.pop("INTERVAL", "1")
    words = [f"every {period}" if interval == "1" else f"every {interval} {period}s"]
    position = parts.pop("BYSETPOS") if parts.get("BYSETPOS") in _ORDINALS else ""
    if days := parts.pop("BYDAY", ""):
        named = (
            f"{_ORDINALS.get(day[:-2].lstrip('+'), day[:-2])} {_DAYS.get(day[-2:], day)}" for day in days.split(",")
        )
        words.append(f"on {f'the {_ORDINALS[position]} of ' if position else ''}{', '.join(map(str.strip, named))}")
    parts.pop("WKST", None)
    for name, value in parts.items():
        until = cards.moment(value[:8]) or value
        phrases = {"UNTIL": f"until {until}", "COUNT": f"{value} times", "BYMONTH": f"in month {value}"}
        phrases["BYMONTHDAY"] = "on its last day" if value == "-1" else f"on day {value}"
        words.append(phrases.get(name, f"{name}={value}" if name else ""))
    return " ".join(words).strip()


def _person(one: cards.Property) -> str:
    name, address = one.parameters.get("CN", ""), re.sub("(?i)^mailto:", "", one.text)
    reply = one.parameters.get("PARTSTAT", "").lower()
    who = f"{name} <{address}>" if name and name != address else address
    return f"{who} ({reply})" if reply in ("accepted", "declined", "tentative") else who
