"""llama-cpp-python, straight from its source package, on the native build of llama.cpp."""

import importlib
import os
import sys
from typing import Any

from benchmarks.peers import llama_cpp_peer


def import_llama_cpp(build: str = "native") -> Any:
    """The first call in a process decides the build."""
    if "llama_cpp" in sys.modules:
        return sys.modules["llama_cpp"]
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp_peer.tools_folder(build, tools=()))
    sys.path.append(str(llama_cpp_peer.package_folder()))
    try:
        return importlib.import_module("llama_cpp")
    finally:
        sys.path.pop()
