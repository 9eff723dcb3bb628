"""What a library records of its embedder: enough to make codes, and to tell it from any other."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from sqlite3 import Connection
from typing import Self

import numpy as np

from edge_rag.index.database import set_setting, setting
from edge_rag.index.errors import Damage, EmbedderMismatch, decoding, expect
from edge_rag.index.quantizer import Floats, Quantizer, code_bits
from edge_rag.index.records import Embedder

# Part of the stored format. They have nothing in common, so the mean of their vectors is what all vectors share.
_SAMPLES = (
    "The tenant must give two months' notice before leaving the flat.",
    "Simmer the lentils until soft, then stir in lemon and cumin.",
    "Insulin lowers blood glucose by moving it into muscle cells.",
    "def parse(line): return line.strip().split(',')",
    "The empire collapsed after a long civil war in the third century.",
    "Revenue rose 4% in the quarter, while margins narrowed.",
    "She scored twice in the final, and the crowd sang all night.",
    "A neutron star spins hundreds of times each second.",
    "Thanks for your message; could we meet on Thursday instead?",
    "Tighten the bolts to 35 Nm and refit the cover.",
    "The river floods the valley every spring when the snow melts.",
    "His second novel is a quiet study of grief and memory.",
)
# One model gives 0.99 in int8 against float, and more from one CPU to another. Two models give under 0.9.
_SAME_MODEL = 0.97
# In a new library, whatever its embedder can read: a prompt on a small machine has room for only a few such chunks.
_MOST_CHUNK_TOKENS = 254


def _to_bytes(vector: Floats) -> bytes:
    return bytes(np.rint(vector * (127 / np.abs(vector).max())).astype(np.int8))


def _to_unit(stored: bytes) -> Floats:
    vector = np.frombuffer(stored, np.int8).astype(np.float32)
    return vector / np.linalg.norm(vector)


@dataclass(frozen=True)
class Space:
    """An embedder is known by what it does, not by its name: `witness` is its vector for the first sample.

    `window` is the most tokens in a chunk.
    """

    name: str
    window: int
    english_only: bool
    axis: bytes
    witness: bytes

    @classmethod
    def of(cls, embedder: Embedder) -> Self:
        vectors = np.array([embedder.embed_passage(sample) for sample in _SAMPLES])
        axis, witness = _to_bytes(vectors.mean(axis=0)), _to_bytes(vectors[0])
        return cls(embedder.name, min(embedder.window, _MOST_CHUNK_TOKENS), embedder.english_only, axis, witness)

    @classmethod
    def read(cls, db: Connection) -> Self | None:
        if (stored := setting(db, "embedder")) is None:
            return None
        with decoding(what := "the record of its embedder"):
            fields = json.loads(stored)
            space = cls(**fields | {name: bytes.fromhex(fields[name]) for name in ("axis", "witness")})
        expect(what, (space.name, space.window, space.english_only), str, range(1, 1 << 31), bool)
        if not (len(space.axis) == len(space.witness) and any(space.axis) and any(space.witness)):
            raise Damage(what)
        return space

    def write(self, db: Connection) -> None:
        set_setting(db, "embedder", json.dumps(asdict(self), default=bytes.hex))

    def verify(self, embedder: Embedder) -> None:
        vector = embedder.embed_passage(_SAMPLES[0])
        if (
            len(vector) != len(self.witness)
            or embedder.window < self.window
            or vector @ _to_unit(self.witness) < _SAME_MODEL
        ):
            raise EmbedderMismatch(
                f"This library was made with the embedder {self.name}, and {embedder.name} gives other vectors. "
                f"Use the first, or change over with `edge-rag reindex --embedder {embedder.name}`."
            )

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(_to_unit(self.axis))

    @property
    def code_bytes(self) -> int:
        return code_bits(len(self.axis)) // 8 + 2

    def hash(self, reading: str) -> int:
        """Names the code of a text in this space."""
        digest = hashlib.blake2b(self.axis + reading.encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)
