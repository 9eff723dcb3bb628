import os
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edge_rag.runtime.checkpoint import gguf_header, open_checkpoint
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from tests.support.reference_models import random_model
from tests.support.small_gguf import Q4_K, random_blocks, write_small_qwen3


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_small_qwen3(tmp_path_factory.mktemp("sound") / "small.gguf")


def contents(tensor):
    return tensor.read_rows(0, tensor.rows).tobytes()


def test_tensors_are_where_the_gguf_package_finds_them(sound):
    checkpoint = open_checkpoint(sound)
    assert (checkpoint.name, checkpoint.format, checkpoint.files) == ("small", "gguf", (sound,))
    assert {name: (t.type.name, t.shape, contents(t)) for name, t in checkpoint.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for t in gguf.GGUFReader(sound).tensors
    }


def test_fused_attention_is_three_ranges_of_rows(tmp_path):
    weights, _ = random_blocks(np.random.default_rng(1), 512, 256, Q4_K)
    bias = np.arange(512, dtype=np.float32)
    changes = {}
    for layer in 0, 1:
        changes |= {f"blk.{layer}.attn_{letter}.weight": None for letter in "qkv"}
        changes |= {f"blk.{layer}.attn_qkv.weight": (weights, Q4_K), f"blk.{layer}.attn_qkv.bias": bias}
    checkpoint = open_checkpoint(write_small_qwen3(tmp_path / "fused.gguf", tensors=changes))
    for letter, rows in ("q", slice(256)), ("k", slice(256, 384)), ("v", slice(384, 512)):
        assert contents(checkpoint.tensors[f"blk.1.attn_{letter}.weight"]) == weights[rows].tobytes()
        assert contents(checkpoint.tensors[f"blk.1.attn_{letter}.bias"]) == bias[rows].tobytes()


def test_a_sliding_window_bounds_the_context(tmp_path):
    path = write_small_qwen3(tmp_path / "m.gguf", metadata={"qwen3.attention.sliding_window": 100})
    assert open_checkpoint(path).graph.max_context == 100


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2'"),
        ({"general.architecture": "\x1b[2J"}, r"'\\x1b\[2J'"),
        ({"general.type": "adapter"}, "adapter"),
        ({"qwen3.expert_count": 8}, "expert_count"),
        ({"qwen3.attention.causal": False}, "causal"),
        ({"qwen3.attention.scale": 0.5}, "attention.scale"),
        ({"qwen3.attention.value_length": 32}, "value_length"),
        ({"qwen3.attention.head_count": [4, 2]}, "head_count for each layer"),
        ({"qwen3.rope.dimension_count": 32}, "rope.dimension_count"),
        ({"qwen3.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen3.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"qwen3.rope.dimension_sections": [1, 2]}, "dimension_sections"),
        ({"qwen3.rope.freq_base": float("nan")}, "freq_base"),
        ({"qwen3.block_count": None}, "'block_count' is missing"),
        ({"qwen3.block_count": 2**31 - 1}, "the tensors of layer 2 are missing"),
        ({"qwen3.block_count": 1}, "the tensor 'blk.1."),
        ({"qwen3.feed_forward_length": 256}, r"ffn_gate.weight has the shape \(512, 256\)"),
        ({"qwen3.attention.head_count_kv": 3}, "cannot share 3 KV heads"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer 'bert'"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre-tokenizer 'unheard-of'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1 entries"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "eos_token_id"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, metadata, named):
    with pytest.raises(ModelFault, match=named):
        load_tokenizer(open_checkpoint(write_small_qwen3(tmp_path / "m.gguf", metadata=metadata)))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"blk.0.ffn_up.bias": np.zeros(512, np.float32)}, "blk.0.ffn_up.bias"),
        ({"blk.1.attn_k_norm.weight": None}, "blk.1.attn_k_norm.weight is missing"),
        ({"output.weight": (np.zeros((640, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}, "type IQ2_XXS"),
        ({"rope_freqs.weight": np.zeros(32, np.float32)}, "rope_freqs.weight holds impossible"),
        ({"token_embd.weight": np.zeros((300, 256), np.float16)}, "tokenizer has 640 tokens"),
    ],
)
def test_tensors_are_refused_by_name(tmp_path, tensors, named):
    with pytest.raises(ModelFault, match=named):
        load_tokenizer(open_checkpoint(write_small_qwen3(tmp_path / "m.gguf", tensors=tensors)))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "not a GGUF file"),
        (b"%PDF-1.7" * 20, "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "GGUF version 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims"),
    ],
)
def test_foreign_files(tmp_path, content, named):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(tmp_path / "m.gguf")


