import json
import shutil

import pytest

from edge_rag import DownloadError, ModelError, StorageError, paths
from edge_rag.cli import main
from edge_rag.models import default_model, model_files, opening, trial
from edge_rag.models.candidates import RANKED
from edge_rag.runtime import Options, can_run, machine, memory

GB = 10**9
SAFETENSORS = dict.fromkeys(("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"), b"{}")
BEST, GEMMA_12, GEMMA_E4, QWEN_2507, QWEN_8B, QWEN_4B, GEMMA_E2, SMOL_3, QWEN_SMALL, SMOL_LARGE, SMOL_SMALL = (
    each.model for each in RANKED
)


@pytest.fixture
def choose(mock_hub, monkeypatch):
    """Choose on a machine with the given memory and speed, from a hub that has the whole list."""
    for repository in (each.model.partition(":")[0] for each in RANKED):
        mock_hub.repositories[repository] = {f"unguessable.{q}.gguf": b"x" for q in ("Q4_K_M", "Q8_0")}
    mock_hub.repositories |= {QWEN_SMALL: {"a-Q8_0.gguf": b"x"}, SMOL_LARGE: SAFETENSORS, SMOL_SMALL: SAFETENSORS}
    mock_hub.repositories[SMOL_3] = SAFETENSORS

    def run(
        ram=32 * GB,
        gops=1000,
        budget=None,
        context=None,
        offline=False,
        device="cpu",
        trial=lambda files: "",
        again=False,
    ):
        monkeypatch.setattr(memory, "installed_bytes", lambda: ram)
        monkeypatch.setattr(memory, "usable_bytes", lambda: ram)
        monkeypatch.setattr(machine, "prefill_operations_per_second", lambda threads: gops * 1e9)
        events = []
        options = Options(memory=budget, context=context, threads=2, offline=offline, progress=events.append)
        name = default_model.choose(options, lambda: (device, 0), trial, again).name
        return name, " ".join(event.message for event in events if event.stage == "notice")

    return run


@pytest.mark.parametrize(
    ("machine_is", "expected", "reason"),
    [
        ({}, BEST, "first on the list"),
        ({"ram": 12 * GB, "gops": 2000}, GEMMA_12, "Gemma 4 26B-A4B needs 16 GB"),
        ({"ram": 12 * GB}, GEMMA_E4, "Gemma 4 12B would take 18 s"),
        ({"budget": 4 * GB}, GEMMA_E4, "it needs 3.5 GB of the 4.0 GB available"),
        ({"ram": 3_400_000_000}, QWEN_2507, "it needs 3.3 GB"),
        ({"ram": 4 * GB, "context": 32768}, GEMMA_E2, "Gemma 4 E4B needs 4.1 GB"),
        ({"ram": 3 * GB}, GEMMA_E2, "Qwen3-4B needs 3.3 GB"),
        ({"gops": 250}, GEMMA_E2, "Qwen3-4B would take 24 s"),
        ({"ram": 2 * GB}, SMOL_LARGE, "Qwen3-1.7B needs 2.5 GB"),
        ({"gops": 50}, SMOL_SMALL, "SmolLM2-1.7B would take 54 s"),
        ({"gops": 5}, SMOL_SMALL, "in about 105 s"),
    ],
)
def test_the_best_that_suits_the_machine_is_chosen_with_its_reason(choose, machine_is, expected, reason):
    name, said = choose(**machine_is)
    assert name == expected
    assert reason in said


def test_repositories_that_refuse_are_passed_over(choose, mock_hub):
    mock_hub.refusals = {each.model.partition(":")[0]: (401, 403, 404)[n % 3] for n, each in enumerate(RANKED[:-2])}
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
    assert choose(gops=250)[0] == GEMMA_E2
    mock_hub.requests.clear()
    assert choose(gops=1000) == (GEMMA_E2, "")
    assert mock_hub.requests == []


def test_a_budget_has_its_own_choice_and_leaves_the_usual_one_alone(choose, mock_hub):
    assert [choose(budget=GB)[0], choose()[0]] == [SMOL_SMALL, BEST]
    mock_hub.requests.clear()
    assert [choose(budget=GB)[0], choose()[0]] == [SMOL_SMALL, BEST]
    assert mock_hub.requests == []


def test_a_choice_that_no_longer_fits_is_made_again(choose):
    assert [choose()[0], choose(ram=2 * GB)[0]] == [BEST, SMOL_LARGE]


def test_a_failing_hub_is_asked_for_one_model_and_the_disk_is_used(choose, mock_hub):
    model_files.locate(SMOL_SMALL)
    mock_hub.requests.clear()
    mock_hub.refusals[BEST.partition(":")[0]] = 503
    assert choose()[0] == SMOL_SMALL
    assert len({path for _, path, _ in mock_hub.requests}) == 1


def test_a_download_that_breaks_off_is_resumed_and_no_smaller_model_takes_its_place(choose, mock_hub):
    model_files.locate(SMOL_SMALL)
    mock_hub.repositories[BEST.partition(":")[0]] = {"m-Q4_K_M.gguf": bytes(5000), "m-Q4_0.gguf": bytes(5000)}
    mock_hub.faults = ["cut", *[403] * 3]
    name, said = choose()
    assert (name, default_model.remembered()) == (SMOL_SMALL, None) and "this run only" in said
    mock_hub.faults = [403]  # a link that has expired
    assert choose()[0] == default_model.remembered() == BEST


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
    assert choose()[0] == default_model.remembered() == BEST


