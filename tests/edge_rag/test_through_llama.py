"""The public API and the commands on llama.cpp."""

import json
import re
import threading
from dataclasses import replace

import pytest

from edge_rag import Chat, EdgeRagError, InputError, Library, Model, ModelError, paths, stored_kv
from edge_rag.models import stored_models
from edge_rag.models.opening import open_model
from edge_rag.runtime import KvStore, ModelFault, Options, plan_model
from edge_rag.runtime.llama import library as llama_cpp
from tests.support import reference_models
from tests.support.chat_app import chat_app
from tests.support.llama_models import RANDOM_MODELS, random_model, smollm2_gguf
from tests.support.small_gguf import TRAINING_TEXT, write_small_qwen3
from tests.support.with_llama import NEEDS_LLAMA

pytestmark = NEEDS_LLAMA
LEASE = "The tenant may end the lease by giving three months of notice in writing. Rent is due on the first day."


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return tmp_path_factory.mktemp("packed")


@pytest.fixture(autouse=True)
def _surveys_are_shared(packed, monkeypatch):
    monkeypatch.setattr(paths, "packed_folder", lambda: packed)


@pytest.fixture
def library(tmp_path):
    (tmp_path / "lease.txt").write_text(LEASE)
    with Library(tmp_path / "library.db") as library:
        library.ingest(tmp_path / "lease.txt")
        yield library


def collect(notices):
    return lambda event: notices.append(event.message) if event.stage == "notice" else None


def test_smollm2_gives_the_native_engines_cited_answer(library):
    answers = {}
    for engine in "native", "llama":
        with Model(smollm2_gguf(), engine=engine, head="dense", max_tokens=20, threads=1) as model:
            stream = Chat(library, model).stream("How much notice must the tenant give?")
            streamed, answer = "".join(stream), stream.result()
        assert streamed == answer.text
        # The same tokens, and yet neither reads the other's entry.
        assert (answer.stats.engine, answer.stats.restored_tokens) == (engine, 0)
        answers[engine] = answer.text, answer.sources, answer.stats.prompt_tokens
    assert answers["llama"] == answers["native"]
    assert "three months" in answer.text and answer.sources[0].path.endswith("lease.txt")


@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_it_is_chosen_with_a_notice_and_restores_from_the_disk(kind, capfd):
    results, notices = [], []
    for _ in range(2):
        with Model(random_model(kind).path, threads=1, progress=collect(notices)) as model:
            results.append(model.generate(LEASE, max_tokens=12, temperature=1, seed=0))
    first, second = results
    assert "which the native engine lacks, so it goes to llama.cpp" in notices[0]
    assert any("speculation is off" in notice for notice in notices) == (kind != "sliding")
    assert (first.stats.restored_tokens, second.stats.restored_tokens) == (0, first.stats.prompt_tokens - 1)
    assert first.text == second.text and first.stats.engine == "llama"
    assert capfd.readouterr() == ("", "")
    with pytest.raises(EdgeRagError, match="closed"):
        model.generate("Hello")


@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_cancelling_a_prefill_keeps_the_batches_that_were_read(kind):
    with Model(random_model(kind).path, threads=1, kv_store=False, max_tokens=5) as model:
        stream = model.stream(TRAINING_TEXT * 4, progress=lambda event: event.done > 300 and stream.cancel())
        assert (stream.result().stop_reason, stream.result().text) == ("cancelled", "")
        again = model.generate(TRAINING_TEXT * 4)
    with Model(random_model(kind).path, threads=1, kv_store=False, max_tokens=5) as model:
        assert again.stats.restored_tokens == 256 and again.text == model.generate(TRAINING_TEXT * 4).text


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_a_pinned_document_is_held_whole_and_forgotten_with_its_file(kind, library, tmp_path):
    pins, texts = [], []
    for _ in range(2):
        with Model(random_model(kind).path, threads=1, max_tokens=8, context=512) as model:
            chat = Chat(library, model)
            pins.append(chat.pin(tmp_path / "lease.txt"))
            chat.prefill(cancel=threading.Event())
            answers = [chat.ask("When is rent due?"), chat.ask("How long is the notice?")]
            assert all(answer.stats.restored_tokens >= pins[0].tokens for answer in answers)
            texts.append([answer.text for answer in answers])
            for option in {"keep": 0.5}, {"scorer": "keys"}:
                with pytest.raises(InputError, match="cannot evict"):
                    chat.pin(tmp_path / "lease.txt", **option)
            (tmp_path / "long.txt").write_text(TRAINING_TEXT * 4)
            assert "Raise --context" in chat.pin(tmp_path / "long.txt").notices[0]
    assert [(pin.held, pin.kept, pin.restored) for pin in pins] == [(True, 1, False), (True, 1, True)]
    assert texts[0] == texts[1] and list(paths.cache_folder().rglob("*.kv"))
    library.remove(tmp_path / "lease.txt")
    assert not list(paths.cache_folder().rglob("*.kv"))


