"""How the kernels divide their work, by compute capability. Every size of a tile is a power of two.

No choice changes a result by more than rounding. They were chosen by the compiler's output, and not by timing.
"""

from dataclasses import dataclass, replace

FEW_TOKENS = 8  # up to so many, a token's results do not depend on the others
SPLIT_HEADS = 2048  # the most that query heads times their splits may be, which bounds the workspace
UNPACKED_BYTES = 64 << 20  # of float16 weights that are handed to cuBLAS at once


@dataclass(frozen=True)
class Tile:
    tokens: int  # for attention: queries
    rows: int  # of the matrix, or of the cache
    columns: int  # that one step takes; for attention, at most
    warps: int
    stages: int = 1
    registers: int | None = None  # for matvec, where ptxas would save some by making loads wait in turn


@dataclass(frozen=True)
class Tiles:
    matvec: Tile = Tile(4, 16, 2048, 8, registers=128)  # a thread has one block of four rows
    short_product: Tile = Tile(16, 32, 256, 8, 3)  # up to twice its tokens
    product: Tile = Tile(128, 128, 64, 8, 3)
    expert_product: Tile = Tile(64, 64, 64, 4, 3)
    float32_product: Tile = Tile(32, 32, 32, 4, 2)
    unpack: Tile = Tile(1, 16, 256, 4)
    library_tokens: int | None = None  # from so many on, weights are unpacked for cuBLAS
    decode: Tile = Tile(16, 64, 128, 4, 2)
    prefill: Tile = Tile(128, 32, 128, 8, 3)
    wide: Tile = Tile(16, 64, 128, 8, 1)  # attention to values of more than 128, such as latents
    splits: int = 32  # programs that share a head's cached rows in decode
    merge: Tile = Tile(1, 1, 128, 4)
    append: Tile = Tile(1, 8, 0, 4)
    route: Tile = Tile(1, 0, 0, 1)
    scoring: Tile = Tile(32, 32, 128, 4, 2)


INTERPRETER = 0
_SCALAR_ATTENTION = Tile(16, 16, 16, 4)

# A card takes the last entry that is not above its capability.
TABLE = {
    # Its time goes by the number of programs and steps, and hardly by their size.
    INTERPRETER: Tiles(
        matvec=Tile(4, 256, 512, 1),
        short_product=Tile(16, 256, 256, 1),
        product=Tile(128, 256, 256, 1),
        expert_product=Tile(16, 256, 256, 1),
        float32_product=Tile(128, 256, 256, 1),
        unpack=Tile(1, 256, 256, 1),
        decode=Tile(16, 256, 128, 1),
        prefill=Tile(256, 128, 128, 1),
        wide=Tile(64, 128, 128, 1),
        splits=2,
        merge=Tile(128, 1, 512, 1),
        append=Tile(1, 256, 0, 1),
        route=Tile(128, 0, 0, 1),
        scoring=Tile(128, 128, 128, 1),
    ),
    # Triton multiplies tiles without tensor cores here, while cuBLAS uses them.
    75: Tiles(
        short_product=Tile(16, 64, 32, 4),
        product=Tile(64, 64, 32, 8),
        expert_product=Tile(32, 64, 32, 4),
        library_tokens=32,
        decode=_SCALAR_ATTENTION,
        prefill=Tile(32, 32, 16, 8),
        wide=replace(_SCALAR_ATTENTION, warps=8),
        scoring=Tile(32, 32, 16, 4),
    ),
    80: Tiles(library_tokens=1024),
    # Its tensor cores outrun unpacking that is repeated for every tile of tokens.
    90: Tiles(library_tokens=384, prefill=Tile(128, 64, 128, 8, 3)),
    # The consumer cards among these have an Ampere's shared memory.
    100: Tiles(library_tokens=1024),
}


def tiles_for(capability: int) -> Tiles:
    return TABLE[max(least for least in TABLE if least <= capability)]