def test_a_choice_from_a_newer_version_is_refused(choose):
    choose()
    default_model.choice_file().write_text('{"version": 2}')
    with pytest.raises(ModelError, match="newer edge-rag"):
        choose()


def test_a_remembered_choice_stays_until_it_is_made_again_and_doctor_says_that_a_better_fits(choose, capsys):
    default_model.choice_file().parent.mkdir(parents=True)
    model_files.locate(QWEN_4B)
    default_model.choice_file().write_text(json.dumps({"version": 1, "choices": {"auto": QWEN_4B}}))  # as released
    assert choose(trial=pytest.fail) == (QWEN_4B, "")
    assert main(["doctor"]) == 0
    assert f"{BEST} ranks above your default" in capsys.readouterr().out
    choose(gops=5)
    assert main(["doctor"]) == 0
    assert "ranks above" not in capsys.readouterr().out  # it would be too slow here
    assert choose(again=True)[0] == default_model.remembered() == BEST


def test_one_that_fails_its_trial_is_passed_over_with_its_family_and_never_advised(choose, mock_hub, capsys):
    name, said = choose(ram=6 * GB, gops=500, trial=lambda files: "It wrote nonsense." * ("Smol" not in files.name))
    assert name == SMOL_3
    assert f"{QWEN_2507} failed its trial, so it is passed over. It wrote nonsense." in said
    assert not any("/Qwen/" in path or "E2B" in path for _, path, _ in mock_hub.requests)
    assert main(["doctor"]) == 0
    assert f"{QWEN_2507} ranks above" not in capsys.readouterr().out


def test_a_choice_that_loaded_nothing_is_tried_once_when_it_is_first_loaded(choose):
    tried = []
    assert choose(budget=2 * GB, trial=lambda files: None)[0] == SMOL_LARGE
    for _ in range(2):
        name, _ = choose(budget=2 * GB, trial=lambda files: tried.append(files.name) or "No." * (len(tried) == 1))
        assert name == SMOL_SMALL
    assert tried == [SMOL_LARGE, SMOL_SMALL]


def test_if_all_fail_none_is_remembered(choose):
    with pytest.raises(ModelError, match="No default model passed its trial"):
        choose(budget=2 * GB, trial=lambda files: "No.")
    assert default_model.remembered(2 * GB) is None


def test_only_what_the_device_runs_is_offered(choose, monkeypatch):
    from edge_rag.runtime.backends.cuda import costs

    assert all(can_run(candidate.sketch, "cpu") for candidate in RANKED)
    assert not can_run({"model_type": "unheard_of"}, "cpu")
    monkeypatch.setattr(costs, "OPERATIONS", costs.OPERATIONS - {"attend"})
    assert "Qwen3-8B does not run on CUDA" in choose(device="cuda")[1]


def test_a_back_end_that_lacks_only_gemmas_operations_gets_the_next_family(choose, monkeypatch):
    from edge_rag.runtime.backends.mlx import costs
    from edge_rag.runtime.families import graph_of

    own = graph_of(RANKED[0].sketch).lacking(set()), graph_of(RANKED[3].sketch).lacking(set())
    monkeypatch.setattr(costs, "OPERATIONS", costs.OPERATIONS - (set(own[0]) - set(own[1])))
    assert choose(device="mlx")[0] == QWEN_2507


def test_the_command_passes_over_nonsense_and_remembers_a_model_that_answers(
    mock_hub, random_model, real_model_folder, run_command
):
    files = {"README.md": b"", "any-name.Q8_0.gguf": b"wrong", "any.Q4_K_M.gguf": random_model.read_bytes()}
    mock_hub.repositories[QWEN_SMALL] = files
    assert run_command("models", "plan", "--memory", "2600MB").returncode == 0  # which chooses, and tries nothing
    stand_in = paths.hub_folders()[0] / f"models--{SMOL_SMALL.replace('/', '--')}" / "snapshots"
    stand_in.mkdir(parents=True)
    (stand_in / "abc").symlink_to(real_model_folder)
    command = "generate", "Hello", "--max-tokens", 4, "--json", "--memory", "2600MB"

    first = run_command(*command)
    assert first.returncode == 0, first.stderr
    assert "Qwen/Qwen3-1.7B-GGUF failed its trial" in first.stderr and "Chose SmolLM2-360M" in first.stderr
    assert mock_hub.downloaded == ["any.Q4_K_M.gguf"]
    # With its telemetry on, the client lists what else is installed.
    assert not any("torch" in str(headers) for *_, headers in mock_hub.requests)

    mock_hub.requests.clear()
    second = run_command(*command)
    assert json.loads(second.stdout)["text"] == json.loads(first.stdout)["text"]
    assert (mock_hub.requests, "trial" in second.stderr) == ([], False)


def failure_of(model, **arguments):
    options = Options(model, **arguments)
    return trial.failure(opening.named(model, options), options, opening.host())


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL_SMALL, SMOL_LARGE, SMOL_3])
def test_the_listed_models_pass_their_trial(model):
    assert failure_of(model) == ""


def test_damaged_weights_fail_the_trial(real_model_folder, tmp_path):
    folder = shutil.copytree(real_model_folder, tmp_path / "damaged")
    with open(weights := folder / "model.safetensors", "r+b") as file:
        file.seek(weights.stat().st_size // 4 * 2)
        file.write(bytes(100_000_000))  # as a download that lost a piece
    assert "about a short note, it wrote" in failure_of(folder)
    weights.write_bytes(b"")
    assert "model.safetensors" in failure_of(folder)


def test_too_little_memory_is_no_verdict(random_model):
    assert failure_of(random_model, memory="20MB") is None
