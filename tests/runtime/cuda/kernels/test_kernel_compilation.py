"""The compiler's verdict on every kernel, for each kind of card. The interpreter accepts code that it refuses."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SHARED_BYTES = {75: 64 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that a program may have
MULTIPLYING_TILES = {"_product", "_attend", "_log_totals", "_largest"}
IN_FLOAT32 = {"router", "type F32"}


def launched_kernels(folder):
    """The Triton functions in the source that no other calls."""
    functions = [
        node
        for path in folder.glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    called = {ast.unparse(node.func) for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)}
    return {each.name for each in functions} - called


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def compiled(request, kernels):
    """The real models' launches for every card. The weight types take turns among the cards, to save minutes."""
    turn = list(SHARED_BYTES).index(request.param)
    types = list(kernels.formats.FORMATS)[turn :: len(SHARED_BYTES)]
    pattern = f"^(?!type )|^type ({'|'.join(types)})$"
    done = subprocess.run(
        [sys.executable, "-m", "tests.runtime.cuda.kernels.compiling", str(request.param), pattern],
        cwd=request.config.rootpath,
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return request.param, [json.loads(line) for line in done.stdout.splitlines()]


def test_no_kernel_is_left_out(kernels, compiled):
    assert {each["kernel"] for each in compiled[1]} == launched_kernels(Path(kernels.tiles.__file__).parent)


def test_kernels_fit_the_card(compiled):
    capability, kernels = compiled
    for each in kernels:
        assert each["spilled"] == 0, each
        assert each["shared"] <= SHARED_BYTES[capability], each
        assert each["registers"] * each["warps"] * 32 <= 1 << 16, each


def test_tiles_meet_on_the_tensor_cores_from_ampere_on(compiled):
    capability, kernels = compiled
    for each in kernels:
        if capability >= 80 and each["kernel"] in MULTIPLYING_TILES:
            assert each["mma"] == (each["case"] not in IN_FLOAT32), each
            assert each["wide_loads"], each


def test_matvec_loads_vectors_and_keeps_subnormals(compiled):
    for each in compiled[1]:
        if each["kernel"] == "_matvec":
            assert not each["flushes"], each
            assert each["wide_loads"], each
            assert each["shared"] <= 512, each  # the final sum alone
            assert each["narrow_loads"] <= (3 if each["case"] == "arc" else 1), each  # factors, or an expert's number
