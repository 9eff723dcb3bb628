"""Scores, eviction and the restore pass, against transformers and against the training code."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.kv import adapter, compression, scoring
from edge_rag.runtime.kv.restore_pass import append_restore_rows
from edge_rag.runtime.kv.training.examples import Example, Question
from edge_rag.runtime.kv.training.student import Learned, Student
from tests.support import reference_models
from tests.support.kv_models import open_session, random_tokens, repetition, write_adapter

TOKENS, QUESTION = random_tokens(90), random_tokens(7, 1)
MODELS = [("llama", "safetensors"), ("llama", "gguf"), ("qwen2", "safetensors"), ("qwen3-tuned-yarn", "gguf")]
MODELS += [("smollm3-tuned", "gguf"), ("granite", "safetensors")]


def load(name, form, folder):
    path = reference_models.random_model(name, form).path
    session = open_session(path, folder, context=256, quantize="none")
    session.engine.extend(TOKENS, 0)
    return open_checkpoint(path), session


def oracle(name):
    path = reference_models.random_model(name, "safetensors").path
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


@contextmanager
def merged(model, pairs):
    """LoRA as the change of the weights that it stands for."""
    modules = {ours: theirs for theirs, ours in adapter.MODULES.items()}
    before = {name: values.clone() for name, values in model.state_dict().items()}
    for name, (down, up) in pairs.items():
        _, layer, matrix = name.split(".", 2)
        model.model.layers[int(layer)].get_submodule(modules[matrix]).weight += 2 * torch.tensor(up @ down)
    yield
    model.load_state_dict(before)


@pytest.mark.parametrize(("name", "form"), MODELS[1:])
@torch.no_grad()
def test_kvzip_scores_are_those_of_transformers_attention(tmp_path, name, form):
    _, session = load(name, form, tmp_path)
    found = scoring.kvzip_scores(session.backend, TOKENS, 0, repetition, 30, ["kvzip", "kvzip+"])

    model, config = oracle(name), session.backend.graph
    expected = np.zeros((2, len(config.layers), config.kv.heads, 90))
    for start in (0, 30, 60):
        result = model(
            torch.tensor([TOKENS + repetition(TOKENS, range(start, start + 30))]),
            output_attentions=True,
            output_hidden_states=True,
        )
        for index, layer in enumerate(model.model.layers):
            attention = result.attentions[index][0, :, 90:]
            shared = [*range(start, start + 30), *range(min(start, 4)), *range(90, attention.shape[2])]
            weights = attention[..., start : start + 30] / attention[..., shared].sum(2, keepdim=True)
            values = result.past_key_values.layers[index].values[0, :, start : start + 30]
            projection = layer.self_attn.o_proj.weight.view(config.width, config.heads, -1).permute(1, 2, 0)
            written = (values.repeat_interleave(config.heads // config.kv.heads, 0) @ projection).norm(dim=2)
            hidden = layer.input_layernorm(result.hidden_states[index][0, 90:]).norm(dim=1)
            for kind, each in enumerate([weights, weights / hidden[:, None] * written[:, None]]):
                expected[kind, index, :, start : start + 30] = each.reshape(config.kv.heads, -1, 30).amax(1)
    np.testing.assert_allclose(found, expected.reshape(2, -1, 90), rtol=0.02)


@pytest.mark.parametrize(("name", "form"), MODELS)
@torch.no_grad()
def test_answers_after_restoring_and_evicting_are_those_of_transformers_and_of_training(tmp_path, name, form):
    checkpoint, session = load(name, form, tmp_path)
    backend, config, rng = session.backend, checkpoint.graph, np.random.default_rng(0)
    embeddings, pairs = write_adapter(tmp_path / "adapter", checkpoint)
    rows = np.stack([backend.cache.floats(head, 0, 90) for head in range(backend.cache.count)])
    kept = [np.flatnonzero(rng.random(90) < rng.random()).astype(np.int32) for _ in rows]
    append_restore_rows(backend, adapter.Adapter(tmp_path / "adapter", checkpoint), 90)
    compression.evict(backend, kept, 90, 8)
    native = session.engine.extend(QUESTION, 7)

    model = oracle(name)
    cache = model(torch.tensor([TOKENS])).past_key_values
    with merged(model, pairs):
        model(inputs_embeds=torch.tensor(embeddings)[None], past_key_values=cache)
    for index, layer in enumerate(model.model.layers):
        mask = torch.full((config.kv.heads, 7, 105), -torch.inf).triu(99)
        for head in range(config.kv.heads):
            mask[head, :, np.setdiff1d(range(90), kept[index * config.kv.heads + head])] = -torch.inf
        mask = mask.repeat_interleave(config.heads // config.kv.heads, 0)[None]
        layer.self_attn.register_forward_pre_hook(
            lambda _, given, named, mask=mask: (given, named | {"attention_mask": mask}), with_kwargs=True
        )
    expected = model(torch.tensor([QUESTION]), past_key_values=cache).logits[0].numpy()
    np.testing.assert_allclose(native, expected, atol=0.003 * np.abs(expected).max())

    learned = Learned(torch.tensor(embeddings), {key: tuple(map(torch.tensor, pair)) for key, pair in pairs.items()}, 2)
    questions = [Question(np.array(tokens), np.zeros((7, 1)), None) for tokens in (random_tokens(9, 2), QUESTION)]
    for on_kernels in (False, True):
        student = Student(checkpoint, backend, "cpu", on_kernels)
        trained = student.logits(Example(rows.astype(np.float16), None, questions), kept, questions, learned)
        np.testing.assert_allclose(native, trained[7:], atol=0.001 * np.abs(expected).max())


def test_gradients_through_the_integer_kernels_point_the_same_way(random_model, tmp_path):
    checkpoint, session = open_checkpoint(random_model), open_session(random_model, tmp_path)
    rows = np.random.default_rng(0).standard_normal((4, 2, 30, 64)).astype(np.float16)
    embeddings, gradients = write_adapter(tmp_path / "adapter", checkpoint)[0], []
    questions = [Question(np.array(QUESTION), np.arange(14).reshape(7, 2), np.full((7, 2), -1, np.float32))]
    for on_kernels in (False, True):
        learned = Learned(torch.tensor(embeddings, requires_grad=True), {}, 1)
        student = Student(checkpoint, session.backend, "cpu", on_kernels)
        student.divergence(Example(rows, None, questions), [np.arange(9)] * 4, questions, learned).backward()
        gradients.append(learned.embeddings.grad)
    assert (gradients[0] - gradients[1]).norm() < 0.15 * gradients[0].norm()


def test_a_published_adapter_needs_no_notes_and_may_be_bfloat16(random_model, tmp_path):
    from safetensors.torch import load_file, save_file

    checkpoint, folder = open_checkpoint(random_model), tmp_path / "RestoreKV-small_plus"
    _, pairs = write_adapter(folder, checkpoint)
    (folder / adapter.NOTES).unlink()
    for name in (adapter.WEIGHTS, adapter.EMBEDDINGS):
        save_file({key: values.bfloat16() for key, values in load_file(folder / name).items()}, folder / name)
    assert adapter.folders_for(checkpoint, [tmp_path]) == [folder]
    loaded, (down, up) = adapter.Adapter(folder, checkpoint), pairs["blk.1.ffn_up.weight"]
    assert [loaded.helps(*use) for use in (("kvzip+", 0.2), ("kvzip+", 0.4), ("kvzip", 0.1))] == [True, False, False]
    change = loaded.change("blk.1.ffn_up.weight", np.eye(down.shape[1], dtype=np.float32))
    np.testing.assert_allclose(change, 2 * (up @ down).T, atol=0.003)


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        (adapter.CONFIG, {"r": 5}, "does not fit"),
        (adapter.CONFIG, {"use_dora": True}, "not plain LoRA"),
        (adapter.NOTES, {"version": 2}, "newer edge-rag"),
        (adapter.WEIGHTS, None, "not a safetensors"),
        (adapter.EMBEDDINGS, None, "not a safetensors"),
    ],
)
def test_an_unusable_adapter_is_refused_with_the_reason(random_model, tmp_path, file, change, complaint):
    checkpoint, path = open_checkpoint(random_model), tmp_path / file
    write_adapter(tmp_path, checkpoint)
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "a pointer")
    with pytest.raises(ModelFault, match=complaint):
        adapter.Adapter(tmp_path, checkpoint)
