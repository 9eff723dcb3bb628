"""The real vocabularies and chat templates in llama.cpp's source."""

from functools import cache

from hypothesis import strategies as st

from benchmarks.peers import llama_cpp_peer
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer
from tests.support.small_gguf import TRAINING_TEXT

VOCABULARIES = ["llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gpt-2", "mpt", "refact", "starcoder"]
VOCABULARIES += ["command-r", "deepseek-coder", "deepseek-llm", "gemma-4"]

FRAGMENTS = st.sampled_from(
    [*TRAINING_TEXT.split(), " ", " ", "  ", "\n", "\r\n", "\t", "'S", "'ll", "12345", "👩‍🚀", "ไทย"]
)
# SentencePiece cannot tell "▁" from a space.
TEXTS = st.lists(FRAGMENTS | st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=4)).map("".join)


def models_folder():
    return llama_cpp_peer.source_folder() / "models"


@cache
def real_tokenizer(name):
    return read_gguf_tokenizer(read_header(models_folder() / f"ggml-vocab-{name}.gguf").settings)


def expected_ids(name):
    """Pairs of a text and the ids that the vocabulary's original tokenizer gave for it."""
    texts = (models_folder() / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = (models_folder() / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    del texts[len(lines) :]  # most of the files end with a separator
    return [(text, [int(token) for token in line.split()]) for text, line in zip(texts, lines, strict=True)]
