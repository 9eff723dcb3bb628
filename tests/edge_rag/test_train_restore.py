"""`edge-rag train-restore`, on a small random model."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest
from click.testing import CliRunner

from edge_rag import InputError, paths
from edge_rag.cli.app import app
from edge_rag.cli.training_text import read_passages
from edge_rag.models.opening import open_model
from edge_rag.runtime import Course, InputFault, Options, train_adapter
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.training import trainer, warm_start
from edge_rag.runtime.text import chat_template
from tests.support.small_gguf import CHAT_TEMPLATE, TRAINING_TEXT, write_small_qwen3


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.setattr(warm_start, "FIT_STEPS", 60)
    monkeypatch.setattr(trainer, "CHECKPOINT_STEPS", 2)
    folder = tmp_path / "texts"
    folder.mkdir()
    (folder / "lease.txt").write_text(TRAINING_TEXT, "utf-8")
    rows = [{"text": line, "questions": ["When?"]} for line in TRAINING_TEXT.splitlines()[::-1]]
    (folder / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_training_lowers_the_divergence_and_leaves_an_adapter_where_pinning_finds_it(random_model, texts):
    sizes = ["--contexts", "4", "--context-tokens", "160", "--questions", "6", "--steps", "4", "--threads", "1"]
    result = CliRunner().invoke(app, ["train-restore", str(texts), "--model", str(random_model), *sizes, "--json"])
    assert result.exit_code == 0, result.exception
    trained = json.loads(result.stdout)
    assert trained["divergence"][0]["with"] < trained["divergence"][0]["without"]
    [found] = open_model(Options(random_model)).adapters()
    assert (str(found.folder), found.most_kept) == (trained["folder"], trained["most_kept"])
    assert not list(paths.cache_folder().rglob("*.example"))


def test_a_run_resumed_on_a_later_day_ends_where_an_unbroken_one_does(texts, tmp_path, monkeypatch):
    passages, steps = read_passages([texts]), []
    dated = {"tokenizer.chat_template": "{{ strftime_now('%d %B %Y') }}" + CHAT_TEMPLATE}
    model = write_small_qwen3(tmp_path / "dated.gguf", metadata=dated)

    class Tomorrow(datetime):
        now = staticmethod(lambda: datetime.now() + timedelta(1))

    def stop_once(event):
        if event.stage == "train":
            steps.append(event.done)
            if steps == [0, 1, 2, 3]:
                raise KeyboardInterrupt

    def train(name, progress):
        setup = open_model(Options(model, threads=1, context=1200, progress=progress))
        train_adapter(setup, passages, Course(3, 128, 3, 5, 0), "cpu", tmp_path / name, tmp_path / "work")
        return setup

    setup = train("whole", None)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", stop_once)
    monkeypatch.setattr(chat_template, "datetime", Tomorrow)
    train("resumed", stop_once)
    assert steps == [0, 1, 2, 3, 2, 3, 4, 5]
    whole, resumed = (adapter.Adapter(tmp_path / name, setup.checkpoint) for name in ("whole", "resumed"))
    inputs = np.eye(256, dtype=np.float32)
    assert np.abs(whole.change("blk.0.attn_q.weight", inputs)).max() > 0  # only the steps change this one
    for name in (adapter.WEIGHTS, adapter.EMBEDDINGS):
        assert (whole.folder / name).read_bytes() == (resumed.folder / name).read_bytes()


@pytest.mark.parametrize(
    ("with_it", "expected"),
    [((0.5, 0.5, 0.5, 1), 0.2), ((1, 0.7, 0.4, 1), 0.2), ((0.5, 2, 0.5, 0.5), 0.05), ((1,) * 4, 0)],
)
def test_an_adapter_is_used_up_to_the_largest_share_at_which_it_helps(with_it, expected):
    found = {share: (1, divergence) for share, divergence in zip(trainer.CHECKED_SHARES, with_it, strict=True)}
    assert trainer.most_kept(found) == expected


def test_unusable_text_is_refused(random_model, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"questions": ["Why?"]}')
    with pytest.raises(InputError, match='"text"'):
        read_passages([tmp_path / "bad.jsonl"])
    (tmp_path / "short.txt").write_text("One line.")
    passages, setup = read_passages([tmp_path / "short.txt"]), open_model(Options(random_model))
    with pytest.raises(InputFault, match="Name more files"):
        train_adapter(setup, passages, Course(3, 128, 3, 5, 0), "cpu", None, tmp_path)
