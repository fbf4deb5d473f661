"""Sends a short request while a long prompt is being read, and checks how long each of the two has to wait."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

from benchmarks.trial import trial
from strata.engine.engine import Engine
from strata.engine.opening import open_engine
from strata.engine.request import Request, Tokens

MOST_WAIT, MOST_LOSS = 0.10, 0.15  # Both are shares of the long prompt's time alone.
_ARRIVALS = (0.2, 0.5, 0.8)  # The short request comes after these shares of that time.


def first_token_s(engine: Engine, request: Request) -> float:
    """Reads the whole answer, and returns the time from submitting to its first token."""
    started = time.perf_counter()
    stamps = [time.perf_counter() for event in engine.submit(request) if isinstance(event, Tokens)]
    return stamps[0] - started


def beside(engine: Engine, long: Request, short: Request, delay_s: float) -> tuple[float, float]:
    """Returns the two times to the first token."""
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(first_token_s, engine, long)
        time.sleep(delay_s)
        short_s = first_token_s(engine, short)
        return reading.result(), short_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for strata-run")
    parser.add_argument("--tokens", type=int, default=8000, help="of the long prompt")
    parser.add_argument("--answer", type=int, default=64, help="tokens of the short request's answer")
    options = parser.parse_args()
    brief = (
        f"kv.max_context={options.tokens + 1024}",
        "parallel=2",
        "workload.max_tokens=1",
        "workload.warmup_tokens=0",
    )
    run = trial(*brief, *options.overrides)
    prompts = list(run.job.prompts.values())
    long = Request(list(islice(cycle(id for prompt in prompts for id in prompt), options.tokens)), 1)
    short = Request(prompts[-1][-32:], options.answer)
    print(
        f"{run.label}\n| arrival | long alone, s | long beside it, s | loss | short's first token, s | of the long's |"
    )
    print(f"|{'---:|' * 6}")
    waits, losses = [], []
    with open_engine(replace(run.job.plan, prompt_cache=False)) as engine:
        beside(engine, replace(long, prompt=long.prompt[:1024]), short, 0)  # This warms up both kinds of pass.
        for arrival in _ARRIVALS:
            alone_s = first_token_s(engine, long)
            long_s, short_s = beside(engine, long, short, arrival * alone_s)
            losses.append(long_s / alone_s - 1)
            waits.append(short_s / alone_s)
            figures = f"{alone_s:.2f} | {long_s:.2f} | {losses[-1]:.1%} | {short_s:.2f} | {waits[-1]:.1%}"
            print(f"| {arrival:.0%} | {figures} |", flush=True)
    print(f"The longest wait is {max(waits):.1%}, and may be {MOST_WAIT:.0%}.")
    print(f"The median loss is {median(losses):.1%}, and may be {MOST_LOSS:.0%}.")
    if max(waits) > MOST_WAIT or median(losses) > MOST_LOSS:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
