"""Compiles, with no card, what the back end itself launches. It needs a process without TRITON_INTERPRET.

It prints how many kernels warming up compiled, and then the names of any that later passes needed besides.
"""

import json
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from edge_rag.runtime.backends.cuda import driver
from tests.runtime.cuda import tiny_models as tiny
from tests.runtime.cuda.kernels.compiling import compile_instead_of_launching
from tests.support.cuda_stand_in import StandIn


def main():
    launched, cuda = compile_instead_of_launching(86), StandIn()
    cuda.get_device_capability = lambda device: (8, 6)
    driver.emulation = cuda
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tiny.make(Path(folder), tiny.QWEN, layers=3)
        with closing(tiny.load(checkpoint, tiny.placed(checkpoint, "crc"))) as engine:
            warm = {kernel.hash for kernel in launched}
            for count in 1, 3, 8, 9, 16, 17, 32, 48, 100:
                engine.backend.forward(tiny.TOKENS[:count], 7, np.empty((min(count, 16), 96), np.float32))
    print(json.dumps([len(warm), sorted({kernel.name for kernel in launched if kernel.hash not in warm})]))


if __name__ == "__main__":
    main()
