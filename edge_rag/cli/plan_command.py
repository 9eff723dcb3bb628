"""`edge-rag models plan`."""

from typing import Any

import click

from edge_rag.cli.model_options import model_arguments, placement_options
from edge_rag.cli.options import json_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated
from edge_rag.sizes import format_size


@click.command()
@click.argument("model", required=False)
@click.option("--no-library", is_flag=True, help="Plan for `generate`, which needs no room for searching.")
@json_option
@placement_options
def plan(no_library: bool, as_json: bool, **options: Any) -> None:
    """Show where a model's memory would go, and the speed to expect. Nothing is loaded."""
    from edge_rag.model_setup import set_up
    from edge_rag.runtime.native.estimate import estimate

    with ProgressDisplay() as progress, translated():
        setup = set_up(**model_arguments(**options), with_library=not no_library, progress=progress)
        placement, chosen = setup.placement, setup.placement.plan
        speed = estimate(setup.checkpoint, chosen, setup.threads)
        head = setup.heads.foreseen(placement.model_room)
        findings: dict[str, Any] = {
            "model": setup.name,
            "budget_bytes": placement.budget,
            "context": chosen.context,
            "head": head.kind,
            "head_reason": head.reason,
            "layers": setup.checkpoint.config.layers,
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
            "expected": vars(speed),
        }
    if as_json:
        say_json(findings)
    else:
        _print(findings)


def _print(findings: dict[str, Any]) -> None:
    labels = {
        "process": "Python and the tokenizer",
        "library": "Embedder, reranker and library",
        "kv": f"KV cache, {findings['context']:,} tokens",
        "scratch": "Scratch",
        "head": f"Output head, {findings['head']}",
        "layers": f"Pinned layers, {findings['pinned_layers']} of {findings['layers']}",
        "slots": f"Staging slots, {findings['slots']}",
        "experts": "Experts",
        "draft": "Draft model",
        "total": "Total",
    }
    say(f"{findings['model']} within {format_size(findings['budget_bytes'])}\n")
    for part, size in findings["bytes"].items():
        if size:
            say(f"  {labels[part]:<34}{format_size(size):>8}")
    say()
    say(f"The output head is {findings['head']}. {findings['head_reason']}")
    expected = findings["expected"]
    if streamed := findings["streamed_bytes_per_pass"]:
        say(f"Each pass reads {format_size(streamed)} of layers from the disk.")
    if absent := findings["absent_expert_bytes"]:
        say(f"{format_size(absent)} of experts stay on the disk, and are read when a token needs them.")
    disk = expected["disk_bytes_per_s"]
    say(f"The disk gives {format_size(disk)} a second." if disk else "Everything stays in memory.")
    say(
        f"Expect about {_rate(expected['prefill_tokens_per_s'])} tokens a second reading a prompt, and "
        f"{_rate(expected['decode_tokens_per_s'])} writing, before speculation."
    )


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
