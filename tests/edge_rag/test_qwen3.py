"""The default model as it is published, but for its weights: its settings, tokens, template and mix of types."""

import numpy as np
import pytest

from edge_rag import Model
from edge_rag.runtime import Prompt
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.text import Message
from tests.support.small_gguf import LAYERS, Q4_K, Q6_K, WIDTH, random_blocks, write_small_qwen3
from tests.support.vocabularies import models_folder

ORDINARY, VOCABULARY, HEADS, HEAD_SIZE = 151643, 151936, 4, 128  # as in Qwen3-4B, the heads are wider than the model
END, START, STOP, THINK, THOUGHT = 151643, 151644, 151645, 151667, 151668
CONTROL = {END: "<|endoftext|>", START: "<|im_start|>", STOP: "<|im_end|>"}
USER_DEFINED = {151657: "<tool_call>", 151665: "<tool_response>", THINK: "<think>", THOUGHT: "</think>"}
SYSTEM, USER, ASSISTANT, LINE, TWO_LINES, HELLO = 8948, 872, 77091, 198, 271, 9707


def write_qwen3(path, reply):
    """Its layers add nothing, and its own head leads from each token of `reply` to the next."""
    qwen2, random = read_header(models_folder() / "ggml-vocab-qwen2.gguf").settings.values, np.random.default_rng(0)
    tokens, merges = (list(map(bytes.decode, qwen2[f"tokenizer.ggml.{key}"].to_list())) for key in ("tokens", "merges"))
    added = range(ORDINARY, VOCABULARY)
    metadata = {
        "general.type": "model",
        "general.finetune": "Instruct-awq",
        "qwen3.attention.key_length": HEAD_SIZE,
        "qwen3.attention.value_length": HEAD_SIZE,
        "qwen3.attention.head_count_kv": HEADS // 4,
        "tokenizer.ggml.tokens": tokens[:ORDINARY] + [(CONTROL | USER_DEFINED).get(n, f"[PAD{n}]") for n in added],
        "tokenizer.ggml.token_type": [1] * ORDINARY
        + [3 if n in CONTROL else 4 if n in USER_DEFINED else 5 for n in added],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": END,
        "tokenizer.ggml.padding_token_id": END,
        "tokenizer.ggml.eos_token_id": STOP,
        "tokenizer.chat_template": (models_folder() / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text("utf-8"),
    }
    embedding, head = (random_blocks(random, VOCABULARY, WIDTH, Q6_K) for _ in range(2))
    head[0][reply[1:]] = embedding[0][reply[:-1]]
    tensors = {"token_embd.weight": embedding, "output.weight": head}
    for layer in range(LAYERS):
        for name in "attn_q_norm", "attn_k_norm":
            tensors[f"blk.{layer}.{name}.weight"] = np.ones(HEAD_SIZE, np.float32)
        tensors[f"blk.{layer}.attn_q.weight"] = random_blocks(random, HEADS * HEAD_SIZE, WIDTH, Q4_K)
        tensors[f"blk.{layer}.attn_output.weight"] = np.zeros((WIDTH, HEADS * HEAD_SIZE), np.float16)
        tensors[f"blk.{layer}.ffn_norm.weight"] = np.zeros(WIDTH, np.float32)
    return write_small_qwen3(path, context=40960, metadata=metadata, tensors=tensors)


@pytest.mark.slow
def test_a_file_like_the_published_ones_is_found_prompted_and_stopped(mock_hub, tmp_path):
    hmm, done = 80022, 17453  # "Hmm" and "Done"
    file = write_qwen3(tmp_path / "model.gguf", [LINE, THINK, hmm, THOUGHT, TWO_LINES, done, STOP])
    offered = {f"Qwen3-4B-{kind}.gguf": b"" for kind in ("Q5_0", "Q5_K_M", "Q6_K", "Q8_0")}
    mock_hub.repositories["Qwen/Qwen3-4B-GGUF"] = offered | {"params": b"", "Qwen3-4B-Q4_K_M.gguf": file.read_bytes()}
    turn = [HELLO, STOP, LINE]
    prompt = [START, SYSTEM, LINE, *turn, START, USER, LINE, *turn, START, ASSISTANT, LINE]

    for think, closed, reasoning in (False, [THINK, TWO_LINES, THOUGHT, TWO_LINES], ""), (True, [], "Hmm"):
        with Model("Qwen/Qwen3-4B-GGUF:Q4_K_M", think=think, threads=1) as model:
            assert (
                model.session.prompter.encode(Prompt([Message("system", "Hello"), Message("user", "Hello")]))
                == prompt + closed
            )
            assert model.session.loaded.tokenizer.stop_tokens == {END, STOP}
            assert (model.context, model.session.longest_context) == (4096, 40960)
            reply = model.generate("Hello", max_tokens=10)
            assert (reply.reasoning, reply.text, reply.stop_reason) == (reasoning, "Done", "stop")
