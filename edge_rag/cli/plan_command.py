"""`edge-rag models plan`."""

from typing import Any

import click

from edge_rag.cli.model_options import placement_options
from edge_rag.cli.options import json_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated
from edge_rag.runtime import format_size

_PLACES = {"gpu": "On the card", "memory": "In memory", "disk": "Left on the disk"}


@click.command()
@click.argument("model", required=False)
@click.option("--no-library", is_flag=True, help="Plan for `generate`, which needs no room for searching.")
@json_option
@placement_options
def plan(no_library: bool, as_json: bool, **options: Any) -> None:
    """Show where a model's memory would go, and the speed to expect. Nothing is loaded."""
    from edge_rag import runtime, settings
    from edge_rag.models.opening import open_model

    with ProgressDisplay() as progress, translated():
        asked = settings.model_options(**options, with_library=not no_library, progress=progress)
        findings = runtime.plan_model(open_model(asked, trial=False))
    if as_json:
        say_json(findings)
    else:
        _print(findings)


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
