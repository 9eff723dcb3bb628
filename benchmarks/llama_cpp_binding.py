"""llama-cpp-python, straight from its source package, on the native build of llama.cpp."""

import importlib
import os
import sys
from typing import Any

from benchmarks import llama_cpp_peer


def import_llama_cpp() -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp_peer.tools_folder())
    sys.path.append(str(llama_cpp_peer.package_folder()))
    try:
        return importlib.import_module("llama_cpp")
    finally:
        sys.path.pop()
