import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.text import TextStream, load_tokenizer
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer
from tests.support.reference_models import random_model, smollm2_folder, smollm2_vocabulary
from tests.support.small_gguf import write_small_qwen3
from tests.support.vocabularies import TEXTS, VOCABULARIES, expected_ids, real_tokenizer


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_are_those_that_llama_cpp_expects(name):
    tokenizer, cases = real_tokenizer(name), expected_ids(name)
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.fixture(scope="module")
def smollm2_tokenizers():
    oracle = tokenizers.Tokenizer.from_file(str(smollm2_folder() / "tokenizer.json"))
    from_gguf = read_gguf_tokenizer(read_header(smollm2_vocabulary()).settings)
    return oracle, load_tokenizer(open_checkpoint(smollm2_folder())), from_gguf


@given(text=TEXTS)
@example(text="=" * 5000 + "a" * 5000)
def test_smollm2_from_either_format_is_its_own_tokenizer(smollm2_tokenizers, text):
    oracle, *ours = smollm2_tokenizers
    prompt = f"<|im_start|>{text}<|im_end|> {text}"
    for tokenizer in ours:
        assert tokenizer.encode(text) == oracle.encode(text).ids
        assert tokenizer.encode_raw(prompt) == oracle.encode(prompt).ids
        assert tokenizer.decode(oracle.encode(prompt).ids) == oracle.decode(oracle.encode(prompt).ids)


@pytest.fixture(scope="module")
def sentencepiece_folder():
    return random_model("mistral", "safetensors").path


@given(text=TEXTS)
def test_sentencepiece_from_gguf_is_sentencepiece(sentencepiece_folder, text):
    oracle = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    tokenizer = load_tokenizer(open_checkpoint(random_model("mistral", "gguf").path))
    assert tokenizer.encode(text) == oracle.encode(text)
    assert tokenizer.encode_raw(text) == oracle.encode(text, add_bos=True)


SPACE_RULES = {
    "first": {},
    "always": {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}},
    "normalizer": {
        "pre_tokenizer": None,
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
    },
}


@pytest.mark.parametrize("rule", SPACE_RULES)
@pytest.mark.parametrize("strips", [False, True])
def test_sentencepiece_from_json_puts_spaces_where_the_package_does(sentencepiece_folder, tmp_path, rule, strips):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    described = json.loads((folder / "tokenizer.json").read_bytes()) | SPACE_RULES[rule]
    described["added_tokens"][2] |= {"lstrip": strips, "rstrip": strips}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(open_checkpoint(folder))
    for text in "the rent", " the  rent ☃\n", "is due </s> the rent</s>the day", "</s>the rent</s> </s>":
        assert tokenizer.encode_raw(text) == oracle.encode(text).ids
    assert tokenizer.decode(tokenizer.encode("the  rent ☃\n")) == "the  rent ☃\n"


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gemma-4"])
@given(text=TEXTS)
def test_streaming_gives_the_text_back_in_whole_characters(name, text):
    tokenizer = real_tokenizer(name)
    stream, so_far = TextStream(tokenizer), ""
    for token in tokenizer.encode(text):
        so_far += stream.push(token)
        assert text.startswith(so_far)
    assert (so_far, stream.finish()) == (text, "")


def test_a_continuation_keeps_its_first_space_and_an_answer_does_not():
    tokenizer = real_tokenizer("llama-spm")
    bos, hello, world = tokenizer.encode_raw("Hello world")
    assert TextStream(tokenizer, after=hello).push(world) == " world"
    assert TextStream(tokenizer, after=bos).push(world) == "world"


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gemma-4"])
def test_text_that_spells_a_reserved_token_stays_text(name):
    tokenizer = real_tokenizer(name)
    reserved = {token.id for token in tokenizer.reserved}
    assert reserved >= tokenizer.stop_tokens
    for token in tokenizer.reserved:
        ids = tokenizer.encode(f"a{token.text}b")
        assert not reserved.intersection(ids)
        assert tokenizer.decode(ids) == f"a{token.text}b"
        assert token.id in tokenizer.encode_raw(f"a{token.text}b")


def test_merges_cannot_make_a_special_token(sentencepiece_folder, tmp_path):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "▁the"}))
    tokenizer = load_tokenizer(open_checkpoint(folder))
    assert len(tokenizer.stop_tokens) == 2
    assert not tokenizer.stop_tokens.intersection(tokenizer.encode("is the rent"))
    assert tokenizer.decode(tokenizer.encode("is the rent")) == "is the rent"


@pytest.mark.parametrize(
    ("name", "stops", "prefix"),
    [
        ("llama-spm", {2}, [1]),
        ("llama-bpe", {128001, 128009}, [128000]),
        ("qwen2", {151643, 151645}, []),
        ("phi-3", {2, 32000, 32007}, [1]),
        ("qwen35", {151643, 151645}, []),
        ("gemma-4", {1, 50, 106}, [2]),
    ],
)
def test_stop_tokens_and_bos(name, stops, prefix):
    tokenizer = real_tokenizer(name)
    assert tokenizer.stop_tokens == stops
    assert tokenizer.encode_raw("") == tokenizer.encode_raw(tokenizer.named_tokens["bos_token"] * len(prefix)) == prefix


def test_a_folder_stops_on_every_token_that_its_files_name(sentencepiece_folder, tmp_path):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert load_tokenizer(open_checkpoint(folder)).stop_tokens == {2, 7, 9}


def test_gemmas_runs_of_spaces_tags_of_html_and_token_beyond_its_weights(sentencepiece_folder, tmp_path):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    described = json.loads((folder / "tokenizer.json").read_bytes())
    pieces = described["model"]["vocab"]
    for old, new in ("<0x01>", "▁▁"), ("<0x02>", "<eos>"):
        pieces[new] = pieces.pop(old)
    described["model"]["merges"].insert(0, ["▁", "▁"])
    plain = described["added_tokens"][2] | {"special": False}
    described["added_tokens"][2:] = [plain | {"id": pieces[text], "content": text} for text in ("</s>", "▁▁", "<eos>")]
    described["added_tokens"].append(plain | {"id": 448, "content": "<image_soft_token>", "special": True})
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    (folder / "generation_config.json").write_text('{"suppress_tokens": [9, 7, 448]}')
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))

    tokenizer, text = load_tokenizer(open_checkpoint(folder)), "the    rent"
    tokens = tokenizer.encode(text)
    assert (
        tokens
        == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    )
    assert pieces["▁▁"] in tokens and tokenizer.decode(tokens) == text
    assert (tokenizer.stop_tokens, tokenizer.suppressed) == ({pieces["<eos>"]}, [7, 9])


def test_padding_and_half_a_surrogate_pair(tmp_path, smollm2_tokenizers):
    small = load_tokenizer(open_checkpoint(write_small_qwen3(tmp_path / "m.gguf")))
    assert small.decode([639, 640, 10**6]) == ""
    for tokenizer in small, *smollm2_tokenizers[1:]:
        assert tokenizer.decode(tokenizer.encode("a\udcffb")) == "a\ufffdb"
