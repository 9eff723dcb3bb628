"""Text fit to store."""

import re
import unicodedata

from edge_rag.index.records import valid_unicode

# Terminal colours, control codes, soft hyphens and byte-order marks.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*[mK]|[\x00-\x08\x0e-\x1f\x7f\xad\ufeff\ufffe\uffff]")
# NULs and ASCII's own separators part words. Elsewhere they are padding.
_SEPARATORS = re.compile("[\x00\x1c-\x1f](?<=[^\\s\x00].)[\x00\x1c-\x1f]*+(?=[^\\s\x1a])")


def clean(text: str) -> str:
    """In NFC and without control codes, with its lines where they were."""
    if text.isascii() and text.isprintable():
        return text
    text = _SEPARATORS.sub(" ", text.replace("\r\n", "\n"))
    text = _INVISIBLE.sub("", text).replace("\r", " ").replace("\f", " ").replace("\v", " ")
    return text if text.isascii() else unicodedata.normalize("NFC", valid_unicode(text))
