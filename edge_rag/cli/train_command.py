"""The command that trains a RestoreKV adapter."""

from pathlib import Path

import click

from edge_rag.cli.model_options import flag
from edge_rag.cli.options import expanded, json_option, offline_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated


@click.command("train-restore", short_help="Train an adapter that mends compressed documents.")
@click.argument("files", nargs=-1, required=True, type=Path, metavar="PATH...", callback=expanded)
@flag("model")
@flag("quantize")
@click.option("--output", type=Path, metavar="FOLDER", help="Default: your data folder, where `pin` finds it.")
@click.option("--contexts", type=click.IntRange(2), default=28, metavar="N", help="Texts to learn from (default 28).")
@click.option(
    "--context-tokens", type=click.IntRange(64), default=1600, metavar="N", help="The longest (default 1600)."
)
@click.option("--questions", type=click.IntRange(3, 1000), default=24, metavar="N", help="For each text (default 24).")
@click.option("--steps", type=click.IntRange(1), default=500, metavar="N", help="Of three questions (default 500).")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default 0.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where the steps run.")
@flag("threads")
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
    from edge_rag import paths, runtime, settings
    from edge_rag.cli.training_text import read_passages
    from edge_rag.models.opening import host, locate

    course = runtime.Course(**sizes)
    with ProgressDisplay() as progress, translated():
        passages, device = read_passages(files), runtime.require_torch(device)
        chosen = settings.model_options(model=model, quantize=quantize, threads=threads)
        options = runtime.Options(
            chosen.model,
            quantize=chosen.quantize,
            threads=chosen.threads,
            head="dense",
            device="cpu",
            engine="native",
            context=course.context,
            offline=offline,
            progress=progress,
        )
        setup = runtime.open_model(locate(options), None, options, host())
        work = paths.cache_folder() / "restore-training"
        trained = runtime.train_adapter(setup, passages, course, device, output, work)
    if as_json:
        return say_json(trained)
    say("KL divergence from the full cache's answers, on texts that were not trained on:")
    for row in trained.divergence:
        say(f"  {row['kept']:4.0%} kept: {row['without']:.3f} without the adapter, {row['with']:.3f} with it")
    use = f"is used up to {trained.most_kept:.0%} kept" if trained.most_kept else "did not help, and will not be used"
    return say(f"The adapter is in {trained.folder}. It {use}.")
