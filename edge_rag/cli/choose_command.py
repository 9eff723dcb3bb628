"""`edge-rag models choose`."""

from dataclasses import replace
from typing import Any

import click

from edge_rag.cli.model_options import flag
from edge_rag.cli.options import json_option, unsettled_offline_option
from edge_rag.cli.output import say, say_json, warn
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import translated


@click.command(short_help="Choose the default model again.")
@flag("memory")
@flag("device")
@unsettled_offline_option
@json_option
def choose(as_json: bool, **options: Any) -> None:
    """Choose the default model again: the best that suits this machine now. It is downloaded, prepared and tried."""
    from edge_rag import paths, settings
    from edge_rag.models import default_model, model_files
    from edge_rag.models.opening import locate

    with ProgressDisplay() as progress, translated(paths.packed_folder()):
        asked = settings.model_options(**options, progress=progress)
        former = default_model.remembered(asked.budget)
        chosen = locate(replace(asked, model=None), again=True)
        left = model_files.on_disk(former) if former and former != chosen.name else None
    if as_json:
        say_json({"model": chosen.name, "former": former})
    else:
        say(f"The default is {'still ' * (former == chosen.name)}{chosen.name}.")
    if left and not model_files.keeper(left):
        warn(f"Note: {former} is still on disk. `edge-rag models delete {former} --download` frees its space.")
    if asked.model is not None:
        warn(f"Note: your settings name {asked.model}, which is used in its place. Remove that setting.")
