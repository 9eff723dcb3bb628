"""Fuzz targets: GGUF files and Hugging Face folders. Whatever is accepted must then load and generate."""

import json
import math
import shutil
import struct
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edge_rag import EdgeRagError, Model, paths
from tests.fuzz.inputs import joined, parts

WIDTH, VOCABULARY = 32, 96
TOKENS = ["<unk>", "<s>", "</s>", "ab", "▁", *map(chr, range(33, 124))]
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
_SQUARE, _VECTOR, _STACK = [WIDTH, WIDTH], [WIDTH], [4, WIDTH, WIDTH]


@cache
def _weights():
    return np.random.default_rng(0).normal(0, 0.2, 1 << 16).astype("<f2").tobytes()


def generate(path, **options):
    with Model(path, threads=1, head="dense", kv_store=False, offline=True, with_library=False, **options) as model:
        return model.generate("ab c", max_tokens=2).text


def _string(text):
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _value(value):
    """Its GGUF type, and its bytes."""
    if isinstance(value, list):
        items = [_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 8, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, _string(value)
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}[type(value)]
    return kind, struct.pack(f"<{code}", value)


def gguf_header(settings, tensors):
    """A tensor is its shape in NumPy's order, then its type. Each is given the room that it would take in F16."""
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)), 0
    for key, value in settings.items():
        kind, data = _value(value)
        header += _string(key) + struct.pack("<I", kind) + data
    for name, (*shape, kind) in tensors.items():
        header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        offset += -(-2 * math.prod(shape) // 32) * 32
    return header


def write_gguf(path, header):
    path.write_bytes(header + bytes(-len(header) % 32) + _weights())
    return path


def described(architecture="llama"):
    """The settings and the tensors of a model of one layer."""
    own = {"block_count": 1, "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    own |= {"attention.head_count": 2, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    own |= {"rope.freq_base": 1e4, "rope.dimension_count": 16, "nextn_predict_layers": 0, "attention.sliding_window": 0}
    words = {"model": "llama", "tokens": TOKENS, "token_type": [2, 3, 3] + [1] * 93, "scores": [0.0] * VOCABULARY}
    words |= {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_bos_token": True}
    layer = dict.fromkeys(("attn_norm", "ffn_norm"), _VECTOR) | {"attn_output": _SQUARE}
    others = {"token_embd.weight": [VOCABULARY, WIDTH], "output_norm.weight": _VECTOR}
    if architecture == "llama":
        layer |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"), _SQUARE)
    else:
        words |= {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}
        own |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
        own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
        own |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}
        layer |= {"ffn_gate_inp": [4, WIDTH]} | {f"ffn_{name}_exps": _STACK for name in ("gate", "up", "down")}
    if architecture == "qwen3moe":
        layer |= {"attn_qkv": [3 * WIDTH, WIDTH], "attn_q_norm": [16], "attn_k_norm": [16]}
    if architecture == "deepseek2":
        own |= {"attention.key_length": 32, "attention.value_length": 16, "attention.kv_lora_rank": 32}
        own |= {"expert_group_count": 2, "expert_group_used_count": 1, "expert_weights_scale": 2.5}
        own |= {"expert_gating_func": 2, "expert_shared_count": 0, "rope.scaling.yarn_log_multiplier": 0.1}
        layer |= {"attn_q": [64, WIDTH], "attn_kv_a_mqa": [48, WIDTH], "attn_kv_a_norm": [32], "attn_kv_b": [64, 32]}
        others["blk.0.exp_probs_b.bias"] = [4]
    settings = {"general.architecture": architecture, "general.alignment": 32, "split.count": 1}
    settings |= {"tokenizer.chat_template": TEMPLATE} | {f"{architecture}.{key}": value for key, value in own.items()}
    settings |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    shapes = others | {f"blk.0.{name}.weight": shape for name, shape in layer.items()}
    return settings, {name: [*shape, 1] for name, shape in shapes.items()}


class Gguf:
    """The parts are settings and tensors, from which a well-formed header is made; or else the header's own bytes."""

    faults = EdgeRagError

    def __init__(self, folder):
        self._path = folder / "model.gguf"
        descriptions = [described(name) for name in ("llama", "qwen3moe", "deepseek2")]
        self.seeds = [*(joined(*each) for each in descriptions), *(gguf_header(*each) for each in descriptions[:2])]

    def run(self, data):
        if data.startswith(b"{"):
            try:
                data = gguf_header(*map(json.loads, parts(data, 2)))
            except Exception:  # GGUF cannot spell it
                return False
        return generate(write_gguf(self._path, data), pack=False)


def _folder_parts(model_type):
    config = {"model_type": model_type, "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "eos_token_id": [2]}
    stretch = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
    layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), _VECTOR)
    layer |= {f"self_attn.{name}_proj": _SQUARE for name in "qkvo"}
    if model_type == "llama":
        config["rope_scaling"] = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **stretch}
        layer |= {f"mlp.{name}_proj": _SQUARE for name in ("gate", "up", "down")}
    else:
        config["rope_parameters"] = {"rope_type": "yarn", "attention_factor": 1.2, "beta_fast": 8.0, **stretch}
        config |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": WIDTH, "mlp_only_layers": []}
        layer |= {"self_attn.q_norm": [16], "self_attn.k_norm": [16], "mlp.gate": [2, WIDTH]}
        layer |= {f"mlp.experts.{at}.{name}_proj": _SQUARE for at in range(2) for name in ("gate", "up", "down")}
    shapes = {"model.embed_tokens": [VOCABULARY, WIDTH], "model.norm": _VECTOR}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in (shapes | {f"model.layers.0.{name}": shape for name, shape in layer.items()}).items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    added = {"2": {"content": "</s>", "special": True, "lstrip": False}}
    words = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    return header, config, words | {"added_tokens_decoder": added}


class Safetensors:
    """The parts are the safetensors header, config.json and tokenizer_config.json."""

    faults = EdgeRagError

    def __init__(self, folder):
        self._folder = folder / "model"
        self._folder.mkdir()
        tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(TOKENS)}, [("a", "b")]))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.save(str(self._folder / "tokenizer.json"))
        self.seeds = [joined(*_folder_parts(name)) for name in ("llama", "qwen3_moe")]

    def run(self, data):
        header, config, words = parts(data, 3)
        (self._folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + _weights())
        (self._folder / "config.json").write_bytes(config)
        (self._folder / "tokenizer_config.json").write_bytes(words)
        shutil.rmtree(paths.packed_folder(), ignore_errors=True)
        return generate(self._folder)
