"""How vocabularies write bytes as printable text."""

import re

# Byte-level BPE: a printable byte is its own Latin-1 character, and the others take U+0100 onwards in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
BYTE_CHARACTERS = [chr(0x100 + _OTHERS.index(byte)) if byte in _OTHERS else chr(byte) for byte in range(256)]
_BYTES = {character: bytes([byte]) for byte, character in enumerate(BYTE_CHARACTERS)}

# SentencePiece: a space is this, and a byte that no piece covers is written <0x0A>.
SPACE = "▁"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


def byte_level_bytes(token: str) -> bytes:
    return b"".join(_BYTES.get(character) or character.encode() for character in token)


def sentencepiece_bytes(token: str) -> bytes:
    match = _BYTE_PIECE.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace(SPACE, " ").encode()