def test_paths_that_are_no_model(tmp_path, sound):
    with pytest.raises(ModelFault, match="does not exist"):
        open_checkpoint(tmp_path / "absent.gguf")
    with pytest.raises(ModelFault, match=r"Name one of its \.gguf files"):
        open_checkpoint(sound.parent)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.gguf")
        with pytest.raises(ModelFault, match="not a regular file"):
            open_checkpoint(tmp_path / "pipe.gguf")


def test_split_files_open_from_any_part_and_need_them_all(tmp_path):
    parts = sorted(shutil.copytree(random_model("qwen3", "split").path.parent, tmp_path / "split").iterdir())
    assert [open_checkpoint(part).files for part in parts] == [tuple(parts)] * 3
    assert len({open_checkpoint(part).fingerprint for part in parts}) == 1
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ModelFault, match="not part 3 of 3"):
        open_checkpoint(parts[0])
    parts[2].unlink()
    with pytest.raises(ModelFault, match=r"00003-of-00003\.gguf does not exist"):
        open_checkpoint(parts[0])
    with pytest.raises(ModelFault, match="one of 3 parts"):
        open_checkpoint(parts[0].rename(tmp_path / "renamed.gguf"))


def test_the_fingerprint_follows_the_file(tmp_path):
    path = write_small_qwen3(tmp_path / "m.gguf")
    before, status = open_checkpoint(path).fingerprint, path.stat()
    assert open_checkpoint(path).fingerprint == before
    os.utime(write_small_qwen3(path, seed=1), ns=(0, status.st_mtime_ns + 10**9))
    assert open_checkpoint(path).fingerprint != before
    os.utime(write_small_qwen3(path, context=512), ns=(0, status.st_mtime_ns))
    assert open_checkpoint(path).fingerprint != before


@given(kept=st.integers(4, 20_000) | st.integers(-100_000, -1))
@example(kept=-1)
def test_any_truncation_is_reported(tmp_path, sound, kept):
    (tmp_path / "m.gguf").write_bytes(sound.read_bytes()[:kept])
    with pytest.raises(ModelFault, match="truncated"):
        open_checkpoint(tmp_path / "m.gguf")


DAMAGE = st.binary(min_size=1, max_size=2) | st.sampled_from(
    [struct.pack("<Q", value) for value in (0, 1, 2**20, 2**31, 2**40, 2**63, 2**64 - 1)] + [b"\0" * 4, b"\xff" * 4]
)


@settings(max_examples=300)
@given(random=st.randoms(use_true_random=True), damages=st.lists(DAMAGE, min_size=1, max_size=2))
def test_a_damaged_header_is_refused_or_usable(tmp_path, sound, random, damages):
    data, header = bytearray(sound.read_bytes()), read_header(sound).data
    for damage in damages:
        # Aim at the settings and at the table of tensors as often as at the vocabulary between them.
        start = random.randrange(*random.choice([(800,), (len(header),), (len(header) - 2000, len(header))]))
        data[start : start + len(damage)] = damage
    (tmp_path / "m.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        checkpoint = open_checkpoint(tmp_path / "m.gguf")
        tokenizer = load_tokenizer(checkpoint)
        tokenizer.decode(range(checkpoint.graph.vocabulary))
        tokens = ChatTemplate(tokenizer).encode([Message("user", "Is the rent due? 図")])
    except ModelFault as fault:
        assert "m.gguf" in str(fault)
        assert str(fault).isprintable()
    else:
        assert all(0 <= token < checkpoint.graph.vocabulary for token in tokens)
        assert sum(len(contents(tensor)) for tensor in checkpoint.tensors.values()) < len(data)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 32 << 20


LOOKALIKES = st.sampled_from([b"", b"\0", b"a" + b"\0" * 7, b"\0" * 9, b"\xff", b"x" * 256, b"y" * 700, b"\x01"])


@given(strings=st.lists(st.binary(max_size=12) | LOOKALIKES, max_size=40), repeats=st.integers(1, 12))
def test_lists_of_strings_are_read_whatever_they_hold(tmp_path, monkeypatch, strings, repeats):
    def encoded(string):
        return struct.pack("<Q", len(string)) + string

    monkeypatch.setattr(gguf_header, "_PIECE", 300)
    strings = strings * repeats
    listed = encoded(b"list") + struct.pack("<IIQ", 9, 8, len(strings)) + b"".join(map(encoded, strings))
    after = encoded(b"after") + struct.pack("<I", 8) + encoded(b"it")
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + listed + after)
    values = read_header(tmp_path / "m.gguf").settings.values
    assert (values["list"].to_list(), values["after"]) == (strings, "it")
