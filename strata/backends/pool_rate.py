"""Measures how fast the CPU pool works through weights in RAM."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from strata.backends.host import Host
from strata.backends.memory import Memory, address_of, bytes_at
from strata.backends.steps import Matmul, Matrix
from strata.pack.formats import by_name

_COLS, _PASSES = 2048, 3
_BYTES = 136 << 20  # past the caches of most processors


@contextmanager
def pool_work(threads: int, simd: str, size: int) -> Iterator[Callable[[], float]]:
    """Yields a function that has a pool multiply about that many bytes of weights, and returns its seconds."""
    format = by_name("Q8_0")
    row_bytes = format.bytes_of(_COLS)
    rows = -(-size // row_bytes)
    x, y = np.ones(_COLS, np.float32), np.empty(rows, np.float32)
    with closing(Memory()) as memory, closing(Host(threads, simd)) as host:
        weights = Matrix(memory.allocate_ram(rows * row_bytes), format.id, rows, _COLS, row_bytes)
        bytes_at(weights.data, rows * row_bytes)[:] = 0x21
        calls = host.calls([Matmul.of([(weights, address_of(y))], address_of(x), 1)])

        def pass_s() -> float:
            start = time.perf_counter()
            host.replay(calls)
            return time.perf_counter() - start

        yield pass_s


def pool_bytes_per_s(threads: int, simd: str) -> float:
    with pool_work(threads, simd, _BYTES) as pass_s:
        return _BYTES / min(pass_s() for _ in range(_PASSES))
