import json
import shutil

import pytest

from edge_rag import DownloadError, ModelError, StorageError
from edge_rag.models import default_model, model_files
from edge_rag.runtime import Options, machine, memory

GB = 10**9
SAFETENSORS = dict.fromkeys(("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"), b"{}")
QWEN_8B, QWEN_4B, SMOL_3, QWEN_SMALL, SMOL_LARGE, SMOL_SMALL = (each.model for each in default_model.RANKED)


@pytest.fixture
def choose(mock_hub, monkeypatch):
    """Choose on a machine with the given memory and speed, from a hub that has the whole list."""
    for size in ("8B", "4B"):
        mock_hub.repositories[f"Qwen/Qwen3-{size}-GGUF"] = {f"unguessable.{q}.gguf": b"x" for q in ("Q4_K_M", "Q8_0")}
    mock_hub.repositories |= {QWEN_SMALL: {"a-Q8_0.gguf": b"x"}, SMOL_LARGE: SAFETENSORS, SMOL_SMALL: SAFETENSORS}
    mock_hub.repositories[SMOL_3] = SAFETENSORS

    def run(ram=32 * GB, gops=1000, budget=None, context=None, offline=False):
        monkeypatch.setattr(memory, "installed_bytes", lambda: ram)
        monkeypatch.setattr(memory, "usable_bytes", lambda: ram)
        monkeypatch.setattr(machine, "prefill_operations_per_second", lambda threads: gops * 1e9)
        events = []
        options = Options(memory=budget, context=context, threads=2, offline=offline, progress=events.append)
        name = default_model.choose(options).name
        return name, " ".join(event.message for event in events if event.stage == "notice")

    return run


@pytest.mark.parametrize(
    ("machine_is", "expected", "reason"),
    [
        ({}, QWEN_8B, "first on the list"),
        ({"ram": 4 * GB}, QWEN_4B, "Qwen3-8B needs 5.8 GB"),
        ({"budget": 4 * GB}, QWEN_4B, "of the 4.0 GB available"),
        ({"ram": 9 * GB, "context": 32768}, QWEN_4B, "Qwen3-8B needs 11 GB"),
        ({"ram": 3 * GB}, SMOL_3, "Qwen3-4B needs 3.3 GB"),
        ({"gops": 350}, SMOL_3, "Qwen3-4B would take 17 s"),
        ({"gops": 250}, QWEN_SMALL, "Qwen3-4B would take 24 s"),
        ({"ram": 2 * GB}, SMOL_LARGE, "Qwen3-1.7B needs 2.5 GB"),
        ({"gops": 50}, SMOL_SMALL, "SmolLM2-1.7B-Instruct would take 54 s"),
        ({"gops": 5}, SMOL_SMALL, "in about 105 s"),
    ],
)
def test_the_best_that_suits_the_machine_is_chosen_with_its_reason(choose, machine_is, expected, reason):
    name, said = choose(**machine_is)
    assert name == expected
    assert reason in said


def test_repositories_that_refuse_are_passed_over(choose, mock_hub):
    mock_hub.refusals = {"Qwen/Qwen3-8B-GGUF": 403, "Qwen/Qwen3-4B-GGUF": 404, SMOL_3: 404, QWEN_SMALL: 401}
    name, said = choose()
    assert name == SMOL_LARGE
    assert "Qwen3-4B is not offered" in said


def test_a_model_too_large_for_the_disk_is_passed_over(choose, mock_hub):
    mock_hub.claimed_sizes["unguessable.Q4_K_M.gguf"] = 10**18
    assert choose()[0] == SMOL_3


def test_a_model_whose_packed_copy_would_not_fit_is_passed_over(choose, mock_hub, home):
    mock_hub.claimed_sizes["unguessable.Q4_K_M.gguf"] = int(0.7 * shutil.disk_usage(home).free)
    assert choose()[0] == SMOL_3


