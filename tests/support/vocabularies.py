"""The real vocabularies and chat templates in llama.cpp's source."""

from functools import cache

from benchmarks import llama_cpp_peer
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer


def models_folder():
    return llama_cpp_peer.source_folder() / "models"


@cache
def real_tokenizer(name):
    return read_gguf_tokenizer(read_header(models_folder() / f"ggml-vocab-{name}.gguf").settings)


def expected_ids(name):
    """Pairs of a text and the ids that the vocabulary's original tokenizer gave for it."""
    texts = (models_folder() / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = (models_folder() / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    return [(text, [int(token) for token in line.split()]) for text, line in zip(texts[:-1], lines, strict=True)]
