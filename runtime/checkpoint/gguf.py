"""A model in GGUF: one file, or the parts of a split one."""

import re
from pathlib import Path

import numpy as np

from edge_rag.runtime.checkpoint.gguf_header import Header, TensorEntry, read_header
from edge_rag.runtime.checkpoint.layout import Checkpoint, check_extents, fingerprint
from edge_rag.runtime.checkpoint.matching import drop_draft_layers, graph_and_tensors
from edge_rag.runtime.checkpoint.ollama import standardized
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.families import family_of
from edge_rag.runtime.families.config import Config
from edge_rag.runtime.graph import EMBEDDING
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor

_TYPES = {kind.gguf_id: kind for kind in TENSOR_TYPES.values()}
# Only so that a refusal can name them.
_OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}

# Settings that would change the results, each with the values at which it does not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "pooling_type": (0,),
    "hidden_activation": ("silu",),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "expert_count": (0,),
}
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


def open_gguf(path: Path) -> Checkpoint:
    name, headers = read_parts(path)
    shapes = {entry.name: entry.shape for header in headers for entry in header.tensors}
    settings, names = standardized(headers[0].settings, shapes)
    architecture = settings.get("general.architecture", str)
    family, prefix = family_of(path, architecture, is_gguf=True), f"{architecture}."
    settings.expect("general.type", "model")
    for key, values in _NEUTRAL.items():
        if key not in family.reads:
            settings.expect(prefix + key, *values)
    own = {key.removeprefix(prefix): value for key, value in settings.values.items() if key.startswith(prefix)}
    for key in "feed_forward_length", "attention.head_count", "attention.head_count_kv":
        if isinstance(own.get(key), np.ndarray) and key not in family.reads:
            raise unsupported(settings.path, f"a different {key} for each layer")

    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        part = {names[each.name]: _stored(header.settings.path, each) for each in header.tensors if each.name in names}
        check_extents(header.settings.path, part.values())
        tensors |= part
    listed = sum(len(header.tensors) for header in headers)
    if (len(shapes), len(tensors)) != (listed, len(names)) or settings.get(
        "split.tensors.count", int, listed
    ) != listed:
        raise damaged(path, "a tensor is missing or occurs twice")
    if EMBEDDING not in tensors:
        raise damaged(path, f"the tensor {EMBEDDING} is missing")

    config = Config(architecture, True, Settings(settings.path, own), tensors, "output.weight" not in tensors)
    drop_draft_layers(config)
    files = tuple(header.settings.path for header in headers)
    identity = fingerprint(files, (header.data for header in headers))
    return Checkpoint(name, "gguf", files, *graph_and_tensors(path, family, config), identity, settings)


def read_parts(path: Path) -> tuple[str, list[Header]]:
    given = read_header(path)
    count = given.settings.get("split.count", int, 1)
    if count <= 1:
        return path.stem, [given]
    match = _PART.fullmatch(path.name)
    if not match:
        raise ModelFault(
            f"{path} is one of {count} parts. Keep them in one folder, named as NAME-00001-of-{count:05}.gguf is."
        )
    headers = []
    for index in range(count):
        part = path.with_name(f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}")
        header = given if part == path else read_header(part)
        if (header.settings.get("split.no", int), header.settings.get("split.count", int)) != (index, count):
            raise damaged(part, f"it is not part {index + 1} of {count}")
        headers.append(header)
    return match[1], headers


def _stored(path: Path, entry: TensorEntry) -> StoredTensor:
    if entry.type_id not in _TYPES:
        name = _OTHER_TYPES.get(entry.type_id, f"number {entry.type_id}")
        raise unsupported(path, f"the tensor type {name}", "Choose a Q4_K_M, Q5_K_M or Q8_0 file of this model.")
    kind = _TYPES[entry.type_id]
    if 0 in entry.shape or entry.shape[-1] % kind.block_values:
        raise damaged(path, f"the {kind.name} tensor {quoted(entry.name)} cannot have the shape {entry.shape}")
    return StoredTensor(path, entry.offset, kind, entry.shape)
