"""The command that trains a RestoreKV adapter."""

from pathlib import Path

import click

from edge_rag.cli.options import json_option, offline_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated


@click.command("train-restore", short_help="Train an adapter that mends compressed documents.")
@click.argument("files", nargs=-1, required=True, type=Path, metavar="PATH...")
@click.option("--model", metavar="MODEL", help="A GGUF file, a Hugging Face folder or repo[:quantization].")
@click.option("--quantize", type=click.Choice(["q4", "q8", "none"]), help="For safetensors (default q4).")
@click.option("--output", type=Path, metavar="FOLDER", help="Default: your data folder, where `pin` finds it.")
@click.option("--contexts", type=click.IntRange(2), default=28, metavar="N", help="Texts to learn from (default 28).")
@click.option(
    "--context-tokens", type=click.IntRange(64), default=1600, metavar="N", help="The longest (default 1600)."
)
@click.option("--questions", type=click.IntRange(3, 1000), default=24, metavar="N", help="For each text (default 24).")
@click.option("--steps", type=click.IntRange(1), default=500, metavar="N", help="Of three questions (default 500).")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default 0.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where the steps run.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Default: the cores that this process may use.")
@offline_option
@json_option
def train_restore(
    files: tuple[Path, ...],
    model: str | None,
    quantize: str | None,
    output: Path | None,
    device: str,
    threads: int | None,
    offline: bool,
    as_json: bool,
    **sizes: int,
) -> None:
    """Train a RestoreKV adapter for a model on the text in PATH, which should be varied prose.

    If it is stopped, the same command resumes it.
    """
    from edge_rag import restore_training, settings
    from edge_rag.model_setup import set_up
    from edge_rag.runtime.kv.training.examples import ROOM

    weights: str = quantize or settings.get("quantize") or "q4"
    course = restore_training.Course(**sizes)
    with ProgressDisplay() as progress, translated():
        passages = restore_training.read_passages(files)
        device = restore_training.require_torch(device)
        setup = set_up(
            model or settings.get("model"),
            quantize=weights,
            head="dense",
            device="cpu",
            threads=threads or settings.get("threads"),
            context=course.context_tokens + ROOM,
            with_library=False,
            offline=offline,
            progress=progress,
        )
        trained = restore_training.train(setup, weights, passages, course, device, output, progress)
    if as_json:
        return say_json(trained)
    say("KL divergence from the full cache's answers, on texts that were not trained on:")
    for row in trained.divergence:
        say(f"  {row['kept']:4.0%} kept: {row['without']:.3f} without the adapter, {row['with']:.3f} with it")
    use = f"is used up to {trained.most_kept:.0%} kept" if trained.most_kept else "did not help, and will not be used"
    return say(f"The adapter is in {trained.folder}. It {use}.")
