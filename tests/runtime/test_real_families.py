"""SmolLM3 and Granite with their real weights: as safetensors against transformers, and as GGUF against llama.cpp.

It downloads 9 GB, and takes 8 GB of memory. `pytest -s` shows the errors.
"""

import re
import subprocess
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from benchmarks.engine.runners import peer_engines
from benchmarks.peers import llama_cpp_peer
from benchmarks.peers.llama_cpp_binding import import_llama_cpp
from benchmarks.shared.models import checkpoint_folder, model_file
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from tests.support.small_gguf import TRAINING_TEXT
from tests.support.vocabularies import expected_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]),
]

SYSTEM, QUESTION, ANSWER = "Be brief.", "How may the tenant end the lease?", "By giving 3 months of notice in writing."
CONVERSATIONS = [
    [Message("user", QUESTION)],
    [Message("system", SYSTEM), Message("user", QUESTION)],
    [Message("user", QUESTION), Message("assistant", ANSWER), Message("user", "Und während der Probezeit? 図書館")],
]
TOKENS = 96
MOST_ERROR = 0.005  # the standard deviation of a token's errors, over that of its logits


def texts():
    return [TRAINING_TEXT, *(text for text, _ in expected_ids("llama-bpe"))]


def tokens_and_our_logits(path, folder, routers=None):
    """`routers` gets each layer's router's logits, for every pass."""
    checkpoint = open_checkpoint(path)
    tokenizer = load_tokenizer(checkpoint)
    tokens = tokenizer.encode(TRAINING_TEXT)[:TOKENS]
    with closing(load_engine(checkpoint, folder, context=TOKENS, quantize="none", pack=False)) as engine:
        if routers is not None and (experts := engine.backend.experts):

            def noting(layer, states, inputs, router_logits, pause, add=experts.add):
                routers.setdefault(layer, []).append(router_logits.copy())
                add(layer, states, inputs, router_logits, pause)

            experts.add = noting
        logits = np.vstack([engine.extend(tokens[:-4], TOKENS - 4), *(engine.extend([each]) for each in tokens[-4:])])
    for pack in folder.glob("*.pack"):
        pack.unlink()
    return tokens, logits


def errors_of(ours, theirs):
    errors = (ours - theirs).std(axis=1) / theirs.std(axis=1)
    agreed = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(f"Median error {np.median(errors):.5f}, largest {errors.max():.5f}; the same best token for {agreed:.1%}")
    assert agreed > 0.95
    return errors


def test_logits_are_those_of_transformers(name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    def as_ours(our_logits, router, inputs, outputs):
        """Our 16-bit cache tips a few near ties between experts. Only those are decided our way."""
        logits, _, theirs = outputs
        chosen = torch.tensor(np.vstack(our_logits)).topk(router.top_k).indices
        gaps.extend((logits.gather(1, theirs).sort().values - logits.gather(1, chosen).sort().values).sum(1).tolist())
        return logits, logits.gather(1, chosen).softmax(1), chosen

    routers, gaps = {}, [0]
    tokens, ours = tokens_and_our_logits(checkpoint_folder(name), tmp_path, routers)
    model = AutoModelForCausalLM.from_pretrained(checkpoint_folder(name), dtype=torch.bfloat16)
    # It computes in float32, but holds only one layer in that type at a time.
    for module in model.model.embed_tokens, model.model.norm, model.lm_head:
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.to("meta") and None)
    for index, logits in routers.items():
        model.model.layers[index].block_sparse_moe.router.register_forward_hook(partial(as_ours, logits))
    with torch.no_grad():
        errors = errors_of(ours, model(torch.tensor([tokens])).logits[0].numpy())
    print(f"{np.count_nonzero(gaps)} of {len(gaps) - 1} choices of experts differed, by at most {max(gaps):.4f}")
    assert errors.max() < MOST_ERROR and max(gaps) < 0.01


def test_logits_are_those_of_llama_cpp(name, tmp_path):
    tokens, ours = tokens_and_our_logits(model_file("F16", name), tmp_path)
    with peer_engines(model_file("F16", name), 256, 2, ["llama.cpp"]) as peers:
        errors = errors_of(ours, peers["llama.cpp"].extend(tokens, TOKENS))
    # Here near ties between experts cannot be decided alike, and each upsets its token.
    assert np.median(errors) < MOST_ERROR and np.quantile(errors, 0.9 if "granite" in name else 1) < 10 * MOST_ERROR


def test_ids_and_prompts_are_those_of_transformers(name):
    from transformers import AutoTokenizer

    ours = load_tokenizer(open_checkpoint(checkpoint_folder(name)))
    theirs = AutoTokenizer.from_pretrained(checkpoint_folder(name))
    for text in texts():
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), text
    for thinking in False, True:
        for messages in CONVERSATIONS:
            plain = [{"role": each.role, "content": each.content} for each in messages]
            expected = theirs.apply_chat_template(plain, add_generation_prompt=True, enable_thinking=thinking)
            assert ChatTemplate(ours).encode(messages, thinking) == expected["input_ids"]


def test_ids_and_prompts_are_those_of_llama_cpp(name):
    path = model_file("F16", name)
    ours = load_tokenizer(open_checkpoint(path))
    with closing(import_llama_cpp().Llama(str(path), vocab_only=True, verbose=False)) as theirs:
        for text in texts():
            assert ours.encode(text) == theirs.tokenize(text.encode(), add_bos=False), text
    command = [llama_cpp_peer.tools_folder() / "llama-completion", "-m", path, "-sys", SYSTEM, "-p", QUESTION]
    command += ["--jinja", "-cnv", "-st", "-n", "0", "-c", "512", "--verbose-prompt", "--no-warmup"]
    log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stderr
    expected = list(map(int, re.findall(r" (\d+) -> '", log)))
    assert ChatTemplate(ours).encode(CONVERSATIONS[1], thinking=True) == expected  # which is its default
