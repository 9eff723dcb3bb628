"""What a GGUF file's header says of a model of any architecture, without llama.cpp."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from edge_rag.runtime.checkpoint.gguf import read_parts
from edge_rag.runtime.checkpoint.layout import fingerprint
from edge_rag.runtime.checkpoint.settings import Settings, quoted, truncated
from edge_rag.runtime.errors import ModelFault

_LAYER = re.compile(r"blk\.(\d{1,9})\.")


@dataclass(frozen=True)
class ModelFile:
    name: str
    files: tuple[Path, ...]
    fingerprint: str
    settings: Settings
    longest_context: int
    tensor_bytes: dict[str, int]

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def layers(self) -> int:
        return len(self.offloaded_bytes()) - 1

    @property
    def weight_bytes(self) -> int:
        return sum(self.tensor_bytes.values())

    @property
    def shared_head_bytes(self) -> int:
        """Of the input table if it is the output head too. llama.cpp may hold it twice."""
        return 0 if "output.weight" in self.tensor_bytes else self.tensor_bytes.get("token_embd.weight", 0)

    def offloaded_bytes(self) -> list[int]:
        """The output head's and then each layer's from the last, which is the order in which they go to a GPU."""
        layers: dict[int, int] = {}
        for name, size in self.tensor_bytes.items():
            if layer := _LAYER.match(name):
                layers[int(layer[1])] = layers.get(int(layer[1]), 0) + size
        head = self.tensor_bytes.get("output.weight", self.shared_head_bytes)
        return [head, *(layers[index] for index in sorted(layers, reverse=True))]


def open_model_file(path: Path) -> ModelFile:
    """Refuses what no engine could chat with, so that nobody compiles llama.cpp for it."""
    name, headers = read_parts(path.absolute())
    settings = headers[0].settings
    architecture = settings.get("general.architecture", str, "")
    if what := _other_purpose(settings, architecture):
        raise not_for_chat(path, what)

    sizes: dict[str, int] = {}
    for header in headers:  # by where the next one starts, since a type may be newer than this program
        tensors, end = sorted(header.tensors, key=lambda entry: entry.offset), header.settings.path.stat().st_size
        if tensors and tensors[-1].offset >= end:
            raise truncated(header.settings.path)
        extents = pairwise([*(entry.offset for entry in tensors), end])
        sizes |= {entry.name: stop - start for entry, (start, stop) in zip(tensors, extents, strict=True)}
    if not sizes:
        raise not_for_chat(path, "a vocabulary with no weights")
    files = tuple(header.settings.path for header in headers)
    identity = fingerprint(files, (header.data for header in headers))
    # An architecture that llama.cpp lacks may have no such key, and should be refused for what it is.
    return ModelFile(name, files, identity, settings, settings.count(f"{architecture}.context_length", 2048), sizes)


def not_for_chat(path: Path, what: str) -> ModelFault:
    return ModelFault(f"{path} is {what}, so it cannot write answers. Choose an Instruct or chat model.")


def _other_purpose(settings: Settings, architecture: str) -> str:
    kind = settings.get("general.type", str, "model")
    if architecture == "clip" or kind in ("mmproj", "clip-vision"):
        return "the part of a model that reads images or sound"
    if kind != "model":
        return f"a file of the type {quoted(kind)} and not a whole model"
    if settings.get(f"{architecture}.pooling_type", int, 0) > 0:
        return "a model for embedding or reranking"
    if not settings.get(f"{architecture}.attention.causal", bool, True):
        return "an encoder or a diffusion model"
    if settings.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        return "a model with no vocabulary"
    return ""