def test_a_disk_with_room_for_none_is_named_as_the_cause(choose, mock_hub):
    mock_hub.claimed_sizes = dict.fromkeys(("unguessable.Q4_K_M.gguf", "a-Q8_0.gguf", "model.safetensors"), 10**18)
    with pytest.raises(StorageError, match="disk"):
        choose()


def test_the_choice_is_remembered_and_then_costs_no_request(choose, mock_hub):
    assert choose(gops=250)[0] == QWEN_SMALL
    mock_hub.requests.clear()
    assert choose(gops=1000) == (QWEN_SMALL, "")
    assert mock_hub.requests == []


def test_a_budget_has_its_own_choice_and_leaves_the_usual_one_alone(choose, mock_hub):
    assert [choose(budget=GB)[0], choose()[0]] == [SMOL_SMALL, QWEN_8B]
    mock_hub.requests.clear()
    assert [choose(budget=GB)[0], choose()[0]] == [SMOL_SMALL, QWEN_8B]
    assert mock_hub.requests == []


def test_a_choice_that_no_longer_fits_is_made_again(choose):
    assert [choose()[0], choose(ram=4 * GB)[0]] == [QWEN_8B, QWEN_4B]


def test_a_failing_hub_is_asked_once_and_the_disk_is_used(choose, mock_hub):
    model_files.locate(SMOL_SMALL)
    mock_hub.requests.clear()
    mock_hub.refusals["Qwen/Qwen3-8B-GGUF"] = 503
    assert choose()[0] == SMOL_SMALL
    assert len(mock_hub.requests) == 1


def test_offline_a_slow_model_on_disk_is_better_than_none(choose):
    with pytest.raises(DownloadError, match="No language model is on disk"):
        choose(offline=True)
    model_files.locate(QWEN_4B)
    assert choose(gops=50, offline=True)[0] == QWEN_4B


def test_too_little_memory_is_refused_with_what_would_do(choose):
    with pytest.raises(ModelError, match=r"runs in 100 MB.*more than 187 MB"):
        choose(budget=GB // 10)
    assert choose(budget=GB // 2)[0] == SMOL_SMALL  # streamed


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 1, "choices": {"auto": 3}}', '{"version": "x"}'])
def test_a_damaged_choice_is_made_again(choose, damage):
    choose()
    default_model.choice_file().write_text(damage)
    assert choose()[0] == default_model.remembered() == QWEN_8B


def test_a_choice_from_a_newer_version_is_refused(choose):
    choose()
    default_model.choice_file().write_text('{"version": 2}')
    with pytest.raises(ModelError, match="newer edge-rag"):
        choose()


def test_the_command_downloads_runs_and_remembers_a_qwen3_file(mock_hub, random_model, run_command):
    # The command measures the real machine, so any of the three may be the first that suits it.
    for size in ("8B", "4B", "1.7B"):
        files = {"README.md": b"", "any-name.Q8_0.gguf": b"wrong", "any-name.Q4_K_M.gguf": random_model.read_bytes()}
        mock_hub.repositories[f"Qwen/Qwen3-{size}-GGUF"] = files

    first = run_command("generate", "Hello", "--max-tokens", 4, "--json")
    assert first.returncode == 0, first.stderr
    assert "Downloading Qwen/Qwen3-" in first.stderr and "Chose Qwen3-" in first.stderr
    assert mock_hub.downloaded == ["any-name.Q4_K_M.gguf"]
    assert json.loads(first.stdout)["stats"]["model"] == default_model.remembered()
    # With its telemetry on, the client lists what else is installed.
    assert not any("torch" in str(headers) for *_, headers in mock_hub.requests)

    mock_hub.requests.clear()
    second = run_command("generate", "Hello", "--max-tokens", 4, "--json")
    assert json.loads(second.stdout)["text"] == json.loads(first.stdout)["text"]
    assert mock_hub.requests == []
