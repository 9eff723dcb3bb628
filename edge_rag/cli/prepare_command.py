"""`edge-rag models prepare`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from edge_rag.cli.model_options import flag, placement_options
from edge_rag.cli.options import json_option, library_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import InputError, translated
from edge_rag.runtime import format_size


@click.command(short_help="Pack a model, and fit its compressed output head thoroughly.")
@click.argument("model", required=False)
@click.option(
    "--calibrate",
    "sources",
    multiple=True,
    metavar="PATH",
    help="Fit to your own text too: a file, a folder, a library's file, or the word `library`. May be repeated.",
)
@flag("pack")
@library_option
@json_option
@placement_options
def prepare(sources: tuple[str, ...], library_file: Path | None, as_json: bool, **options: Any) -> None:
    """Do now what loading MODEL (or the default) would otherwise do later, and fit its output head thoroughly."""
    from edge_rag import paths, runtime, settings
    from edge_rag.cli import calibration_text
    from edge_rag.models.opening import open_model

    with ProgressDisplay() as progress:
        with translated():
            asked = settings.model_options(**options, with_library=False, progress=progress)
            if sources and asked.head == "dense":
                raise InputError("--calibrate is for the compressed head. Drop it, or --head dense.")
            setup = open_model(asked)
            if sources and setup.engine == "llama":
                raise InputError("--calibrate is for the compressed head, which llama.cpp lacks. Drop it.")
            texts = calibration_text.excerpts(sources, library_file, progress) if sources else None
        with translated(paths.packed_folder()):
            fitted = setup.fit_head(texts)
            with closing(runtime.load_model(setup)) as session:
                kind, reason = session.loaded.head, session.loaded.head_reason

    if as_json:
        say_json({"model": setup.name, "head": kind, "reason": reason, **fitted})
    elif setup.engine == "llama":  # it needs no copy and no head; what is done once is the check that it loads
        say(f"{setup.name} is prepared: llama.cpp loads it from its file as it is.")
    elif kind == "dense":
        say(f"{setup.name} is prepared, with its dense output head. {reason}")
    else:
        sizes = f"{format_size(fitted['bytes']['arc'])} in place of {format_size(fitted['bytes']['dense'])}"
        say(f"{setup.name} is prepared, with a compressed output head of {sizes}. {reason}")
