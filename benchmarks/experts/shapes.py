"""The shapes of two published mixtures, without their weights."""

from pathlib import Path

from benchmarks.shared.random_gguf import Type, write_random_gguf
from edge_rag.models import library_memory
from edge_rag.runtime import placement
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.families import graph_of
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.layout import file_size, plan_layout

QWEN_LAYERS = 48

DEEPSEEK_V3 = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
DEEPSEEK_V3 |= {"num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 163840}


def write_qwen3_30b_shape(path: Path, layers: int) -> None:
    """In Q4_K, with a Q6_K head and F32 routers."""
    width, inner, experts, queries, keys, vocabulary = 2048, 768, 128, 4096, 512, 151936
    settings = {
        "block_count": layers,
        "context_length": 40960,
        "embedding_length": width,
        "feed_forward_length": 6144,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_q_norm": (128,),
        "attn_k_norm": (128,),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate_inp": (experts, width),
        "ffn_gate_exps": (experts, inner, width),
        "ffn_up_exps": (experts, inner, width),
        "ffn_down_exps": (experts, width, inner),
    }
    shapes = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"token_embd": (vocabulary, width), "output_norm": (width,)}
    tensors = {
        f"{name}.weight": (shape, Type.F32 if len(shape) == 1 or name.endswith("gate_inp") else Type.Q4_K)
        for name, shape in shapes.items()
    }
    tensors["output.weight"] = ((vocabulary, width), Type.Q6_K)
    write_random_gguf(path, "qwen3moe", settings, tensors, "qwen2")


def plan_deepseek_v3() -> None:
    """What the planner makes of the published safetensors at `--quantize q4`, for `ask` with 8 threads."""
    nowhere, graph = Path(), graph_of(DEEPSEEK_V3)
    assert graph.moe
    tensors = {name: StoredTensor(nowhere, 0, TENSOR_TYPES["BF16"], shape) for name, shape in graph.tensors()}
    checkpoint = Checkpoint("DeepSeek-V3", "safetensors", (), graph, tensors, "", Settings(nowhere, {}))
    planner = cpu.planner(checkpoint, threads=8)
    others = placement.process_bytes(graph.vocabulary) + library_memory.USUAL_BYTES
    print(f"Packed: {file_size(plan_layout(checkpoint, 'q4')) / 1e9:.1f} GB")
    print(f"Least memory: {(others + planner.smallest().total_bytes) / 1e9:.2f} GB")
    for budget in 12, 25:
        plan = planner.within(budget * 10**9 - others, context=4096)
        assert plan
        sizes = {
            "process and library": others,
            "KV cache": plan.kv_bytes,
            "scratch": plan.scratch_bytes,
            "head": plan.head_bytes,
            f"{len(plan.memory.layers)} pinned layers": plan.memory.layer_bytes,
            "staging slots": plan.memory.slot_bytes,
            "expert cache": plan.memory.expert_bytes,
            "all experts": plan.memory.expert_bytes + plan.disk.expert_bytes,
            "layers read for a token": plan.disk.layer_bytes,
            "experts read for a token, if routing is even": graph.moe.used / graph.moe.experts * plan.disk.expert_bytes,
        }
        print(f"Within {budget} GB:", *(f"  {name}: {size / 1e9:.2f} GB" for name, size in sizes.items()), sep="\n")
