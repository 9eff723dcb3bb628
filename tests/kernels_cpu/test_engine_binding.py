"""No call from Python reaches outside an array: it works, or it raises."""

import contextlib
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action, Machine
from tests.kernels_cpu.harness import (
    FLOAT_TYPES,
    LEVELS,
    NO_LENGTHS,
    SCALE_BYTES,
    blank,
    every_level,
    pack,
    random_rows,
    run,
)

MACHINE = Machine(LEVELS[-1], 1)


def zeros(size):
    return np.zeros(size, np.uint8)


def matrix(rows=16, columns=32):
    return _engine.matrix("Q4_0", rows, columns, zeros(_engine.packed_bytes("Q4_0", rows, columns)))


def attend(lengths, tokens=2):
    cache = _engine.kv_cache("f16", 1, 16, 8, zeros(_engine.kv_bytes("f16", 1, 16, 8)))
    run(MACHINE, Action.ATTEND, [blank(tokens, 16) for _ in range(4)], cache=cache, lengths=lengths)


def read_only(array):
    array.flags.writeable = False
    return array


REFUSED = {
    "an unknown level": lambda: Machine("sse9", 1),
    "no threads": lambda: Machine(LEVELS[-1], 0),
    "an unknown type": lambda: _engine.packed_bytes("Q9", 16, 32),
    "part of a block": lambda: _engine.packed_bytes("Q4_K", 16, 32),
    "a huge matrix": lambda: _engine.packed_bytes("F32", 2**31 - 1, 2**31 - 1),
    "too few bytes": lambda: _engine.matrix("Q4_0", 16, 32, zeros(288)),
    "unaligned bytes": lambda: _engine.matrix("Q4_0", 64, 32, zeros(1153)[1:]),
    "a small cache": lambda: _engine.kv_cache("f16", 1, 16, 8, zeros(256)),
    "an odd head": lambda: _engine.kv_bytes("f16", 1, 24, 8),
    "a wide head": lambda: _engine.kv_bytes("f16", 1, 528, 8),
    "a narrow input": lambda: run(MACHINE, Action.LINEAR, [blank(1, 16), blank(1, 16)], [matrix()]),
    "a narrow output": lambda: run(MACHINE, Action.LINEAR, [blank(1, 32), blank(1, 8)], [matrix()]),
    "a short output": lambda: run(MACHINE, Action.LINEAR, [blank(2, 32), blank(1, 16)], [matrix()]),
    "a read-only output": lambda: run(MACHINE, Action.LINEAR, [blank(1, 32), read_only(blank(1, 16))], [matrix()]),
    "very many matrices": lambda: run(MACHINE, Action.LINEAR, [blank(1, 32), *[blank(1, 16)] * 65], [matrix()] * 65),
    "a strided buffer": lambda: run(MACHINE, Action.ADD, [blank(2, 32)[:, ::2], blank(2, 16)]),
    "doubles": lambda: run(MACHINE, Action.ADD, [np.zeros((1, 16)), blank(1, 16)]),
    "no buffer": lambda: _engine.operation(Action.ADD, [None, None], []),
    "no weight": lambda: _engine.step([], [None]),
    "no step": lambda: MACHINE.run((None,), 1, NO_LENGTHS, 1),
    "an unmade step": lambda: MACHINE.run((_engine.Step.__new__(_engine.Step),), 1, NO_LENGTHS, 1),
    "a matrix as a vector": lambda: run(MACHINE, Action.BIAS, [blank(1, 32)], [matrix()]),
    "an empty slot": lambda: _engine.step([_engine.operation(Action.BIAS, [blank(1, 16)], [1])], [matrix()]),
    "attention without a cache": lambda: run(MACHINE, Action.ATTEND, [blank(1, 16)] * 4),
    "a full cache": lambda: attend([7]),
    "a negative length": lambda: attend([-1]),
    "too few lengths": lambda: attend([]),
    "a row past the end": lambda: MACHINE.read_rows(matrix(), [16], blank(1, 32)),
    "a negative row": lambda: MACHINE.read_rows(matrix(), [-1], blank(1, 32)),
    "short source rows": lambda: pack(MACHINE, "Q4_0", zeros((16, 17)), 32),
    "requantizing": lambda: pack(MACHINE, "Q4_0", zeros((16, 18)), 32, to="Q8_0"),
    "a type without a quantizer": lambda: pack(MACHINE, "F32", zeros((16, 1024)), 256, to="Q2_K"),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
@pytest.mark.filterwarnings("ignore:nanobind")
def test_what_does_not_fit_is_refused(call):
    with pytest.raises((ValueError, TypeError)):
        call()


@every_level
def test_random_operations_on_random_bytes_stay_within_their_buffers(level):
    rng, machine, completed = np.random.default_rng(0), Machine(level, 2), set()

    def noise(size):
        return rng.integers(0, 256, size, np.uint8)

    def weight(width):
        if rng.random() < 0.4:
            return _engine.vector(noise(4 * width()).view(np.float32))
        shape = (str(rng.choice([*FLOAT_TYPES, *SCALE_BYTES])), width(), width())
        return _engine.matrix(*shape, noise(_engine.packed_bytes(*shape)))

    operands = {
        Action.NORM: (2, 1),
        Action.LINEAR: (3, 2),
        Action.GATED_LINEAR: (2, 2),
        Action.BIAS: (1, 1),
        Action.ATTEND: (4, 0),
        Action.HEAD_LINEAR: (2, 1),
        Action.ATTEND_MLA: (5, 0),
        Action.DELTA_RULE: (4, 3),
    }
    for _ in range(1500):
        action, tokens, usual = rng.choice(list(Action)), int(rng.integers(1, 20)), int(rng.choice([16, 32, 256]))
        counts = np.add(operands.get(action, (2, 0)), rng.choice([0, -1, 1], 2, p=[0.9, 0.05, 0.05]))

        def width(usual=usual):
            return usual if rng.random() < 0.9 else int(rng.choice([0, 1, 16, 24, 512]))

        is_recurrent, setting = action == Action.DELTA_RULE, int(rng.choice([0, 0, 0, 0, 0, 1, 3, 4, 16, 32, -1]))
        widths = [64, 1, 1, 32, 1] if is_recurrent else [usual] * 6

        # Each buffer lies between two guard rows.
        guarded = [np.full((tokens + 2, width(each)), 7, np.float32) for each in widths[: counts[0]]]
        with contextlib.suppress(ValueError):
            window = int(rng.choice([0, 0, 0, 1, 40, 70]))
            shape = (str(rng.choice(["f16", "q8"])), 1, width(), 64 if window else 70)
            cache = _engine.joined_kv_cache([_engine.kv_cache(*shape, noise(_engine.kv_bytes(*shape)))], window)
            operation = _engine.operation(action, [rows[1:-1] for rows in guarded], range(counts[1]), 0, setting)
            lengths = rng.integers(-5, 70, 1, np.int32)
            if is_recurrent:
                memory = noise(_engine.recurrence_bytes(1, 1, 16, 32, 2, _engine.MOST_PENDING))
                memory[:4].view(np.int32)[0] = rng.integers(-5, 30)  # the tokens that it has taken in
                vectors = [_engine.vector(noise(4 * width(each)).view(np.float32)) for each in (128, 1, 1)]
                step = _engine.step([operation], vectors, None, _engine.recurrence(1, 1, 16, 32, 2, True, memory))
            else:
                step = _engine.step([operation], [weight(width) for _ in range(counts[1])], cache)
            machine.run((step,), tokens, lengths, int(rng.integers(0, tokens + 2)))
            completed.add(action)
        assert all((rows[[0, -1]] == 7).all() for rows in guarded)
    assert completed == set(Action)


def test_a_step_keeps_its_arrays_alive():
    output = blank(1, 1 << 20)
    weight = _engine.vector(np.ones(1 << 20, np.float32))
    operation = _engine.operation(Action.NORM, [np.full_like(output, 2), output], [0])
    step = _engine.step([operation], [weight])
    del weight, operation
    gc.collect()
    litter = [np.full_like(output, 9) for _ in range(4)]
    MACHINE.run((step,), 1, NO_LENGTHS, 1)
    assert (output == 1).all() and len(litter) == 4


def test_threads_take_turns_on_one_machine():
    rng, machine = np.random.default_rng(0), Machine(LEVELS[0], 4)
    weight = pack(machine, "Q4_K", random_rows(rng, "Q4_K", 512, 512)[0], 512)
    inputs = [rng.standard_normal((tokens % 20 + 1, 512), np.float32) for tokens in range(100)]

    def product(x):
        return run(machine, Action.LINEAR, [x, blank(len(x), 512)], [weight])

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(product, inputs))
    np.testing.assert_array_equal(np.concatenate(results), product(np.concatenate(inputs)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_can_use_or_drop_a_machine():
    script = """import os, time
from edge_rag.kernels_cpu._engine import Machine
used, unused = Machine("portable", 3), Machine("portable", 3)
expected = used.multiply_in_cache(5)
time.sleep(0.1)
if os.fork() == 0:
    print(used.multiply_in_cache(5) == expected)
    del used, unused
else:
    os.wait()"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True\n"


@pytest.mark.parametrize(
    ("variable", "found"),
    [("EDGE_RAG_EXPECTED_KERNELS", " ".join(LEVELS)), ("EDGE_RAG_EXPECTED_BUILD", str(Path(_engine.__file__).parent))],
    ids=["levels", "build"],
)
def test_a_special_run_tests_what_it_means_to(variable, found):
    if variable not in os.environ:
        pytest.skip("only .ci/full knows what to expect")
    assert found == os.environ[variable]
