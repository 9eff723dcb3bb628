"""Which engine runs a model: the native one, or llama.cpp for a GGUF file that it cannot."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from edge_rag import devices
from edge_rag.errors import InputError, ModelError, require
from edge_rag.model_request import ModelRequest
from edge_rag.model_setup import Setup, locate, opened, plan_native
from edge_rag.progress import notify
from edge_rag.runtime import llama
from edge_rag.runtime.checkpoint import Checkpoint, is_gguf
from edge_rag.runtime.errors import ModelFault, UnsupportedModel
from edge_rag.runtime.llama.model_file import ModelFile, open_model_file

if TYPE_CHECKING:
    from edge_rag.llama_setup import LlamaSetup

NEEDS_EXTRA = f"needs the llama extra. In a clone of edge-rag, run: {llama.INSTALL}"


def plan_model(request: ModelRequest) -> Setup | LlamaSetup:
    name, found = open_model(request)
    if isinstance(found, Checkpoint):
        return plan_native(request, name, found)
    from edge_rag.llama_setup import plan_llama

    return plan_llama(request, name, found)


def open_model(request: ModelRequest) -> tuple[str, Checkpoint | ModelFile]:
    """Its name, and a checkpoint for the native engine or a file for llama.cpp."""
    if request.engine == "llama":
        require(request.model is not None, "--engine llama needs a GGUF file. Name one with --model.")
        if not llama.is_installed():
            raise ModelError(f"--engine llama {NEEDS_EXTRA}")
    elif request.engine == "native" or not (_may_be_gguf(request) and llama.is_installed()):
        devices.check_request(request)  # llama.cpp would need none of the devices' extras
    name, path = locate(request)

    lacking = None
    if request.engine != "llama":
        try:
            return name, opened(path)
        except UnsupportedModel as refusal:
            if not is_gguf(path):
                raise
            lacking = f"{name} uses {refusal.feature}, which the native engine lacks"
    elif not is_gguf(path):
        raise InputError(f"llama.cpp runs only GGUF files, and {name} is not one. Name one, or drop --engine llama.")

    file = open_model_file(path)
    if request.engine == "native":
        raise ModelError(f"{lacking}. Drop --engine native, to run it with llama.cpp.")
    if not llama.is_installed():
        raise ModelError(f"{lacking}. Running it with llama.cpp {NEEDS_EXTRA}")
    if lacking:
        notify(request.progress, f"{lacking}, so it goes to llama.cpp.")
    return name, file


def describe_llama() -> str:
    """For `doctor`."""
    if not llama.is_installed():
        return f"It {NEEDS_EXTRA}"
    from edge_rag.runtime.llama import library

    try:
        gpus = ", ".join(f"{gpu.description} ({gpu.kind})" for gpu in library.gpus()) or "no GPU"
        return f"llama-cpp-python {library.version()}, {library.instruction_set()}, {gpus}"
    except ModelFault as fault:
        return str(fault)


def _may_be_gguf(request: ModelRequest) -> bool:
    name = os.fspath(request.model or "")
    return "gguf" in name.lower() or ":" in name or os.path.isfile(os.path.expanduser(name))
