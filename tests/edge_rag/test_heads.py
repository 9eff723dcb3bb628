"""How a model comes by its compressed head, keeps it, and does without."""

import json
import os
import random
import shutil
import stat
import sys

import numpy as np
import pytest

import edge_rag
from edge_rag import Model, paths
from edge_rag.runtime.head import check, fit, fitter, gathering
from tests.support.app_fixtures import REAL_MODEL
from tests.support.small_gguf import Q4_K, TRAINING_TEXT, WIDTH, random_blocks, write_small_qwen3

VOCABULARY = 8192  # enough rows for the compressed head to be the smaller


def write_model(path, seed=0, **tensors):
    """Its logits are as peaked as a real model's."""
    embedding = np.random.default_rng(seed).normal(0, 0.2, (VOCABULARY, WIDTH)).astype(np.float16)
    return write_small_qwen3(path, tensors={"token_embd.weight": embedding, **tensors})


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "wide.gguf")


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    """A random head has none of the structure that the real limit counts on."""
    monkeypatch.setattr(check, "MOST_DIVERGENCE", 0.1)


def load(path, events=None, **options):
    return Model(path, threads=1, progress=None if events is None else events.append, **options)


def head_of(path, events=None, **options):
    with load(path, events, **options) as model:
        return model.head, model.head_reason


def stored(suffix):
    return list(paths.packed_folder().glob(f"*.{suffix}"))


def notices(events):
    return " ".join(event.message for event in events if event.stage == "notice")


def fitted(events):
    return any("Compressing" in event.message for event in events)


def prompt(seed, words=750):
    return " ".join(random.Random(seed).choices(TRAINING_TEXT.split(), k=words))


def read_enough(path, **options):
    for seed in range(1, 4):
        with load(path, **options) as model:
            model.generate(prompt(seed), max_tokens=2)
            assert model.head == "dense"


def test_ordinary_use_ends_with_the_head_and_the_same_answers(model_file):
    events = []
    with load(model_file, events, max_tokens=30) as model:
        expected = model.generate("Which formats?").text
        assert (model.head, fitted(events)) == ("dense", False)
        assert "models prepare" in model.head_reason
    assert sys.platform == "win32" or stat.S_IMODE(stored("states")[0].stat().st_mode) == 0o600
    read_enough(model_file)

    with load(model_file, events, max_tokens=30) as model:
        assert (model.head, fitted(events)) == ("arc", True)
        assert "2,048 tokens of earlier prompts" in model.head_reason
        assert model.generate("Which formats?").text == expected
    assert not stored("states")
    assert not any("Calibrating" in event.message for event in events)
    assert head_of(model_file, later := [])[0] == "arc"
    assert not fitted(later)


def test_gathering_changes_no_output_and_a_repeated_prompt_counts_once(model_file):
    options = {"temperature": 1, "seed": 5, "max_tokens": 20}
    with load(model_file, head="dense") as model:
        expected = model.generate(prompt(0, 150), **options).text
    assert not stored("states")
    sizes = []
    for _ in range(2):
        shutil.rmtree(paths.cache_folder() / "kv", ignore_errors=True)
        with load(model_file, speculate=False) as model:
            reply = model.generate(prompt(0, 150), **options)
        assert reply.text == expected
        sizes.append(stored("states")[0].stat().st_size // (4 + 2 * WIDTH))
    assert sizes[0] == sizes[1] >= reply.stats.prompt_tokens


def test_one_long_text_gives_only_its_share_of_the_states(model_file):
    with load(model_file) as model:
        assert model.generate(prompt(0, 1900), max_tokens=1).stats.prompt_tokens > gathering.ENOUGH
    assert "so far 768." in head_of(model_file)[1]


def test_a_torn_file_of_states_keeps_its_sound_part(model_file):
    with load(model_file) as model:
        model.generate(prompt(0, 100), max_tokens=1)
    (path,) = stored("states")
    os.truncate(path, 50 * (4 + 2 * WIDTH) + 77)
    assert "so far 50." in head_of(model_file)[1]
    read_enough(model_file)
    assert head_of(model_file)[0] == "arc"


def test_nothing_of_prompts_is_kept_without_the_kv_store(model_file):
    read_enough(model_file, kv_store=False)
    assert not stored("states")
    assert "models prepare" in head_of(model_file, kv_store=False)[1]


def test_forgetting_a_document_or_the_cache_deletes_the_states(model_file, notes_library, notes, run_command):
    for arguments in (("remove", notes / "garden.txt"), ("cache", "clear")):
        with load(model_file) as model:
            model.generate("Hello", max_tokens=1)
        assert stored("states")
        assert run_command(*arguments).returncode == 0
        assert not stored("states")


@pytest.mark.parametrize("head", ["arc", "arc-pure"])
def test_a_head_that_is_asked_for_is_fitted_at_once_and_speculation_changes_nothing(model_file, head):
    texts = []
    for options in ({"speculate": True, "threads": 2}, {"speculate": False, "threads": 1}):
        with Model(model_file, head=head, kv_store=False, **options) as model:
            assert (model.head, "1,024 tokens of built-in text" in model.head_reason) == (head, True)
            texts.append(model.generate("the rent " * 20, temperature=0.5, seed=1, max_tokens=40).text)
    assert texts[0] == texts[1]
    assert head_of(model_file, head="dense")[0] == "dense"


def test_only_rescoring_reads_a_separate_head_from_the_checkpoint(tmp_path):
    output = np.random.default_rng(9).normal(0, 0.2, (VOCABULARY, WIDTH)).astype(np.float16)
    path = write_model(tmp_path / "untied.gguf", **{"output.weight": output})
    logits = {}
    for head in ("dense", "arc", "arc-pure"):
        with load(path, head=head) as model:
            logits[head] = model.session.loaded.engine.extend([5, 6, 7])[0]
    best = np.argsort(-logits["dense"])[:5]
    np.testing.assert_allclose(logits["arc"][best], logits["dense"][best], atol=1e-4)
    assert 1e-2 < np.abs(logits["arc-pure"] - logits["dense"])[best].max() < 2


def test_the_dense_head_stays_if_it_is_as_small(tmp_path):
    path = write_small_qwen3(
        tmp_path / "q4.gguf", tensors={"token_embd.weight": random_blocks(np.random.default_rng(0), 640, WIDTH, Q4_K)}
    )
    read_enough(path)
    assert "no smaller" in head_of(path)[1]
    assert not stored("states")


def test_a_head_that_fails_its_check_is_not_used_or_fitted_again(model_file, monkeypatch):
    monkeypatch.setattr(check, "MOST_DIVERGENCE", 1e-6)
    read_enough(model_file)
    assert head_of(model_file, events := [])[0] == "dense"
    assert "failed its check" in notices(events)
    assert "failed its check" in head_of(model_file, events := [])[1]
    assert not fitted(events) and not stored("states")
    assert head_of(model_file, head="arc")[0] == "arc"


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path, 0),
        lambda path: flip(path, 200),
        lambda path: flip(path, 500_000),
        lambda path: os.truncate(path, 10_000),
        lambda path: os.truncate(path, 0),
    ],
)
def test_a_damaged_head_is_made_again(model_file, damage):
    head_of(model_file, head="arc")
    (path,) = stored("head")
    sound = path.read_bytes()
    damage(path)
    assert head_of(model_file, events := [])[0] == "arc"
    assert "damaged" in notices(events)
    assert path.read_bytes() == sound


