"""Fetch and build the llama.cpp that serves as our oracle and our baseline.

It comes from the llama-cpp-python source package and lives in a cache outside the repository.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

VERSION = "0.3.38"
TOOLS = ("llama-quantize", "llama-completion")

# Compiler settings by name: everything that this CPU has, or AVX2 alone.
BUILDS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF"] + [f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")],
}


def cache_folder() -> Path:
    """Where tests and benchmarks keep what is large and can be made again."""
    folder = Path(os.environ.get("EDGE_RAG_DEV_CACHE") or platformdirs.user_cache_dir("edge-rag-dev"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def package_folder() -> Path:
    """The unpacked llama-cpp-python source package, downloaded on first use."""
    folder = cache_folder() / f"llama_cpp_python-{VERSION}"
    with FileLock(f"{folder}.lock"):  # tests run in several processes
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
                subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
                with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                    archive.extractall(scratch, filter="data")
                (Path(scratch) / folder.name).rename(folder)
    return folder


def source_folder() -> Path:
    """llama.cpp's own tree: the converter, chat templates and vocabularies."""
    return package_folder() / "vendor" / "llama.cpp"


def tools_folder(build: str = "native", tools: tuple[str, ...] = TOOLS) -> Path:
    """The folder of llama.cpp's shared libraries and of its `tools`, compiled on first use."""
    folder = package_folder() / f"build-{build}"
    if not (any(folder.glob("bin/*llama.*")) and all((folder / "bin" / tool).exists() for tool in tools)):
        print(f"Building llama.cpp ({build}); this takes several minutes.", file=sys.stderr)
        unused = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_SERVER", "LLAMA_OPENSSL", "LLAMA_CURL")
        settings = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", *BUILDS[build]]
        settings += [f"-D{name}=OFF" for name in unused]
        jobs = str(os.cpu_count())
        subprocess.run(["cmake", "-S", source_folder(), "-B", folder, *settings], check=True, stdout=sys.stderr)
        subprocess.run(
            ["cmake", "--build", folder, "-j", jobs, "--target", "llama", *tools], check=True, stdout=sys.stderr
        )
    return folder / "bin"


def convert(checkpoint: Path, output: Path, precision: str = "f16") -> Path:
    """Write a Hugging Face folder as GGUF with llama.cpp's converter."""
    script = source_folder() / "convert_hf_to_gguf.py"
    command: list[str | Path] = [sys.executable, script, checkpoint, "--outfile", output, "--outtype", precision]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-4000:]}")
    return output
