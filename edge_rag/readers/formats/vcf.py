"""Contacts: each card with its labelled numbers and addresses."""

from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import cards, inline
from edge_rag.readers.document import About, Block, Field, Part
from edge_rag.readers.formats import txt
from edge_rag.readers.source import Source

_LABELS = {"NICKNAME": "Nickname", "ORG": "Organisation", "TITLE": "Job title", "ROLE": "Role", "TEL": "Phone"}
_LABELS |= {"EMAIL": "Email", "ADR": "Address", "LABEL": "Address", "URL": "Web page", "IMPP": "Chat", "NOTE": "Note"}
_LABELS |= {"BDAY": "Birthday", "ANNIVERSARY": "Anniversary", "X-ABDATE": "Date", "CATEGORIES": "Groups"}
_LABELS |= {"RELATED": "Related", "X-ABRELATEDNAMES": "Related", "X-SOCIALPROFILE": "Profile"}
_UNSAID_TYPES = {"pref", "voice", "internet", "quoted-printable", "8bit", ""}


def read(source: Source) -> Iterator[Block]:
    count = 0
    for card, _ in cards.components(source):
        if card.kind == "VCARD":
            count += 1
            yield Part(list(_card(card)), Locator(part=f"contact {count}"))
    if not count:
        yield from txt.read(source)  # Geneticists' variant calls have the same extension.


def _card(card: cards.Component) -> Iterator[Block]:
    family, given, middle, prefix, suffix = [*card.first("N").parts, *[""] * 5][:5]
    name = inline.one_line(card.first("FN").text or f"{prefix} {given} {middle} {family} {suffix}")
    yield About(name)
    yield from [Field("Name", name)] if name else []
    own_labels = {one.group: one.text.strip("_$!<>") for one in card.properties if one.name == "X-ABLABEL"}
    for one in card.properties:
        if one.name in _LABELS and (value := _value(one)):
            types = (own_labels.get(one.group) or one.parameters.get("TYPE", "")).lower().split(",")
            said = ", ".join("mobile" if kind == "cell" else kind for kind in types if kind not in _UNSAID_TYPES)
            yield Field(f"{_LABELS[one.name]} ({said})" if said else _LABELS[one.name], value)


def _value(one: cards.Property) -> str:
    if one.name in ("ADR", "ORG", "LABEL"):
        return ", ".join(line.strip() for part in one.parts for line in part.splitlines() if line.strip())
    if one.name in ("BDAY", "ANNIVERSARY", "X-ABDATE") and (when := cards.moment(one.text)):
        # Apple writes a date without a year as one in 1604.
        return when.isoformat()[:10].replace("1604-", "--")
    return one.text.removeprefix("tel:")
