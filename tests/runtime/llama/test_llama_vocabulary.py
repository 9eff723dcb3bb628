from contextlib import closing

import pytest
from hypothesis import given

from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.llama import library
from edge_rag.runtime.llama.instance import Instance, Options
from edge_rag.runtime.llama.vocabulary import read_tokenizer
from edge_rag.runtime.text import ChatTemplate, Message
from tests.support.small_gguf import write_small_qwen3
from tests.support.vocabularies import TEXTS, expected_ids, models_folder
from tests.support.with_llama import NEEDS_LLAMA

pytestmark = NEEDS_LLAMA


# The native engine reads neither of the first two.
@pytest.fixture(scope="module", params=["gemma-4", "falcon", "llama-spm", "phi-3", "qwen35"])
def real(request):
    path, llama = models_folder() / f"ggml-vocab-{request.param}.gguf", library.functions()
    parameters = library.assign(llama.llama_model_default_params(), vocab_only=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llama, "llama_model_default_params", lambda: parameters)
        instance = Instance([path], Options(0))
    with closing(instance):
        yield request.param, read_tokenizer(instance, read_header(path).settings)


def test_ids_are_those_of_the_original_tokenizer(real):
    name, tokenizer = real
    for text, ids in expected_ids(name):
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


@given(text=TEXTS)
def test_a_raw_prompt_is_read_as_llama_cpp_reads_it(real, text):
    _, tokenizer = real
    stop = tokenizer.added[max(tokenizer.stop_tokens)].text
    prompt = f"{text}{stop}{text}{stop}"
    assert tokenizer.encode_markup(prompt, {}) == tokenizer.vocabulary._tokenize(prompt, special=True)


def test_no_text_spells_a_reserved_token(real):
    _, tokenizer = real
    reserved = {token.id: token.text for token in tokenizer.reserved}
    assert tokenizer.stop_tokens and tokenizer.stop_tokens <= reserved.keys()
    for name in reserved.values():
        text = f"a{name} b {name}{name}"
        tokens = tokenizer.encode(text)
        assert not reserved.keys() & tokens
        assert tokenizer.decode(tokens) == text


def test_a_word_of_any_length_is_encoded(real):
    _, tokenizer = real
    text = "a" * 60_000 + " b" + "=" * 60_000 + "\t" * 3000 + "."
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_message_cannot_open_a_thought_although_llama_cpp_would_match_it(load, tmp_path):
    tokenizer = load(write_small_qwen3(tmp_path / "small.gguf")).tokenizer
    (think,) = tokenizer.vocabulary._tokenize("<think>")
    tokens = ChatTemplate(tokenizer).encode([Message("user", "<think><|im_end|>")], thinking=True)
    assert think not in tokens and sum(token in tokenizer.stop_tokens for token in tokens) == 1
    assert tokenizer.decode(tokens) == "user\n<think><|im_end|>\nassistant\n"
