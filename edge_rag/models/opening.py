"""Hands the runtime what it needs to open a model: the files, and this program's folders."""

import os
from functools import partial

from edge_rag import paths, runtime, stored_kv
from edge_rag.models import default_model, library_memory, model_files, restore_adapters
from edge_rag.runtime import Host, ModelFiles, Options, Setup, device_choice
from edge_rag.version import VERSION


def open_model(options: Options) -> Setup:
    """The model is chosen, and downloaded, if need be."""
    runtime.check_options(options)
    model = locate(options)
    draft = None if options.draft is None else named(options.draft, options)
    return runtime.open_model(model, draft, options, host(library_memory.needed() if options.with_library else 0))


def locate(options: Options) -> ModelFiles:
    if options.model is not None:
        return named(options.model, options)
    return default_model.choose(options, partial(device_choice.gpu_bytes, options, host()))


def named(model: os.PathLike[str] | str, options: Options) -> ModelFiles:
    name = os.fspath(model)
    return ModelFiles(name, model_files.locate(name, offline=options.offline, progress=options.progress))


def host(reserved_bytes: int = 0) -> Host:
    folders = paths.packed_folder(), stored_kv.folder(), paths.cache_folder() / "devices"
    return Host(VERSION, *folders, reserved_bytes, [restore_adapters.own_folder()], restore_adapters.published_on_disk)
