"""The output head on the card: the checkpoint's own, or a compressed one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.kernels import products
from edge_rag.runtime.backends.cuda.kernels.formats import Matrix
from edge_rag.runtime.backends.cuda.scratch import Scratch
from edge_rag.runtime.graph import Floats
from edge_rag.runtime.head.factors import RANK, Factors, padded_width, part_bytes


@dataclass(frozen=True)
class DenseHead:
    matrix: Matrix

    def logits(self, states: Tensor, output: Floats, scratch: Scratch) -> None:
        """Of states that have had the final norm."""
        products.linear(states, [self.matrix], [logits := scratch.array(*output.shape)], scratch.workspace)
        scratch.card.download(logits, output)


class ArcHead:
    def __init__(self, card: Card, factors: Factors) -> None:
        vocabulary, width = factors.vocabulary, factors.width
        card.upload(memory := card.allocate(factors.memory.nbytes), factors.memory)
        panels, projection, scales = torch.split(memory, part_bytes(vocabulary, width))
        self._panels = Matrix("ARC", vocabulary, padded_width(width) + RANK, panels)
        self._projection = Matrix("F16", RANK, width, projection)
        self._scales = scales.view(torch.float32)

    def logits(self, states: Tensor, output: Floats, scratch: Scratch) -> None:
        logits = scratch.array(*output.shape)
        products.arc_logits(states, self._panels, self._projection, self._scales, logits, scratch.workspace)
        scratch.card.download(logits, output)
