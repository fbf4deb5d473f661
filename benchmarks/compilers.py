"""Compares the CPU kernels as zig builds them, which is what a wheel has, with those of the system's compiler.

    python -m benchmarks.compilers MODEL... [--simd avx2] [--seconds 20] [--cc gcc]

Each gets an engine, and the two take turns. A ratio above 1 says that zig's is faster. One clearly below fails.
"""

import argparse
import os
import time
from itertools import count
from pathlib import Path
from unittest import mock

from benchmarks.runs import paired_row
from strata.backends.native import load_library, supported_simd
from strata.config.compose import compose_request
from strata.engine.engine import Engine
from strata.engine.opening import open_engine
from strata.engine.request import Request, Tokens
from strata.planner.config import read_config
from strata.platform.compiler import zig
from strata.runner.method.ratio import paired_ratio

PROMPT_TOKENS, NEW_TOKENS = 256, 24
TOLERANCE = 0.02  # Two engines differ by about this much, with where their memory happens to lie.
Speeds = tuple[float, float]  # These are tokens per second, of the prompt and of decode.


def engine_by(compiler: str, model: Path, simd: str) -> Engine:
    """An empty `compiler` is zig."""
    overrides = [str(model), f"simd={simd}", "device=cpu", "speculation=none", "kv.max_context=1024"]
    load_library.cache_clear()
    with mock.patch.dict(os.environ, CC=compiler):
        return open_engine(read_config(compose_request(overrides, False).arms[0].config))


def speeds(engine: Engine, turn: int) -> Speeds:
    request = Request([(turn + 7 * at) % 1000 for at in range(PROMPT_TOKENS)], NEW_TOKENS + 1)
    started = time.perf_counter()
    stamps = [time.perf_counter() for event in engine.submit(request) if isinstance(event, Tokens)]
    return PROMPT_TOKENS / (stamps[0] - started), NEW_TOKENS / (stamps[-1] - stamps[0])


def rounds(ours: Engine, theirs: Engine, seconds: float) -> list[tuple[Speeds, Speeds]]:
    """The engines lead in turn. The first round only warms them up."""
    pairs, end = [], time.monotonic() + seconds
    for turn in count():
        found = {engine: speeds(engine, turn) for engine in ((ours, theirs) if turn % 2 else (theirs, ours))}
        pairs.append((found[ours], found[theirs]))
        if turn and turn % 2 == 0 and time.monotonic() > end:
            break
    return pairs[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--simd", nargs="+", choices=supported_simd(), default=supported_simd()[:-1] or ["portable"])
    parser.add_argument("--seconds", type=float, default=20, help="for each model and instruction set")
    parser.add_argument("--cc", default="gcc")
    options = parser.parse_args()
    if not zig():
        raise SystemExit('This needs zig: run `pip install -e ".[compiler]"`.')
    columns = [f"{phase}, tokens/s | {options.cc}'s | ratio" for phase in ("prompt", "decode")]
    print(f"| model | simd | rounds | {' | '.join(columns)} |\n|---|---|---:|{'---:|---:|---|' * 2}")
    slower = False
    for simd in options.simd:
        for model in options.models:
            with engine_by("", model, simd) as ours, engine_by(options.cc, model, simd) as theirs:
                pairs = rounds(ours, theirs, options.seconds)
            phases = [[(a[phase], b[phase]) for a, b in pairs] for phase in range(2)]
            prompt, decode = map(paired_row, phases)
            print(f"| {model.stem} | {simd} | {len(pairs)} {prompt}{decode.removeprefix('|')}", flush=True)
            intervals = [paired_ratio(phase).interval for phase in phases]
            slower |= any(each and each[1] < 1 - TOLERANCE for each in intervals)
    if slower:
        raise SystemExit(f"zig's kernels are over {TOLERANCE:.0%} slower in some case.")


if __name__ == "__main__":
    main()
