"""Times the CPU kernels on random weights. Each figure is the best of several passes."""

import argparse
from contextlib import closing

import numpy as np

from strata.backends.host import Host
from strata.backends.memory import Memory, address_of
from strata.backends.native import supported_simd
from strata.backends.pool_rate import best_pass_s, expert_bytes_per_s, matrix_at, random_weights
from strata.backends.steps import Matmul
from strata.pack.formats import FORMATS, by_name

WIDTH, INNER = 2560, 640  # These are the sizes of Flash-Next's experts.
MIXES = ["IQ3_S/IQ4_NL", "IQ2_S/Q2_0", "IQ2_XXS/Q2_0", "IQ1_M/Q2_0", "Q8_0/Q8_0"]
CACHED_ROWS = 1280  # So many fit most last-level caches.


def cached_weights_per_s(host: Host, weights: int, name: str, tokens: int, options: argparse.Namespace) -> float:
    x = np.random.default_rng(0).standard_normal((tokens, WIDTH), np.float32)
    y = np.empty((tokens, CACHED_ROWS), np.float32)
    step = Matmul.of([(matrix_at(weights, by_name(name), CACHED_ROWS, WIDTH), address_of(y))], address_of(x), tokens)
    return CACHED_ROWS * WIDTH / best_pass_s(host, host.calls([step]), options.seconds)


def mix_bytes_per_s(host: Host, weights: int, name: str, tokens: int, options: argparse.Namespace) -> float:
    formats = list(map(by_name, name.split("/")))
    parts = [matrix_at(0, formats[0], INNER, WIDTH)] * 2 + [matrix_at(0, formats[-1], WIDTH, INNER)]
    held = range(weights, weights + (options.mib << 20))
    return expert_bytes_per_s(host, held, parts, options.experts, tokens, options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help="an expert's down matrix may have its own, after a slash")
    parser.add_argument("--cached", action="store_true", help="one matrix in cache, instead of experts in RAM")
    parser.add_argument("--simd", nargs="+", choices=supported_simd(), default=supported_simd()[:-1] or ["portable"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--experts", type=int, default=3, help="in each layer")
    parser.add_argument("--mib", type=int, default=1024, help="of experts in all: more than the caches hold")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each figure")
    options = parser.parse_args()
    known = {format.name for format in FORMATS.values()}
    if unknown := {part for name in options.formats for part in name.split("/", 0 if options.cached else 1)} - known:
        parser.error(f"{min(unknown)} is no format; choose from {', '.join(sorted(known))}")

    if options.cached:
        rate, unit, size = cached_weights_per_s, "billions of weights per second", 16 << 20
        names = options.formats or [format.name for format in FORMATS.values()]
    else:
        rate, unit, size = mix_bytes_per_s, "GB/s of experts", options.mib << 20
        names = options.formats or MIXES
    with closing(Memory()) as memory:
        weights = random_weights(memory, size)
        for simd in options.simd:
            print(f"{simd}, {options.threads} threads, {unit}")
            print(f"{'tokens':14}" + "".join(f"{tokens:8}" for tokens in options.tokens))
            with closing(Host(options.threads, simd)) as host:
                for name in names:
                    rates = [rate(host, weights, name, tokens, options) for tokens in options.tokens]
                    print(f"{name:14}" + "".join(f"{each / 1e9:8.1f}" for each in rates))


if __name__ == "__main__":
    main()
