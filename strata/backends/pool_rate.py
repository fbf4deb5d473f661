"""Measures how fast the CPU pool works through weights in RAM."""

import time
from contextlib import closing

import numpy as np

from strata.backends.host import Calls, Host
from strata.backends.memory import Memory, address_of, bytes_at
from strata.backends.steps import Matmul, Matrix
from strata.pack.formats import Format, by_name

_BYTES = 160 << 20  # past the caches of most processors
_COLS, _SECONDS = 2048, 0.05


def pool_bytes_per_s(threads: int, simd: str, formats: tuple[str, ...] = ("Q8_0",)) -> float:
    """For one token, over an equal number of weights in each format."""
    types = [by_name(name) for name in formats]
    rows = _BYTES // sum(each.bytes_of(_COLS) for each in types)
    x, y = np.ones(_COLS, np.float32), np.empty(rows, np.float32)
    with closing(Memory()) as memory, closing(Host(threads, simd)) as host:
        start = address = random_weights(memory, _BYTES)
        steps = []
        for each in types:
            steps.append(Matmul.of([(matrix_at(address, each, rows, _COLS), address_of(y))], address_of(x), 1))
            address += rows * each.bytes_of(_COLS)
        return (address - start) / best_pass_s(host, host.calls(steps), _SECONDS)


def random_weights(memory: Memory, size: int) -> int:
    """Whole MiB that suit any format: whichever bytes are scales, they are finite and clear of the slow subnormals."""
    address = memory.allocate_ram(size)
    pattern = np.random.default_rng(0).integers(0x24, 0x58, 1 << 20, np.uint8)
    bytes_at(address, size).reshape(-1, len(pattern))[:] = pattern
    return address


def matrix_at(address: int, weights: Format, rows: int, cols: int) -> Matrix:
    return Matrix(address, weights.id, rows, cols, weights.bytes_of(cols))


def best_pass_s(host: Host, calls: Calls, seconds: float) -> float:
    """Of all that start within that time, and at least one."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        host.replay(calls)
        times.append(time.perf_counter() - start)
    return min(times)
