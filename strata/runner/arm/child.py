"""Runs one arm once. It reads job.json in the folder that it is given, and writes outcome.json there."""

import os
import time
from pathlib import Path
from typing import Any

from strata.backends.ops import ARITHMETIC
from strata.engine.engine import Engine
from strata.engine.opening import open_engine
from strata.engine.request import Event, Progress, Request, Tokens
from strata.engine.scheduler import Scheduler
from strata.pack.tokenizer import TextStream
from strata.platform.memory import peak_rss_mib
from strata.platform.terminal import for_good
from strata.runner.arm import replaying
from strata.runner.arm.answers import outcome_of, request_record, show, text_of, title
from strata.runner.arm.in_flight import all_at_once, keep_in_flight
from strata.runner.arm.job import Job, check_premise, open_pack
from strata.runner.arm.lifetime import run_as_child
from strata.runner.arm.measure import (
    Reading,
    as_they_arrive,
    measure,
    metrics_of,
    tier_metrics,
    tier_picture,
    timeline,
    totals_of,
    traffic_metrics,
)
from strata.runner.arm.prompt_bar import prompt_bar
from strata.runner.arm.tracing import save_recording
from strata.runner.method.stops import warning_of_stops
from strata.tiers.trace import Recording


def run_job(job: Job, folder: Path) -> dict[str, Any]:
    if job.llamacpp_bin:
        from strata.runner.llamacpp import arm as llamacpp

        return llamacpp.run_job(job)
    if job.server:
        from strata.runner.server import arm as server

        return server.run_job(job)
    if job.trace_path:
        return replaying.run_job(job)
    with warning_of_stops() as stops:
        outcome = _generate(job, folder)
    return outcome | {"metrics": {**outcome["metrics"], **stops}}


def _generate(job: Job, folder: Path) -> dict[str, Any]:
    start, recording = time.perf_counter(), Recording() if job.trace or job.save_profile else None

    def begin(scheduler: Scheduler) -> list[str]:
        check_premise(job.premise, scheduler.executor.store.tiers)
        scheduler.executor.tiering.recording = recording
        return tier_picture(scheduler.executor.store)

    def end(scheduler: Scheduler) -> tuple[list[str], dict[str, float]]:
        scheduler.executor.tiering.finish()
        store = scheduler.executor.store
        peak = peak_rss_mib(os.getpid()) or 0.0
        return tier_picture(store), tier_metrics(store) | {
            "pinned_mib": store.memory.pinned_bytes / 2**20,
            "peak_rss_mib": peak,
        }

    with for_good(open_engine(job.plan, open_pack(job))) as engine:
        load_s, residency = time.perf_counter() - start, {"start": engine.call(begin)}
        if warm_up := job.warm_up():
            all_at_once(lambda index: list(engine.submit(warm_up[index])), len(warm_up))
        served, together_s = _answers(engine, job)
        readings = [reading for reading, _ in served]
        residency["end"], memory = engine.call(end)
        if recording:
            engine.call(lambda scheduler: save_recording(recording, scheduler, job, readings, folder))
    metrics = metrics_of(readings, together_s) | {"load_s": load_s} | memory
    if job.concurrency == 1:  # The streams of a batch share their reads.
        metrics |= traffic_metrics(totals_of(readings), engine.facts.model, job.plan.device)
    decisions = dict(engine.decisions)
    if job.plan.lookahead.get("stats") and "lookahead_recall" in metrics:
        recall, wasted = metrics["lookahead_recall"], metrics["wasted_reads_per_token"]
        decisions["lookahead_reason"] += f" (recall {recall:.1%}, {wasted:.2f} wasted reads per token)"
    records = [
        request_record(job, name, seed, reading.output_ids, text, metrics_of([reading]))
        for (name, seed), (reading, text) in zip(job.requests, served, strict=True)
    ]
    outcome = outcome_of(records, timeline(readings, [name for name, _ in job.requests]))
    residency = residency if residency["start"] else {}  # A dense model has no experts to draw.
    return outcome | {"arithmetic": ARITHMETIC, "metrics": metrics, "residency": residency, "decisions": decisions}


def _answers(engine: Engine, job: Job) -> tuple[list[tuple[Reading, str]], float | None]:
    """Returns each request's reading and text. Answers that overlap are shown once all have ended."""
    tokenizer = engine.facts.pack.tokenizer
    measured = list(job.measured(tokenizer.end_ids))
    if job.concurrency == 1:
        return [_shown_live(engine, job, name, request) for name, request in measured], None
    readings, together_s = keep_in_flight(
        lambda index: measure(as_they_arrive(engine.submit(measured[index][1]))), job.follows, job.concurrency
    )
    texts = [text_of(tokenizer, reading.output_ids) for reading in readings]
    for (name, seed), text in zip(job.requests, texts, strict=True):
        show(f"{title(job, name, seed)}{text}\n\n")
    return list(zip(readings, texts, strict=True)), together_s


def _shown_live(engine: Engine, job: Job, name: str, request: Request) -> tuple[Reading, str]:
    text, pieces, prompt, seed = TextStream(engine.facts.pack.tokenizer), list[str](), request.prompt, request.seed
    show(title(job, name, seed))
    with prompt_bar(name, len(prompt)) as on_progress:

        def on_event(event: Event) -> None:
            if isinstance(event, Progress):
                on_progress(event.position, len(prompt))
            elif isinstance(event, Tokens):
                pieces.append("".join(map(text.push, event.ids)))
                show(pieces[-1])

        reading = measure(engine.submit(request), on_event)
    pieces.append(text.finish())
    show(f"{pieces[-1]}\n\n")
    return reading, "".join(pieces)


if __name__ == "__main__":
    run_as_child(run_job)
