"""Asks NVIDIA's driver which cards there are. That takes a moment, where importing torch takes seconds."""

import ctypes
import sys
from dataclasses import dataclass

from edge_rag.runtime.devices import Unavailable

LEAST_CAPABILITY = (7, 5)
LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_NO_DEVICE = 100


@dataclass(frozen=True)
class CardFacts:
    index: int  # among those that CUDA_VISIBLE_DEVICES shows, as torch counts them
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    driver: int


def best_card() -> CardFacts:
    """Of those that are new enough, the one with the most memory."""
    cards = _cards()
    if usable := [card for card in cards if card.capability >= LEAST_CAPABILITY]:
        return max(usable, key=lambda card: card.memory_bytes)
    if not cards:
        raise Unavailable("NVIDIA's driver found no GPU. Check CUDA_VISIBLE_DEVICES, or use --device cpu.")
    major, minor = cards[0].capability
    raise Unavailable(
        f"The {cards[0].name} has compute capability {major}.{minor}, and the kernels need 7.5. Use --device cpu."
    )


def _cards() -> list[CardFacts]:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise Unavailable("There is no NVIDIA driver. Install one, or use --device cpu.") from error

    def check(status: int) -> None:
        if status:
            raise Unavailable(f"NVIDIA's driver gave error {status}. Check it with nvidia-smi, or use --device cpu.")

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        check(getattr(library, function)(ctypes.byref(value), *arguments))
        return value.value

    if (status := library.cuInit(0)) == _NO_DEVICE:
        return []
    check(status)
    cards = []
    for index in range(number("cuDeviceGetCount")):
        device, name, memory = number("cuDeviceGet", index), ctypes.create_string_buffer(256), ctypes.c_size_t()
        check(library.cuDeviceGetName(name, len(name), device))
        check(library.cuDeviceTotalMem_v2(ctypes.byref(memory), device))
        capability = number("cuDeviceGetAttribute", _MAJOR, device), number("cuDeviceGetAttribute", _MINOR, device)
        label = name.value.decode(errors="replace")
        cards.append(CardFacts(index, label, capability, memory.value, number("cuDriverGetVersion")))
    return cards
