"""Measures how fast the CPU pool works through weights in RAM."""

import time
from contextlib import closing

import numpy as np

from strata.backends.host import Host
from strata.backends.memory import Memory, address_of, bytes_at
from strata.backends.steps import Matmul, Matrix
from strata.pack.formats import by_name

_ROWS, _COLS, _PASSES = 1 << 16, 2048, 3  # 136 MiB: past the caches of most processors


def pool_bytes_per_s(threads: int, simd: str) -> float:
    format = by_name("Q8_0")
    size = _ROWS * format.bytes_of(_COLS)
    x, y = np.ones(_COLS, np.float32), np.empty(_ROWS, np.float32)
    with closing(Memory()) as memory, closing(Host(threads, simd)) as host:
        weights = Matrix(memory.allocate_ram(size), format.id, _ROWS, _COLS, format.bytes_of(_COLS))
        bytes_at(weights.data, size)[:] = 0x21
        calls = host.calls([Matmul.of([(weights, address_of(y))], address_of(x), 1)])

        def pass_s() -> float:
            start = time.perf_counter()
            host.replay(calls)
            return time.perf_counter() - start

        return size / min(pass_s() for _ in range(_PASSES))
