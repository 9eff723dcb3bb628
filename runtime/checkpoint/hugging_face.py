"""A model as a Hugging Face folder: config.json, and one safetensors file or several shards."""

import re
from collections.abc import Mapping
from pathlib import Path

from edge_rag.runtime.checkpoint import fp8
from edge_rag.runtime.checkpoint.layout import Checkpoint, fingerprint
from edge_rag.runtime.checkpoint.matching import drop_draft_layers, graph_and_tensors
from edge_rag.runtime.checkpoint.safetensors_header import read_header
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, read_whole, unsupported
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.families import family_of, has_vision, other_architecture
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import EMBEDDING
from edge_rag.runtime.tensors import StoredTensor

# Settings that would change the results, each with the values at which it does not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "dual_chunk_attention_config": (),
    "per_layer_config": (),
}
_OF_THE_WHOLE = ("tie_word_embeddings", "eos_token_id", "quantization_config", "quantization", "compression_config")
_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_IN_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj")


def open_folder(folder: Path) -> Checkpoint:
    config_path = folder / "config.json"
    if not config_path.exists():
        remedy = "Name one of its .gguf files." if any(folder.glob("*.gguf")) else "Give a model's folder or GGUF file."
        raise ModelFault(f"{folder} has no config.json. {remedy}")
    headers = [read_whole(config_path)]
    settings = Settings.parse(config_path, headers[0])
    if with_vision := has_vision(settings.get("model_type", str)):
        settings = _text_part(settings)
    kind = settings.get("model_type", str)
    family = _family(settings, kind)
    filled = Settings(config_path, {**family.model_types[kind], **settings.values})

    files = _weight_files(folder)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        shard, header = read_header(file)
        headers.append(header)
        for name, tensor in shard.items():
            # Old checkpoints carry a copy of what the configuration says, and some have a part that drafts.
            if name.endswith("rotary_emb.inv_freq") or name.startswith(("mtp.", "model.mtp.")):
                continue
            if with_vision and not ("language_model." in name or name.startswith("lm_head.")):
                continue
            name = name.replace("language_model.", "", 1)
            if tensors.setdefault(_gguf_name(name, family.names), tensor) is not tensor:
                raise damaged(file, f"the tensor {quoted(name)} occurs twice")

    tied = filled.get("tie_word_embeddings", bool, False)
    if tied and EMBEDDING not in tensors and "output.weight" in tensors:
        tensors[EMBEDDING] = tensors.pop("output.weight")
    if tied and "output.weight" in tensors and _looks_same(tensors["output.weight"], tensors[EMBEDDING]):
        del tensors["output.weight"]
    config = Config(kind, False, filled, tensors, tied and "output.weight" not in tensors)
    drop_draft_layers(config)
    fp8.apply_scales(tensors, fp8.block_shape(settings))
    graph, tensors = graph_and_tensors(folder, family, config)
    return Checkpoint(_name(folder), "safetensors", files, graph, tensors, fingerprint(files, headers), settings)


def _name(folder: Path) -> str:
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # in the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _text_part(settings: Settings) -> Settings:
    """The settings of the language model within a larger one."""
    kind = settings.get("model_type", str)
    _check_architectures(settings, kind, "ForConditionalGeneration")
    outer = {key: settings.values[key] for key in _OF_THE_WHOLE if key in settings}
    values = {"model_type": f"{kind}_text", **settings.section("text_config").values, **outer, "architectures": None}
    if kind == "mistral3" and "tie_word_embeddings" not in values:
        values["tie_word_embeddings"] = True
    return Settings(settings.path, values)


def _check_architectures(settings: Settings, kind: str, ending: str) -> None:
    for name in settings.get("architectures", list, []):
        if str(name).replace("_", "").lower() != (kind.removesuffix("_text").replace("_", "") + ending).lower():
            raise other_architecture(settings.path, name)


def _family(settings: Settings, kind: str) -> Family:
    family = family_of(settings.path, kind, is_gguf=False)
    _check_architectures(settings, kind, "ForCausalLM")
    scheme = settings.values.get("quantization_config")
    in_mxfp4 = "mxfp4" in family.reads and isinstance(scheme, dict) and scheme.get("quant_method") == "mxfp4"
    for key in "quantization_config", "quantization", "compression_config":
        if key in settings and not (key == "quantization_config" and (in_mxfp4 or fp8.block_shape(settings))):
            feature = f"weights that are already quantized ({key}: {quoted(settings.values[key])})"
            raise unsupported(settings.path, feature, "Use the unquantized model, or a GGUF file.")
    for key, values in _NEUTRAL.items():
        if key not in family.reads:
            settings.expect(key, *values)
    return family


def _weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return (single,)
    if not index.exists():
        raise ModelFault(
            f"{folder} has no {single.name} and no {index.name}. Download the model as safetensors or GGUF; "
            "pickled weights are not loaded."
        )
    shards = Settings.read(index).section("weight_map")
    names = sorted({shards.get(tensor, str) for tensor in shards.values})
    for name in names:
        if not re.fullmatch(r"[\w .+-]{1,200}", name):
            raise damaged(index, f"{quoted(name)} is not the name of a file beside it")
    return tuple(folder / name for name in names)


def _gguf_name(name: str, names: Mapping[str, str]) -> str:
    module, _, part = name.rpartition(".")
    if not (match := _IN_LAYER.fullmatch(name)):
        outer = _OUTER_NAMES.get(module) or (module.startswith("model.") and names.get(module))
        return f"{outer}.{part}" if outer else name
    inner, module = match[2], match[2].rpartition(".")[0]
    if module in names:
        inner = f"{names[module]}.{part}"
    elif expert := _IN_EXPERT.fullmatch(module):
        inner = f"exp.{expert[1]}.ffn_{expert[2]}.{part}"
    return f"blk.{match[1]}.{names.get(match[2], inner)}"


def _looks_same(head: StoredTensor, embedding: StoredTensor) -> bool:
    """Some tied models store the table twice. A head that was trained apart differs in every row, and is kept."""
    if (head.type, head.shape) != (embedding.type, embedding.shape):
        return False
    rows = range(0, head.rows, head.rows // 16 + 1)
    return all(head.read_rows(row, row + 1).tobytes() == embedding.read_rows(row, row + 1).tobytes() for row in rows)
