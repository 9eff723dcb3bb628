"""A small GGUF model with random weights, made in a moment with no download."""

import json
from functools import cache

import gguf
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TRAINING_TEXT = """\
The tenant may end the lease by giving three months of notice in writing. During probation the notice period is two
weeks. Rent is due on the first day of each month, and the deposit is returned within thirty days of leaving.
Answer the question from the passages, and say so if they do not hold the answer. Which model formats can it load?
You are a helpful assistant. The user asks, the system retrieves, and the sources are listed with file and page.
A lighthouse keeper counted 1,204 ships in 1987; storms closed the harbour for nineteen nights that winter.
Über die Brücke fährt ein Zug. Le café ouvre à sept heures. 図書館は九時に開きます。
"""

CHAT_TEMPLATE = """\
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED_TOKENS = ["<think>", "</think>"]
VOCABULARY, WIDTH, FEED_FORWARD, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 640, 256, 512, 2, 4, 2, 64

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def write_small_qwen3(path, seed=0, context=8192, metadata=None, tensors=None, layers=LAYERS):
    """Qwen3's shape with Q4_K_M's mix of types, a byte-level vocabulary and a ChatML template.

    `metadata` and `tensors` replace or add entries by name, and None removes one. A tensor is an array, or raw blocks
    with their type.
    """
    metadata = settings(context) | {"qwen3.block_count": layers} | (metadata or {})
    return write(path, metadata, _tensors(np.random.default_rng(seed), layers) | (tensors or {}))


def write(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind)
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(random, rows, columns, kind):
    """Any bytes make a valid K-quant block if its F16 scales are sound. These give weights of about 0.05."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = random.integers(0, 256, (rows * columns // 256, size), dtype=np.uint8)
    if kind == Q4_K:  # the scale of the scales, and that of the minimums, come first
        blocks[:, :4] = np.array([2e-4, 7.5 * 2e-4], "<f2").view(np.uint8)
    else:
        blocks[:, -2:] = np.array([4e-5], "<f2").view(np.uint8)
    return blocks.reshape(rows, -1), kind


def _tensors(random, layers):
    def norm(size):
        return random.uniform(0.8, 1.2, size).astype(np.float32)

    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    tensors = {"token_embd.weight": random_blocks(random, VOCABULARY, WIDTH, Q6_K), "output_norm.weight": norm(WIDTH)}
    for layer in range(layers):
        sensitive = Q6_K if layer % 2 == 0 else Q4_K
        tensors |= {
            f"blk.{layer}.{name}.weight": tensor
            for name, tensor in {
                "attn_norm": norm(WIDTH),
                "attn_q": random_blocks(random, queries, WIDTH, Q4_K),
                "attn_k": random_blocks(random, keys, WIDTH, Q4_K),
                "attn_v": random_blocks(random, keys, WIDTH, sensitive),
                "attn_q_norm": norm(HEAD_SIZE),
                "attn_k_norm": norm(HEAD_SIZE),
                "attn_output": random_blocks(random, WIDTH, queries, Q4_K),
                "ffn_norm": norm(WIDTH),
                "ffn_gate": random_blocks(random, FEED_FORWARD, WIDTH, Q4_K),
                "ffn_up": random_blocks(random, FEED_FORWARD, WIDTH, Q4_K),
                "ffn_down": random_blocks(random, WIDTH, FEED_FORWARD, sensitive),
            }.items()
        }
    return tensors


@cache
def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def settings(context):
    ordinary, merges = _byte_pairs()
    tokens = [*ordinary, *CONTROL_TOKENS, *USER_DEFINED_TOKENS]
    types = [1] * len(ordinary) + [3] * len(CONTROL_TOKENS) + [4] * len(USER_DEFINED_TOKENS)
    padding = range(len(tokens), VOCABULARY)
    return {
        "general.architecture": "qwen3",
        "general.name": "Small Random Qwen3",
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M),
        "general.quantization_version": 2,
        "qwen3.context_length": context,
        "qwen3.embedding_length": WIDTH,
        "qwen3.feed_forward_length": FEED_FORWARD,
        "qwen3.attention.head_count": HEADS,
        "qwen3.attention.head_count_kv": KV_HEADS,
        "qwen3.attention.key_length": HEAD_SIZE,
        "qwen3.attention.value_length": HEAD_SIZE,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 1e6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{token}]" for token in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