def test_a_draft_model_changes_no_text():
    path, texts = random_model("sliding").path, []
    for options in {"speculate": False}, {"draft": path}:
        with Model(path, threads=1, kv_store=False, **options) as model:
            texts.append(model.generate(LEASE, max_tokens=40, repetition_penalty=2).text)
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("sliding", {"head": "arc"}, "Use --head auto"),
        ("sliding", {"head": "arc-pure"}, "Use --head auto"),
        ("sliding", {"quantize": "q8"}, "Drop --quantize"),
        ("sliding", {"context": 5000}, "at most 4,096 tokens"),
        ("sliding", {"memory": "100MB"}, "cannot stream .* Use --memory"),
        ("sliding", {"device": "cuda"}, "-DGGML_CUDA=on"),
        ("sliding", {"device": "mlx"}, "no Metal device"),
        ("sliding", {"draft": "."}, "is not one"),
        ("sliding", {"draft": "recurrent"}, "recurrent state.* Drop --draft"),
        ("recurrent", {"draft": "sliding"}, "recurrent state.* Drop --draft"),
    ],
)
def test_what_it_cannot_honour_is_refused(kind, options, words, monkeypatch):
    monkeypatch.setattr(llama_cpp, "gpus", list)
    if options.get("draft") in RANDOM_MODELS:
        options = {"draft": random_model(options["draft"]).path}
    with pytest.raises((InputError, ModelError), match=words):
        Model(random_model(kind).path, **options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {"general.architecture": "new\x1b[2J"}}, "unknown model architecture.*upgrade"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "unknown pre-tokenizer"),
        ({"tensors": {"blk.1.attn_q.weight": None}}, "attn_q.weight"),
        ({"metadata": {"qwen3.block_count": 100_000}}, "llama.cpp"),
        ({"metadata": {"qwen3.attention.head_count_kv": 3}}, "llama.cpp"),
        ({"metadata": {"tokenizer.ggml.model": "llama"}}, "llama.cpp fails on"),  # it has no byte tokens, and aborts
        ({}, "truncated"),
    ],
)
def test_a_bad_file_gives_a_clear_error(changes, words, tmp_path, capfd):
    path = write_small_qwen3(tmp_path / "bad.gguf", **changes)
    if not changes:
        path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ModelError, match=words) as caught:
        Model(path, engine="llama")
    assert str(caught.value).isprintable() and capfd.readouterr() == ("", "")


def test_the_least_memory_that_it_names_is_enough(run_command):
    command = "generate", "--model", smollm2_gguf(), "--engine", "llama", "--threads", 1, "--max-tokens", 4, "--json"
    least = int(re.search(r"--memory (\d+)MB", run_command(*command, "--memory", "200MB", LEASE).stderr)[1])
    done = run_command(*command, "--memory", f"{least}MB", LEASE * 8)
    assert 0.7 * least < json.loads(done.stdout)["stats"]["peak_memory_bytes"] / 1e6 <= least


@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_separate_questions_store_only_what_the_next_will_open_with(library, kind):
    def ask(question):
        with Model(random_model(kind).path, max_tokens=2, context=1024) as model:
            return Chat(library, model).ask(question, insist=True).stats

    stats = [ask(question) for question in ("When is rent due?", "How long is the notice?", "Who may end the lease?")]
    [entry] = KvStore(stored_kv.folder()).entries()
    assert [each.restored_tokens for each in stats[1:]] == [entry.header.tokens] * 2
    assert entry.header.tokens < stats[0].prompt_tokens / 2


def placed(options):
    setup = open_model(options)
    return setup.place(setup.best_device()).plan


def test_a_gpu_gets_the_layers_that_fit(monkeypatch):
    """Only the plan: no GPU is used."""
    card, notices = llama_cpp.Gpu("cuda", "A card", False, 10**10, 0), []
    monkeypatch.setattr(llama_cpp, "gpus", lambda: [card])
    request = Options(smollm2_gguf(), engine="llama", progress=collect(notices))
    whole = placed(request)
    part = placed(replace(request, gpu_memory=whole.gpu_bytes - 10**8))
    assert whole.options.gpu_layers == 31 > part.options.gpu_layers > 10
    assert part.gpu_bytes <= whole.gpu_bytes - 10**8 and part.total_bytes > whole.total_bytes
    assert plan_model(open_model(replace(request, gpu_memory="100MB")))["device"] == "cpu"
    assert "The CPU is used in place of CUDA" in notices[0]
    with pytest.raises(ModelFault, match="Raise --gpu-memory"):
        placed(replace(request, gpu_memory="100MB", device="cuda"))


def test_with_no_budget_a_model_that_is_too_large_is_paged(monkeypatch):
    monkeypatch.setattr("edge_rag.runtime.memory.usable_bytes", lambda: 350_000_000)
    plan = placed(Options(smollm2_gguf(), engine="llama", with_library=False))
    assert (plan.resident, plan.options.repack, plan.context) == (False, False, 1024)


def test_the_model_commands(run_command, home, monkeypatch):
    path = random_model("hybrid").path
    plan = json.loads(run_command("models", "plan", path, "--json").stdout)
    assert plan["engine"] == "llama" and "Copies of the recurrent state" in [part["label"] for part in plan["parts"]]
    assert "is prepared" in run_command("models", "prepare", path).stdout
    assert "Drop it" in run_command("models", "prepare", path, "--calibrate", path).stderr
    assert "llama-cpp-python" in run_command("doctor").stdout
    monkeypatch.setattr(paths, "packed_folder", lambda: home / "cache" / "packed")
    assert stored_models.delete_prepared(str(path)) > 0 == stored_models.prepared_bytes()


def test_any_part_names_a_split_file():
    texts = []
    for form in "gguf", "split":
        with Model(reference_models.random_model("qwen3", form).path, engine="llama", threads=1) as model:
            texts.append(model.generate(LEASE, raw=True, max_tokens=8).text)
    assert texts[0] == texts[1] != ""


async def test_the_chat_app_answers(tmp_path):
    (tmp_path / "lease.txt").write_text(LEASE)
    async with chat_app(str(smollm2_gguf()), tmp_path / "lease.txt", engine="llama", threads=1, max_tokens=20) as user:
        await user.settle()
        await user.do("How much notice must the tenant give?")
        assert user.sees("three months") and user.sees("lease.txt")
