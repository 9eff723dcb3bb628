"""`edge-rag models plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from edge_rag.cli.model_options import model_arguments, placement_options
from edge_rag.cli.options import json_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated
from edge_rag.sizes import format_size

if TYPE_CHECKING:
    from edge_rag.llama_setup import LlamaSetup
    from edge_rag.model_setup import Setup

_PLACES = {"gpu": "On the card", "memory": "In memory", "disk": "Left on the disk"}


@click.command()
@click.argument("model", required=False)
@click.option("--no-library", is_flag=True, help="Plan for `generate`, which needs no room for searching.")
@json_option
@placement_options
def plan(no_library: bool, as_json: bool, **options: Any) -> None:
    """Show where a model's memory would go, and the speed to expect. Nothing is loaded."""
    from edge_rag.engines import plan_model
    from edge_rag.model_request import ModelRequest
    from edge_rag.model_setup import Setup
    from edge_rag.runtime.devices import Part

    with ProgressDisplay() as progress, translated():
        setup = plan_model(ModelRequest(**model_arguments(**options), with_library=not no_library, progress=progress))
        placement = setup.placement
        parts = [
            Part("Python and the tokenizer" if isinstance(setup, Setup) else "Python", placement.process_bytes),
            Part("Embedder, reranker and library", placement.library_bytes),
            *placement.plan.parts(),
        ]
        findings: dict[str, Any] = {
            "model": setup.name,
            "device": setup.device,
            "budget_bytes": placement.budget,
            "context": placement.plan.context,
            "parts": [vars(part) for part in parts if part.bytes],
            **(_natively(setup) if isinstance(setup, Setup) else _with_llama_cpp(setup)),
        }
    if as_json:
        say_json(findings)
    else:
        _print(findings)


def _with_llama_cpp(setup: LlamaSetup) -> dict[str, Any]:
    from edge_rag.llama_setup import HEAD_REASON

    return {"engine": "llama", "head": "dense", "head_reason": HEAD_REASON, "layers": setup.file.layers}


def _natively(setup: Setup) -> dict[str, Any]:
    head = setup.heads.foreseen(setup.placement.model_room)
    return {
        "engine": "native",
        "head": head.kind,
        "head_reason": head.reason,
        "layers": setup.checkpoint.config.layers,
        **(_on_the_cpu(setup) if setup.device == "cpu" else {}),
    }


def _on_the_cpu(setup: Setup) -> dict[str, Any]:
    from edge_rag.runtime.estimate import estimate

    placement, chosen = setup.placement, setup.placement.cpu_plan
    return {
        "pinned_layers": chosen.pinned_layers,
        "slots": len(chosen.slots),
        "streamed_bytes_per_pass": chosen.streamed_bytes,
        "absent_expert_bytes": chosen.absent_expert_bytes,
        "bytes": {
            "process": placement.process_bytes,
            "library": placement.library_bytes,
            "kv": chosen.kv_bytes,
            "scratch": chosen.scratch_bytes,
            "head": chosen.head_bytes,
            "layers": chosen.pinned_bytes,
            "slots": chosen.slot_bytes,
            "experts": chosen.expert_bytes,
            "draft": chosen.draft_bytes,
            "total": placement.total_bytes,
        },
        "expected": vars(estimate(setup.checkpoint, chosen, setup.threads)),
    }


def _print(findings: dict[str, Any]) -> None:
    budget = format_size(findings["budget_bytes"])
    say(f"{findings['model']} on {findings['device']}, {findings['layers']} layers, within {budget}")
    for place, heading in _PLACES.items():
        if sizes := [(part["label"], part["bytes"]) for part in findings["parts"] if part["place"] == place]:
            say(f"\n{heading}")
            for label, size in (*sizes, ("Total", sum(size for _, size in sizes))):
                say(f"  {label:<34}{format_size(size):>8}")
    say(f"\nThe output head is {findings['head']}. {findings['head_reason']}")
    if not (expected := findings.get("expected")):
        say("Speed is estimated only for the native engine on the CPU.")
        return
    disk = expected["disk_bytes_per_s"]
    say(f"The disk gives {format_size(disk)} a second." if disk else "Everything stays in memory.")
    say(
        f"Expect about {_rate(expected['prefill_tokens_per_s'])} tokens a second reading a prompt, and "
        f"{_rate(expected['decode_tokens_per_s'])} writing, before speculation."
    )


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
