"""The second engine: llama.cpp, through llama-cpp-python, for the GGUF files that the native engine cannot run."""

from importlib.util import find_spec

INSTALL = 'pip install ".[llama]"'


def is_installed() -> bool:
    return find_spec("llama_cpp") is not None