def test_a_head_is_tied_to_its_checkpoint(tmp_path):
    path = write_model(tmp_path / "changing.gguf")
    read_enough(path)
    gathered = stored("states")[0].read_bytes()
    assert head_of(path)[0] == "arc"
    write_model(path, seed=1)
    stored("head")[0].with_suffix(".states").write_bytes(gathered)
    kind, reason = head_of(path)
    assert (kind, "so far 0." in reason) == ("dense", True)


def test_a_fit_that_would_be_slow_or_too_large_is_put_off(model_file, monkeypatch):
    read_enough(model_file)
    monkeypatch.setattr(fit, "SLACK_BYTES", 100_000_000)
    tight = {"memory": "150MB", "with_library": False}
    assert "more memory" in head_of(model_file, **tight)[1]
    with pytest.raises(edge_rag.ModelError, match=r"more memory.*larger --memory"):
        head_of(model_file, head="arc", **tight)
    monkeypatch.setattr(fitter, "PATIENCE_S", 0)
    assert "hold up an answer" in head_of(model_file)[1]
    assert not stored("head")


def test_a_full_disk_costs_only_the_head(model_file, monkeypatch):
    read_enough(model_file)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert head_of(model_file, events := [])[0] == "dense"
    assert "No space left" in notices(events)
    assert not stored("head") and not stored("partial")


def test_an_interrupted_fit_loses_nothing(model_file):
    read_enough(model_file)

    def interrupt(event):
        if fitted([event]) and event.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Model(model_file, progress=interrupt)
    assert not stored("head")
    assert f"{gathering.ENOUGH - gathering.HELD_OUT:,} tokens of earlier prompts" in head_of(model_file)[1]


def test_prepare_calibrates_on_files_or_a_library(model_file, notes, notes_library, run_command, tmp_path):
    def prepare(*arguments):
        done = run_command("models", "prepare", model_file, "--head", "arc", "--threads", 1, "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), stored("head")[0].read_bytes()

    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.7 nothing")
    (tmp_path / "long.txt").write_text(prompt(0, 3000))
    report, from_files = prepare("--calibrate", tmp_path, "--no-pack")
    assert not stored("pack")
    assert (report["head"], report["fit"]["tokens"]) == ("arc", 8192)
    assert report["bytes"]["arc"] + 4096 == len(from_files) < report["bytes"]["dense"]
    assert "your text" in report["reason"]
    assert from_files != prepare("--calibrate", "library")[1] == prepare("--calibrate", notes_library)[1]


def test_bad_requests_name_their_remedy(model_file, run_command, tmp_path):
    for arguments, complaint in (
        (["--calibrate", tmp_path / "absent"], "There is nothing at"),
        (["--calibrate", tmp_path], "holds no text"),
        (["--calibrate", "library"], "holds no text"),
        (["--calibrate", tmp_path, "--head", "dense"], "Drop it"),
    ):
        done = run_command("models", "prepare", model_file, *arguments)
        assert done.returncode and complaint in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(edge_rag.InputError, match="head must be"):
        Model(model_file, head="small")


@pytest.mark.slow
def test_a_real_model_passes_its_check_within_its_memory_and_answers_as_before(run_command):
    def generate(head):
        options = ("--model", REAL_MODEL, "--max-tokens", 40, "--head", head, "--memory", "260MB", "--json")
        done = run_command("generate", "Describe the water cycle.", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    fitting = generate("arc")
    assert fitting["stats"]["peak_memory_bytes"] <= 260_000_000
    plan = json.loads(run_command("models", "plan", REAL_MODEL, "--json").stdout)
    assert (plan["head"], plan["bytes"]["head"] < 17_000_000) == ("arc", True)
    assert generate("auto")["text"] == fitting["text"]
    assert fitting["text"][:40] == generate("dense")["text"][:40]
