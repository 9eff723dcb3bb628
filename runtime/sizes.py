"""Numbers of bytes, as people write and read them."""

import re

from edge_rag.runtime.errors import InputFault

_PREFIXES = "KMGT"


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as "2GB" (powers of 1,000) or "512 MiB" (powers of 1,024)."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I)?)?B?", str(size).strip().upper())
    if match:
        number, prefix, binary = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
        if count > 0:
            return count
    raise InputFault(f"{size!r} is not a size. Write it like 4GB or 800MB.")


def format_size(count: float) -> str:
    unit = "bytes"
    for prefix in _PREFIXES:
        if count < 999.5:
            break
        count, unit = count / 1000, f"{prefix}B"
    return f"{count:.1f} {unit}" if count < 9.95 and unit != "bytes" else f"{count:.0f} {unit}"
