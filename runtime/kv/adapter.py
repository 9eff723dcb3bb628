"""RestoreKV adapters, in the published layout: a PEFT LoRA folder, with `restore_embeddings.safetensors`.

One that edge-rag trained also has `restore.json`, which says for which scores and budgets it helps.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.layout import fingerprint
from edge_rag.runtime.checkpoint.safetensors_header import read_header
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.graph import Graph, layer_group
from edge_rag.runtime.tensors import StoredTensor

Floats = NDArray[np.float32]

VERSION = 1
SHIPPED = Path(__file__).parent / "adapters"
CONFIG, WEIGHTS, EMBEDDINGS = "adapter_config.json", "adapter_model.safetensors", "restore_embeddings.safetensors"
ADAPTER_FILES = (EMBEDDINGS, WEIGHTS, CONFIG)  # in the order to fetch them: the last makes it whole
NOTES = "restore.json"
PUBLISHED_MOST_KEPT = 0.2  # the paper reports gains up to here
MOST_TOKENS = 64
# PEFT's names for the matrices of a layer, and ours.
MODULES = {
    "self_attn.q_proj": "attn_q.weight",
    "self_attn.k_proj": "attn_k.weight",
    "self_attn.v_proj": "attn_v.weight",
    "self_attn.o_proj": "attn_output.weight",
    "mlp.gate_proj": "ffn_gate.weight",
    "mlp.up_proj": "ffn_up.weight",
    "mlp.down_proj": "ffn_down.weight",
}
_TENSOR = re.compile(r".*\blayers\.(\d+)\.(\w+\.\w+)\.lora_([AB])(?:\.\w+)?\.weight")
_PLUS = re.compile(r"_plus(/snapshots/[^/]+)?$")
_QUANTIZATION = re.compile(r"(\.gguf|[-._](gguf|I?Q\d\w*|B?F16|F32|\d{5}-of-\d{5}))+$", re.IGNORECASE)


class Adapter:
    """Its matrices are read as each is needed, so a large one takes no lasting memory."""

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.folder = folder
        self._graph = checkpoint.graph
        settings, notes = Settings.read(folder / CONFIG), Settings.read(folder / NOTES, optional=True)
        if notes.count("version", VERSION) > VERSION:
            raise ModelFault(f"{folder} was trained by a newer edge-rag. Upgrade, or train it again.")
        self.most_kept = notes.get("most_kept", float, PUBLISHED_MOST_KEPT)
        self.scorers = notes.get("scorers", list, ["kvzip+" if _PLUS.search(folder.as_posix()) else "kvzip"])
        if any(settings.values.get(option) for option in ("use_dora", "rank_pattern", "alpha_pattern")):
            raise ModelFault(f"{folder} is not plain LoRA of one rank. Use another adapter.")
        rank = settings.count("r")
        self._scale = settings.positive("lora_alpha") / (rank**0.5 if settings.values.get("use_rslora") else rank)

        self._pairs: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in read_header(folder / WEIGHTS)[0].items():
            if not (match := _TENSOR.fullmatch(name)) or match[2] not in MODULES:
                raise damaged(folder / WEIGHTS, f"{quoted(name)} is not a LoRA matrix of a layer")
            self._pairs.setdefault(f"{layer_group(int(match[1]))}.{MODULES[match[2]]}", {})[match[3]] = tensor
        embeddings = read_header(folder / EMBEDDINGS)[0].get("restore_embeddings")
        if not embeddings or embeddings.rows > MOST_TOKENS:
            raise damaged(folder / EMBEDDINGS, f"it must hold 1 to {MOST_TOKENS} restore_embeddings")
        self.embeddings = _floats(embeddings)
        if self.embeddings.shape[1] != self._graph.width or not self._fits(checkpoint, rank):
            raise ModelFault(f"The adapter in {folder} does not fit {checkpoint.name}. Delete it, or train it again.")
        self.digest = fingerprint([folder / CONFIG, folder / WEIGHTS, folder / EMBEDDINGS], [])

    def helps(self, scorer: str, kept: float) -> bool:
        return scorer in self.scorers and kept <= self.most_kept

    def change(self, name: str, inputs: Floats) -> Floats | None:
        """What the adapter adds to the product of the model's matrix `name` with some rows."""
        if not (pair := self._pairs.get(name)):
            return None
        added = np.float32(self._scale) * (inputs @ _floats(pair["A"]).T @ _floats(pair["B"]).T)
        return added[:, output_order(self._graph, name, added.shape[1])]

    def _fits(self, checkpoint: Checkpoint, rank: int) -> bool:
        return all(
            name in checkpoint.tensors
            and {half: tensor.shape for half, tensor in pair.items()}
            == {"A": (rank, checkpoint.tensors[name].shape[1]), "B": (checkpoint.tensors[name].shape[0], rank)}
            for name, pair in self._pairs.items()
        )


def output_order(graph: Graph, name: str, outputs: int) -> NDArray[np.intp]:
    """For each output of the model's matrix, the adapter's: GGUF's llama reorders each head of q and k."""
    order = np.arange(outputs)
    if any(rope.neighbours for rope in graph.ropes) and name.endswith(("attn_q.weight", "attn_k.weight")):
        return order.reshape(-1, 2, graph.kv.key_size // 2).transpose(0, 2, 1).ravel()
    return order


def model_name(name: str) -> str:
    """The name without a quantization, which an adapter does not depend on."""
    return _QUANTIZATION.sub("", name)


def folder_name(checkpoint: Checkpoint) -> str:
    return f"RestoreKV-{model_name(checkpoint.name)}"


def folders_for(checkpoint: Checkpoint, parents: Iterable[Path]) -> list[Path]:
    """The adapters for a model in each of `parents`, and then the one that comes with edge-rag."""
    names = {folder_name(checkpoint).lower() + variant for variant in ("", "_plus")}
    children = (child for parent in (*parents, SHIPPED) if parent.is_dir() for child in sorted(parent.iterdir()))
    return [child for child in children if child.name.lower() in names and (child / CONFIG).exists()]


def save(
    folder: Path,
    embeddings: Floats,
    pairs: Mapping[str, tuple[Floats, Floats]],
    alpha: float,
    notes: Mapping[str, object],
) -> None:
    """`pairs` has A and B under the names of the model's matrices. The configuration, written last, makes it whole."""
    from safetensors.numpy import save_file

    modules, tensors = {ours: theirs for theirs, ours in MODULES.items()}, {}
    for name, pair in pairs.items():
        _, layer, matrix = name.split(".", 2)
        for half, values in zip("AB", pair, strict=True):
            tensors[f"base_model.model.model.layers.{layer}.{modules[matrix]}.lora_{half}.weight"] = values
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": notes["model"],
        "r": len(next(iter(tensors.values()))),
        "lora_alpha": alpha,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).unlink(missing_ok=True)
    save_file({name: values.astype(np.float16) for name, values in tensors.items()}, folder / WEIGHTS)
    save_file({"restore_embeddings": embeddings}, folder / EMBEDDINGS)
    (folder / NOTES).write_text(json.dumps({"version": VERSION, **notes}, indent=1) + "\n", "utf-8")
    (folder / CONFIG).write_text(json.dumps(settings, indent=1) + "\n", "utf-8")


def _floats(tensor: StoredTensor) -> Floats:
    if not np.isfinite(values := tensor.floats()).all():
        raise damaged(tensor.path, "it holds values that are not numbers")
    return values
