"""What is derived from a graph, and what a back end does with one that it cannot run."""

import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.runtime import families
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cuda import costs as cuda_costs
from edge_rag.runtime.backends.cuda.fusion import fused
from edge_rag.runtime.backends.mlx import costs as mlx_costs
from edge_rag.runtime.errors import Unsupported, UnsupportedModel
from edge_rag.runtime.families.blocks import Attention, add_experts
from edge_rag.runtime.graph import Attend, Builder, KvRows, Moe, Op
from edge_rag.runtime.self_check import random_model
from tests.conformance.oracle import SIXTEEN_BITS, assert_close
from tests.runtime.cuda.tiny_models import LLAMA, QWEN, TOKENS
from tests.support.numpy_backend import reference_engine


class Convolve(Op):
    name = "convolve"


@dataclass(frozen=True)
class CappedAttend(Attend):
    cap: float | None = None


def with_attention(checkpoint, change):
    """In its last layer alone."""
    *others, last = checkpoint.graph.layers
    ops = [new for op in last.ops for new in (change(op) if op is last.attention else [op])]
    return replace(checkpoint, graph=replace(checkpoint.graph, layers=(*others, replace(last, ops=tuple(ops)))))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda op: [Convolve(op.inputs[:1], op.inputs[:1], ()), op], "convolve"),
        (lambda op: [CappedAttend(**vars(op), cap=50)], "attend with cap"),
        (lambda op: [replace(op, state=KvRows(1, 32, 32))], "KV heads that differ by layer"),
    ],
)
def test_every_back_end_refuses_by_name_what_it_lacks(tmp_path, change, named):
    checkpoint = with_attention(random_model(tmp_path / "model", LLAMA), change)
    with pytest.raises(UnsupportedModel, match=f"CPU back end lacks: {named}"):
        cpu.load_engine(checkpoint, tmp_path, context=8)
    with pytest.raises(Unsupported, match=f"CUDA back end lacks: {named}. Use --device cpu"):
        cuda_costs.planner(checkpoint)
    with pytest.raises(Unsupported, match=f"MLX back end lacks: {named}. Use --device cpu"):
        mlx_costs.planner(checkpoint, mlx_costs.Hardware("float16", 0))


def test_an_attribute_at_its_default_needs_no_claim(tmp_path):
    checkpoint = with_attention(random_model(tmp_path / "model", LLAMA), lambda op: [CappedAttend(**vars(op))])
    assert checkpoint.graph.lacking(cpu.OPERATIONS) == []


def test_tokens_cannot_meet_after_a_layers_experts():
    g = Builder(16, 1e-6)
    add_experts(g, g.x, Moe(4, 2, 16))
    Attention(1, 1, 16, 1.0, None, False)(g, g.x)
    with pytest.raises(ValueError, match="follows experts"):
        g.layer()


@settings(max_examples=15)
@given(st.lists(st.booleans(), min_size=2, max_size=4), st.floats(0.05, 0.6))
def test_each_layer_has_its_own_rope_and_scale_on_the_cpu(tmp_path_factory, rotated, scale):
    folder, own = tmp_path_factory.mktemp("model"), {"num_hidden_layers": len(rotated), "no_rope_layers": rotated}
    checkpoint = random_model(folder / "model", LLAMA | own | {"model_type": "smollm3"})
    assert [bool(layer.attention.rope) for layer in checkpoint.graph.layers] == rotated
    checkpoint = with_attention(checkpoint, lambda op: [replace(op, scale=scale)])
    with closing(cpu.load_engine(checkpoint, folder, context=32, quantize="none", threads=1)) as engine:
        assert_close(
            engine.extend(TOKENS[:20], 20), reference_engine(checkpoint, 32).extend(TOKENS[:20], 20), SIXTEEN_BITS
        )


def test_cuda_joins_only_what_its_kernels_do_together():
    def launches(settings):
        return " ".join(op.name for op in fused(families.graph_of(settings).layers[0]))

    assert launches(QWEN) == "norm linear append attend add_linear norm gated_linear add_linear"
    granite = launches(LLAMA | {"model_type": "granite", "residual_multiplier": 0.5})
    assert granite == "norm linear append attend linear scale add norm gated_linear linear scale add"


def test_the_family_in_the_contributors_guide_is_the_real_one():
    root = Path(__file__).parents[2]
    (shown,) = re.findall(r"```python\n(.*?)```", (root / "docs/contributing.md").read_text("utf-8"), re.DOTALL)
    assert shown == (Path(families.__file__).parent / "smollm3.py").read_text("utf-8")
