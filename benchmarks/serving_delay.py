"""Times decoding on the engine's own thread, in pairs: under an HTTP stream, and under a bare `Engine.submit`."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

from scipy.stats import t as student

from benchmarks.serving_client import APIS, Call, ask
from strata.chat.responder import Responder
from strata.config.compose import compose_request
from strata.config.serving import everyday
from strata.engine.engine import Engine
from strata.engine.job import Client, Job
from strata.engine.opening import open_engine
from strata.engine.request import Done, Event, Request, Tokens
from strata.engine.scheduler import Scheduler
from strata.serve.server import HttpServer

TARGET_MS = 0.3


class _Timed(NamedTuple):
    prompt: Sequence[int]
    tokens: list[int]
    token_ms: float


def _timing(scheduler: Scheduler) -> SimpleQueue[_Timed]:
    """Makes the scheduler report each request's time from its first token to its last, with every wait in it."""
    timings, add = SimpleQueue[_Timed](), scheduler.add

    def timed(request: Request, client: Client) -> Job:
        tokens, stamps = list[int](), list[float]()

        def emit(event: Event | BaseException) -> None:
            if isinstance(event, Tokens):
                tokens.extend(event.ids)
                stamps.append(time.perf_counter())
            elif isinstance(event, Done):
                timings.put(_Timed(request.prompt, tokens, 1e3 * (stamps[-1] - stamps[0]) / (len(tokens) - 1)))
            client.emit(event)

        return add(request, client._replace(emit=emit))

    scheduler.add = timed  # type: ignore[method-assign]
    return timings


def _pairs(
    engine: Engine, timings: SimpleQueue[_Timed], client: Executor, port: int, call: Call, rounds: int
) -> Iterator[tuple[float, float]]:
    """Yields the milliseconds of a token, bare and served. The two take turns at going first."""

    def served() -> _Timed:
        client.submit(ask, port, call).result()
        return timings.get()

    def bare() -> _Timed:
        list(engine.submit(Request(first.prompt, len(first.tokens))))
        return timings.get()

    first = served()  # It warms up, and shows the prompt that the template makes.
    for round in range(rounds):
        timed = {arm: arm() for arm in ((served, bare) if round % 2 else (bare, served))}
        if timed[bare].tokens != timed[served].tokens:
            raise SystemExit("The two arms decoded different tokens, so their times cannot be compared.")
        yield timed[bare].token_ms, timed[served].token_ms


def measure(overrides: list[str], rounds: int, tokens: int) -> None:
    config, defaults = everyday(compose_request(overrides, False))
    fields = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    fields |= {"presence_penalty": 0, "repeat_penalty": 1}
    client = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with client, open_engine(config) as engine, HttpServer("127.0.0.1", 0) as server:
        server.serve(Responder(engine, defaults))
        timings = engine.call(_timing)
        print(f"| API | bare, ms/token | served | delay | 95% interval | under {TARGET_MS} ms |\n|---|{'---:|' * 5}")
        for api in APIS:
            call = Call(api, ["Tell a long story about a lighthouse."], fields)
            bare, served = zip(*_pairs(engine, timings, client, server.port, call, rounds), strict=True)
            delays = [after - before for before, after in zip(bare, served, strict=True)]
            delay, margin = statistics.fmean(delays), student.ppf(0.975, rounds - 1) * statistics.stdev(delays)
            low, high = delay - margin / rounds**0.5, delay + margin / rounds**0.5
            verdict = "yes" if high < TARGET_MS else "no" if low > TARGET_MS else "unclear"
            means = " | ".join(f"{statistics.fmean(each):.3f}" for each in (bare, served, delays))
            print(f"| {api} | {means} | {low:.3f} to {high:.3f} | {verdict} |", flush=True)
