"""Moves arrays to wherever the kernels run."""

import importlib

import numpy as np
import torch

from edge_rag.kernels_cpu import _engine
from tests.kernels_cpu.harness import LEVELS, random_rows


class Kernels:
    """Its attributes are the modules of runtime/backends/cuda/kernels."""

    def __init__(self, device):
        self.device = device
        self.machine = _engine.Machine(LEVELS[0], 1)

    def __getattr__(self, name):
        return importlib.import_module(f"edge_rag.runtime.backends.cuda.kernels.{name}")

    def put(self, array):
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def rows(self, array):
        """As float32, in the midst of NaNs, which spoil whatever reads them and show whatever overwrites them."""
        whole = self.put(np.pad(np.asarray(array, np.float32), ((1, 1), (16, 16)), constant_values=np.nan))
        return whole[1:-1, 16:-16]

    def blank(self, count, width):
        return self.rows(np.full((count, width), np.nan))

    def get(self, rows):
        """What `rows` or `blank` gave, whose surroundings must be as they were."""
        whole = rows._base.cpu().numpy().copy()
        inner = whole[1:-1, 16:-16].copy()
        whole[1:-1, 16:-16] = np.nan
        assert np.isnan(whole).all(), "a kernel wrote outside its output"
        return inner

    def workspace(self, size=1 << 21):
        """All NaNs, as floats of either size."""
        return self.put(np.full(size, 0xFF, np.uint8))

    def packed(self, kind, source, columns):
        packed = np.empty(_engine.packed_bytes(kind, len(source), columns), np.uint8)
        self.machine.pack(kind, kind, columns, source, packed)
        return packed

    def matrix(self, rng, kind, rows, columns):
        """A random one, and its values according to the gguf package."""
        source, values = random_rows(rng, kind, rows, columns)
        return self.formats.Matrix(kind, rows, columns, self.put(self.packed(kind, source, columns))), values
