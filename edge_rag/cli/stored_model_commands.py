"""`edge-rag models list` and `edge-rag models delete`."""

import click

from edge_rag.cli.options import json_option
from edge_rag.cli.output import say, say_json
from edge_rag.errors import translated
from edge_rag.runtime import format_size


@click.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the language models on this machine, Ollama's and LM Studio's too, and the space that they take."""
    from edge_rag.models import stored_models

    with translated():
        models, prepared = stored_models.downloaded(), stored_models.prepared_bytes()
        unfinished = stored_models.unfinished_bytes()
    if as_json:
        return say_json({"models": models, "prepared_bytes": prepared, "unfinished_bytes": unfinished})
    width = max((len(each.model) for each in models), default=0)
    say(f"{'Model':<{width}}  Download  Prepared" if models else "No language model has been downloaded.")
    for each in models:
        ready = format_size(each.prepared_bytes) if each.prepared_bytes else "no"
        keeper = f"  in {each.kept_by}" if each.kept_by else ""
        say(f"{each.model:<{width}}{format_size(each.download_bytes):>10}{ready:>10}{keeper}")
    if (others := prepared - sum(each.prepared_bytes for each in models)) > 0:  # two names may mean one file
        say(f"\nPrepared from other files: {format_size(others)}")
    if unfinished:
        say(f"\nUnfinished downloads: {format_size(unfinished)}")
    return None


@click.command()
@click.argument("model", required=False)
@click.option("--download", is_flag=True, help="Delete the model's download too, which other programs may share.")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Delete what has been prepared from every model, and unfinished downloads.",
)
@json_option
def delete(model: str | None, download: bool, everything: bool, as_json: bool) -> None:
    """Delete what has been prepared from a model. It is made again when it is needed."""
    if everything == (model is not None) or (everything and download):
        raise click.UsageError("Name one MODEL, or use --all without --download.")
    from edge_rag.models import stored_models

    with translated():
        freed = stored_models.delete_download(model) if model and download else stored_models.delete_prepared(model)
    if as_json:
        say_json({"freed_bytes": freed})
    else:
        say(f"Freed {format_size(freed)}.")
