"""Models that only llama.cpp runs, with the logits that transformers gives for them. See reference_models.py."""

import json
import tempfile

from tests.support import reference_models
from tests.support.reference_models import convert, made_once, reference, save_logits, smollm2_folder

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}assistant:"
)
GPT2_PROMPT = "The lighthouse keeper counted 1,204 ships, and then he"
_SHAPE = {"vocab_size": 448, "hidden_size": 64, "num_hidden_layers": 2}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
# By kind of cache: transformers' model type and settings.
RANDOM_MODELS = {
    "sliding": (
        "gemma2",
        _SHAPE
        | _ATTENTION
        | {"num_hidden_layers": 6, "intermediate_size": 96, "head_dim": 32, "query_pre_attn_scalar": 32}
        | {"sliding_window": 24, "attn_logit_softcapping": 1e4},
    ),
    "recurrent": ("mamba", _SHAPE | {"state_size": 16}),
    "hybrid": (
        "lfm2",
        _SHAPE
        | _ATTENTION
        | {"vocab_size": 49152, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
        | {"intermediate_size": 96},
    ),
}


def random_model(kind):
    folder = made_once("llama", _make_random_models) / kind
    return reference(folder / "model.gguf", folder)


def gpt2():
    """DistilGPT2's real weights, after a sentence that it continues greedily."""
    folder = made_once("gpt2", _convert_gpt2)
    return reference(folder / "model.gguf", folder)


def smollm2_gguf():
    return made_once("smollm2-gguf", _convert_smollm2) / "model.gguf"


def _convert_gpt2(folder):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
    source = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    tokens = model.generate(**tokenizer(GPT2_PROMPT, return_tensors="pt"), max_new_tokens=16, do_sample=False)
    save_logits(model, tokens[0].tolist(), folder)
    with tempfile.TemporaryDirectory() as saved:  # the published file has old masks, which the converter refuses
        model.save_pretrained(saved)
        tokenizer.save_pretrained(saved)
        convert(saved, folder / "model.gguf", "--outtype", "f16")


def _convert_smollm2(folder):
    convert(smollm2_folder(), folder / "model.gguf", "--outtype", "f16")


def _make_random_models(root):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    pieces = reference_models._train_sentencepiece()
    for seed, (kind, (model_type, settings)) in enumerate(RANDOM_MODELS.items()):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
        for name, parameter in model.named_parameters():
            if not name.endswith(("A_log", "dt_proj.bias")):  # which give the state its long memory
                parameter.data.normal_(float("norm" in name and kind != "sliding"), 0.2)
        source = root / kind / "source"
        model.save_pretrained(source)
        if kind == "hybrid":  # its converter takes only byte-level vocabularies that it knows
            AutoTokenizer.from_pretrained(smollm2_folder()).save_pretrained(source)
            (source / "tokenizer.json").write_bytes((smollm2_folder() / "tokenizer.json").read_bytes())
            saved = json.loads((source / "config.json").read_text())
            (source / "config.json").write_text(json.dumps(saved | {"block_ff_dim": 96, "block_multiple_of": 32}))
        else:
            (source / "tokenizer.model").write_bytes(pieces)
            (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        convert(source, root / kind / "model.gguf", "--outtype", "f32")
        save_logits(model, torch.randint(3, 448, (90,)).tolist(), root / kind)
