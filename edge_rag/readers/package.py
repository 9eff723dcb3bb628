"""Zip files of XML parts: Office, OpenDocument and EPUB."""

import posixpath
import zipfile
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from edge_rag.readers.outline import useful_title
from edge_rag.readers.source import OLE_SIGNATURE, Source, Unreadable, check_piece

Element = etree._Element

_PARSER = etree.XMLParser(
    resolve_entities=False, no_network=True, huge_tree=True, remove_comments=True, remove_pis=True
)
_ENCRYPTED = "is encrypted; save a copy without its password"


class Relation(NamedTuple):
    kind: str
    part: str


class Package:
    def __init__(self, source: Source) -> None:
        if source.head().startswith(OLE_SIGNATURE):
            raise Unreadable(f"{_ENCRYPTED} (or is an old Office file under a new extension)")
        self._zip = zipfile.ZipFile(source.stream)
        # Part names ignore case. zipfile never reads past a declared size, so the sizes can be trusted.
        self._entries = {entry.filename.replace("\\", "/").lower(): entry for entry in self._zip.infolist()}
        source.count_unpacked(sum(entry.file_size for entry in self._entries.values()))
        if any(entry.flag_bits & 1 for entry in self._entries.values()):
            raise Unreadable(_ENCRYPTED)
        if "META-INF/manifest.xml" in self and b"encryption-data" in self.data("META-INF/manifest.xml"):
            raise Unreadable(_ENCRYPTED)

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._entries

    def data(self, part: str) -> bytes:
        if part not in self:
            raise Unreadable(f"is damaged: its part {part} is missing")
        entry = self._entries[part.lower()]
        check_piece(entry.file_size, f"its unpacked part {part}")
        return self._zip.read(entry)

    def xml(self, part: str) -> Element:
        return etree.fromstring(self.data(part), _PARSER)

    def resolve(self, base: str, link: str) -> str:
        """The part that a link within the part `base` names."""
        part = posixpath.normpath(posixpath.join(posixpath.dirname(base), link)).lstrip("/")
        return part if part in self else unquote(part)

    def relations(self, part: str) -> dict[str, Relation]:
        """The parts that an Office part (or with "", the package) refers to, by their ids."""
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        if listing not in self:
            return {}
        relations = {
            item.get("Id", ""): Relation(
                item.get("Type", "").rpartition("/")[2], self.resolve(part, item.get("Target", ""))
            )
            for item in self.xml(listing)
        }
        return {key: relation for key, relation in relations.items() if relation.part in self}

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


# Transitional and strict Office files use the same names in different namespaces, so names are compared without them.
def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def attribute(element: Element | None, name: str) -> str:
    """An attribute in any namespace; "" if it or the element is missing."""
    if element is None:
        return ""
    return next((value for key, value in element.items() if key.endswith("}" + name)), element.get(name, ""))
