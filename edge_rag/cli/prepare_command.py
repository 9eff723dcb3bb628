"""`edge-rag models prepare`."""

from pathlib import Path
from typing import Any

import click

from edge_rag.cli.model_options import model_arguments, pack_option, placement_options
from edge_rag.cli.options import json_option, library_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import InputError, translated
from edge_rag.sizes import format_size


@click.command(short_help="Pack a model, and fit its compressed output head thoroughly.")
@click.argument("model", required=False)
@click.option(
    "--calibrate",
    "sources",
    multiple=True,
    metavar="PATH",
    help="Fit to your own text too: a file, a folder, a library's file, or the word `library`. May be repeated.",
)
@pack_option
@library_option
@json_option
@placement_options
def prepare(sources: tuple[str, ...], library_file: Path | None, as_json: bool, **options: Any) -> None:
    """Do now what loading MODEL (or the default) would otherwise do later, and fit its output head thoroughly."""
    from edge_rag import Model, calibration_text, paths
    from edge_rag.engines import open_model
    from edge_rag.heads import Heads
    from edge_rag.model_request import ModelRequest
    from edge_rag.model_setup import set_up
    from edge_rag.runtime.checkpoint import Checkpoint

    arguments = model_arguments(**options)
    pack = arguments.pop("pack", True)
    wanted, quantize = arguments.get("head", "auto"), arguments.get("quantize", "q4")
    if sources and wanted == "dense":
        raise InputError("--calibrate is for the compressed head. Drop it, or --head dense.")
    with ProgressDisplay() as progress, translated():
        arguments["model"], found = open_model(ModelRequest(**arguments, progress=progress))
    if not isinstance(found, Checkpoint):
        if sources:
            raise InputError("--calibrate is for the compressed head, which llama.cpp lacks. Drop it.")
        _try_with_llama_cpp(arguments | {"engine": "llama", "pack": pack}, as_json)
        return
    with ProgressDisplay() as progress:
        with translated():
            texts = calibration_text.excerpts(sources, library_file, progress) if sources else None
        with translated(paths.packed_folder()):
            # Planned as if the compressed head were there already, since the dense one might not fit. The CPU fits it.
            planned: dict[str, Any] = arguments | {"head": "dense" if wanted == "dense" else "arc", "device": "cpu"}
            setup, record = set_up(**planned, with_library=False, progress=progress), None
            heads = Heads(setup.name, setup.checkpoint, wanted, quantize=quantize, threads=setup.threads)
            if not heads.ruled_out():
                record = heads.fitter(setup.placement.model_room, pack, progress).thorough(texts)
                heads.forget_gathered()
        with Model(**arguments, pack=pack, with_library=False, progress=progress) as model:
            kind, reason = model.head, model.head_reason

    if as_json:
        check = {"tokens": record.tokens, **vars(record.check), "passed": record.check.passed} if record else None
        sizes = {"arc": heads.arc_bytes, "dense": heads.dense_bytes}
        say_json({"model": setup.name, "head": kind, "reason": reason, "bytes": sizes, "fit": check})
    elif kind == "dense":
        say(f"{setup.name} is prepared, with its dense output head. {reason}")
    else:
        sizes_text = f"{format_size(heads.arc_bytes)} in place of {format_size(heads.dense_bytes)}"
        say(f"{setup.name} is prepared, with a compressed output head of {sizes_text}. {reason}")


def _try_with_llama_cpp(arguments: dict[str, Any], as_json: bool) -> None:
    """It needs no copy and no head. What is done once is the check that it can load the file."""
    from edge_rag import Model

    with ProgressDisplay() as progress, Model(**arguments, with_library=False, progress=progress) as model:
        name, reason = model.name, model.head_reason
    if as_json:
        say_json({"model": name, "head": "dense", "reason": reason, "bytes": None, "fit": None})
    else:
        say(f"{name} is prepared: llama.cpp loads it from its file as it is.")
