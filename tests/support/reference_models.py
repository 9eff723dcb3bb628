"""Models with the logits that transformers gives for them.

Each random model is saved by transformers and then converted by llama.cpp's converter. That takes a while, so the
results are kept outside the repository, under a name that changes with this file and with either oracle's version.
"""

import hashlib
import io
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks.peers import llama_cpp_peer
from tests.support.small_gguf import TRAINING_TEXT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_QUESTION = "Tell me a long story about a lighthouse keeper who counted 1,204 ships."
GREEDY_TOKENS = 64

_SHAPE = {
    "vocab_size": 448,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
_YARN = {"rope_type": "yarn", **_STRETCHED}
_TUNED_YARN = {"attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, **_YARN}
_SMALL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GRANITE_FACTORS = {"embedding_multiplier": 6.0, "attention_multiplier": 0.11, "residual_multiplier": 0.4}
GRANITE_FACTORS |= {"logits_scaling": 3.0}

# By name: transformers' model type, the type of the stored weights, and what differs from _SHAPE.
RANDOM_MODELS = {
    "llama": ("llama", "f32", {"num_key_value_heads": 4}),
    "llama-3-rope": ("llama", "bf16", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama-linear-rope": ("llama", "f16", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}),
    "mistral": ("mistral", "bf16", {"sliding_window": 96, "head_dim": 48, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", "f32", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen2-yarn": ("qwen2", "bf16", {"rope_parameters": _YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "bf16", {"head_dim": 64, "tie_word_embeddings": True}),
    "qwen3-tuned-yarn": ("qwen3", "f32", {"head_dim": 16, "rope_parameters": _TUNED_YARN}),
    "smollm3": ("smollm3", "f32", _SMALL_IDS | {"num_hidden_layers": 5}),
    "smollm3-tuned": ("smollm3", "f32", _SMALL_IDS | {"no_rope_layers": [0, 1]}),
    "granite": ("granite", "bf16", GRANITE_FACTORS | {"tie_word_embeddings": True}),
}
# A Hugging Face folder, one in shards, a GGUF file, and the second part of a split one.
FORMS = {
    "safetensors": "whole",
    "sharded": "sharded",
    "gguf": "model.gguf",
    "split": "split/model-00002-of-00003.gguf",
}


@dataclass(frozen=True)
class Reference:
    path: Path
    tokens: list[int]
    logits: np.ndarray  # after each token


def random_model(name, form):
    folder = made_once("random", _make_random_models) / name
    return reference(folder / FORMS[form], folder)


@cache
def smollm2_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def smollm2():
    """A chat's prompt followed by GREEDY_TOKENS tokens of transformers' greedy answer."""
    return reference(smollm2_folder(), made_once("smollm2", _run_smollm2))


def smollm2_vocabulary():
    """The converter's GGUF of SmolLM2's tokenizer, with no weights."""
    return made_once("smollm2", _run_smollm2) / "vocabulary.gguf"


def reference(path, folder):
    with np.load(folder / "expected.npz") as expected:
        return Reference(path, expected["tokens"].tolist(), expected["logits"])


@cache
def made_once(name, make):
    """`make` runs in a process of its own, since the converter brings its own copy of the gguf package."""
    sources = "".join(Path(file).read_text() for file in (__file__, make.__code__.co_filename))
    recipe = sources + TRAINING_TEXT + version("transformers") + llama_cpp_peer.VERSION
    folder = llama_cpp_peer.cache_folder() / f"references-{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    with FileLock(f"{folder}.lock"):  # tests run in several processes
        if not folder.exists():
            source = llama_cpp_peer.source_folder()
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                made = Path(scratch) / "made"
                made.mkdir()
                # Our `tests` is imported first, since llama.cpp's tree has a package of that name too.
                program = (
                    "import sys, pathlib, tests.support; sys.path[:0] = sys.argv[2:]; "
                    f"from {make.__module__} import {make.__name__} as make; make(pathlib.Path(sys.argv[1]))"
                )
                command = [sys.executable, "-c", program, made, source / "gguf-py", source]
                done = subprocess.run(
                    command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
                )
                assert done.returncode == 0, done.stderr[-4000:]
                made.rename(folder)
    return folder


def convert(folder, output, *options):
    output.parent.mkdir(exist_ok=True)
    script = str(llama_cpp_peer.source_folder() / "convert_hf_to_gguf.py")
    sys.argv = [script, str(folder), "--outfile", str(output), *options]
    runpy.run_path(script)["main"]()


def save_logits(model, tokens, folder):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)


def _run_smollm2(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = smollm2_folder()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    messages = [{"role": "user", "content": SMOLLM2_QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=GREEDY_TOKENS, do_sample=False)[0].tolist()
    assert len(tokens) == prompt["input_ids"].shape[1] + GREEDY_TOKENS
    save_logits(model, tokens, folder)
    convert(source, folder / "vocabulary.gguf", "--vocab-only")


def _train_sentencepiece():
    import sentencepiece

    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_TEXT.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=_SHAPE["vocab_size"],
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    return trained.getvalue()


def _make_random_models(root):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer

    pieces = _train_sentencepiece()
    (root / "tokenizer.model").write_bytes(pieces)
    tokenizer = LlamaTokenizer.from_pretrained(root, add_bos_token=True)
    for seed, (name, (model_type, precision, settings)) in enumerate(RANDOM_MODELS.items()):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SHAPE | settings))
        # The usual start (norms of one, biases of zero, faint attention) would hide most mistakes.
        for parameter_name, parameter in model.named_parameters():
            parameter.data.normal_(*(1.0, 0.2) if "norm" in parameter_name else (0.0, 0.1))
        model.to({"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[precision])

        folder = root / name
        for form, shard_size in ("whole", "1GB"), ("sharded", "200KB"):
            model.save_pretrained(folder / form, max_shard_size=shard_size)
            tokenizer.save_pretrained(folder / form)
            (folder / form / "tokenizer.model").write_bytes(pieces)
        convert(folder / "whole", folder / "model.gguf", "--outtype", precision)
        third = str(len(model.state_dict()) // 3 + 1)
        convert(folder / "sharded", folder / "split/model.gguf", "--outtype", precision, "--split-max-tensors", third)

        saved = AutoModelForCausalLM.from_pretrained(folder / "whole", dtype=torch.float32)
        save_logits(saved, torch.randint(_SHAPE["vocab_size"], (90,)).tolist(), folder)
