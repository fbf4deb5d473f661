"""Times a conversation's next turn after a restart, from `conversations.dir` on a cold disk, against reading it again.

    python -m benchmarks.resuming [--tokens 4000] [--folder DIR] [MODEL] [overrides ...]

It fails if the two answers differ on the CPU, or if resuming takes more than --share of the time in the median round.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from strata.config.compose import compose_request
from strata.engine.opening import open_engine
from strata.engine.request import Progress, Request, Tokens
from strata.errors import StrataError
from strata.planner.machine import Machine
from strata.planner.plan import Plan
from strata.platform.page_cache import evict
from strata.platform.paths import cache_dir
from strata.runner.arm.prepare import prepare

_NEW_TOKENS, _ANSWER_TOKENS = 16, 8


class Turn(NamedTuple):
    first_token_s: float
    keeping_s: float  # It passes between the last token and the request's end.
    reused: int
    ids: list[int]


def turn_after_a_start(plan: Plan, prompt: list[int], length: int) -> Turn:
    with open_engine(plan) as engine:
        list(engine.submit(Request([prompt[-1]] * 64, 2, keep_state=False)))
        start, times, ids = time.perf_counter(), list[float](), list[int]()
        for event in engine.submit(Request(prompt, length)):
            if isinstance(event, Progress):
                reused = event.reused
            elif isinstance(event, Tokens):
                times.append(time.perf_counter())
                ids += event.ids
        return Turn(times[0] - start, time.perf_counter() - times[-1], reused, ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--folder", type=Path, default=cache_dir(), help="an existing one, on the disk to measure")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    workload = [f"workload.prompt_tokens={arguments.tokens + _NEW_TOKENS}", "workload.limit=1", "workload=briefs"]
    request = compose_request([*arguments.overrides, *workload, "workload.prompt_cache=true"], False)
    [job] = prepare(request.arms, Machine()).values()
    if isinstance(job, StrataError):
        raise SystemExit(f"error: {job}")
    [prompt], shares = job.prompts.values(), []
    print("| on disk, MiB | keeping, s | reused | resuming, s | reading again, s | share |\n|" + "---:|" * 6)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            plan = replace(job.plan, archive_dir=folder)
            before = turn_after_a_start(plan, prompt[: arguments.tokens], 1)
            size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
            evict(list(Path(folder).glob("*/*")))
            resumed = turn_after_a_start(plan, prompt, _ANSWER_TOKENS)
        again = turn_after_a_start(job.plan, prompt, _ANSWER_TOKENS)
        shares.append(resumed.first_token_s / again.first_token_s)
        print(
            f"| {size / 2**20:,.0f} | {before.keeping_s:.2f} | {resumed.reused:,} | {resumed.first_token_s:.2f} "
            f"| {again.first_token_s:.2f} | {shares[-1]:.1%} |"
        )
        if resumed.ids != again.ids and plan.device == "cpu":  # A GPU rounds chunks of other widths differently.
            raise SystemExit("The two answers differ.")
    if statistics.median(shares) > arguments.share:
        raise SystemExit(f"Resuming takes over {arguments.share:.0%} of the time.")


if __name__ == "__main__":
    main()
