"""Zip files of XML parts: Office, OpenDocument and EPUB."""

import posixpath
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple
from urllib.parse import unquote

from lxml import etree

from edge_rag.readers.document import useful_title
from edge_rag.readers.source import ENCRYPTED, OLE_SIGNATURE, Source, Unreadable, check_piece

Element = etree._Element

_PARSER = etree.XMLParser(
    resolve_entities=False, no_network=True, huge_tree=True, remove_comments=True, remove_pis=True
)


class Relation(NamedTuple):
    kind: str
    part: str


class Package:
    def __init__(self, source: Source) -> None:
        if source.head().startswith(OLE_SIGNATURE):
            raise Unreadable(ENCRYPTED)
        self._source = source
        self._read: set[str] = set()
        self._relations: dict[str, dict[str, Relation]] = {}
        self._zip = zipfile.ZipFile(source.stream)
        # Part names ignore case. zipfile never reads past a declared size, so the sizes can be trusted.
        self._entries = {entry.filename.replace("\\", "/").lower(): entry for entry in self._zip.infolist()}
        source.count_unpacked(sum(entry.file_size for entry in self._entries.values()))
        if any(entry.flag_bits & 1 for entry in self._entries.values()):
            raise Unreadable(ENCRYPTED)
        if "META-INF/manifest.xml" in self and b"encryption-data" in self.data("META-INF/manifest.xml"):
            raise Unreadable(ENCRYPTED)

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._entries

    def data(self, part: str) -> bytes:
        if part not in self:
            raise Unreadable(f"is damaged: its part {part} is missing")
        entry = self._entries[part.lower()]
        check_piece(entry.file_size, f"its unpacked part {part}")
        # A part may be referred to any number of times, and costs as much each time.
        self._source.count_unpacked(entry.file_size if part.lower() in self._read else 0)
        self._read.add(part.lower())
        return self._zip.read(entry)

    def stream(self, part: str) -> IO[bytes]:
        """For a part that need not fit in memory."""
        if part not in self:
            raise Unreadable(f"is damaged: its part {part} is missing")
        return self._zip.open(self._entries[part.lower()])

    def xml(self, part: str) -> Element:
        return parsed(self.data(part))

    def resolve(self, base: str, link: str) -> str:
        """The part that a link within the part `base` names."""
        part = posixpath.normpath(posixpath.join(posixpath.dirname(base), link)).lstrip("/")
        return part if part in self else unquote(part)

    def relations(self, part: str) -> dict[str, Relation]:
        """The parts that an Office part (or with "", the package) refers to, by their ids."""
        if part not in self._relations:
            targets = ((item, self.resolve(part, item.get("Target", ""))) for item in self._listing(part))
            self._relations[part] = {
                item.get("Id", ""): Relation(item.get("Type", "").rpartition("/")[2], target)
                for item, target in targets
                if target in self
            }
        return self._relations[part]

    def links(self, part: str) -> dict[str, str]:
        """The addresses of an Office part's links, by their ids."""
        links = (item for item in self._listing(part) if item.get("Type", "").endswith("/hyperlink"))
        return {item.get("Id", ""): item.get("Target", "") for item in links}

    def _listing(self, part: str) -> list[Element]:
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        return list(self.xml(listing)) if listing in self else []

    def related(self, part: str, *kinds: str) -> Iterator[str]:
        return (relation.part for relation in self.relations(part).values() if relation.kind in kinds)

    def main_part(self) -> str:
        for part in self.related("", "officeDocument"):
            return part
        raise Unreadable("is damaged: it holds no Office document")

    def title(self) -> str:
        for part in ("docProps/core.xml", "meta.xml"):
            if part in self:
                return useful_title(self.xml(part).findtext(".//{*}title") or "")
        return ""


def parsed(data: bytes) -> Element:
    return etree.fromstring(data, _PARSER)


# Transitional and strict Office files use the same names in different namespaces, so names are compared without them.
def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def attribute(element: Element | None, name: str) -> str:
    """An attribute in any namespace; "" if it or the element is missing."""
    if element is None:
        return ""
    return next((value for key, value in element.items() if key.endswith("}" + name)), element.get(name, ""))


def children(parent: Element) -> Iterator[Element]:
    """An element's children. Of content that is stored in several forms, the first form that holds text is taken."""
    for child in parent:
        if name_of(child) != "AlternateContent":
            yield child
        elif len(child):
            with_text = (form for form in child if next(form.iter("{*}t", "{*}chart"), None) is not None)
            yield from children(next(with_text, child[0]))


def integer(text: str, default: int) -> int:
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 20 else default


def is_on(text: str) -> bool:
    return text in ("1", "true", "on")
