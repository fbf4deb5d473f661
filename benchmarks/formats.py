"""How fast the CPU kernels multiply each format, in billions of weights per second. Best of several passes."""

import argparse
import time
from contextlib import closing

import numpy as np

from strata.backends.host import Host
from strata.backends.memory import Memory, address_of, bytes_at
from strata.backends.native import supported_simd
from strata.backends.steps import Matmul, Matrix
from strata.pack.formats import FORMATS, Format, by_name


def weights_per_s(host: Host, format: Format, rows: int, cols: int, tokens: int, seconds: float) -> float:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((tokens, cols), np.float32), np.empty((tokens, rows), np.float32)
    size = rows * format.bytes_of(cols)
    with closing(Memory()) as memory:
        weights = Matrix(memory.allocate_ram(size), format.id, rows, cols, format.bytes_of(cols))
        # Whichever bytes are scales, these make them finite and keep them clear of the slow subnormals.
        bytes_at(weights.data, size)[:] = random.integers(0x20, 0x78, size, np.uint8)
        calls = host.calls([Matmul.of([(weights, address_of(y))], address_of(x), tokens)])
        best, end = float("inf"), time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            host.replay(calls)
            best = min(best, time.perf_counter() - start)
    return rows * cols / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", type=by_name, default=list(FORMATS.values()))
    parser.add_argument("--simd", choices=supported_simd(), default=supported_simd()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1280, help="the default fits most last-level caches")
    parser.add_argument("--cols", type=int, default=2560)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    options = parser.parse_args()

    print(f"{'tokens':8}" + "".join(f"{tokens:8}" for tokens in options.tokens))
    with closing(Host(options.threads, options.simd)) as host:
        for format in options.formats:
            if options.cols % format.block == 0:
                rates = [
                    weights_per_s(host, format, options.rows, options.cols, tokens, options.seconds)
                    for tokens in options.tokens
                ]
                print(f"{format.name:8}" + "".join(f"{rate / 1e9:8.1f}" for rate in rates))


if __name__ == "__main__":
    main()
