"""One arm, once, in a process of its own. Reads job.json in the folder it is given, and writes outcome.json there."""

import contextlib
import ctypes
import hashlib
import json
import logging
import os
import re
import resource
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from strata.engine.engine import Engine
from strata.engine.speculator import head_for
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.tokenizer import TextStream, Tokenizer
from strata.paths import replacing
from strata.runner.arm import replaying
from strata.runner.arm.forcing import Forcing
from strata.runner.arm.job import Job, collecting_warnings, make_policies
from strata.runner.arm.measure import (
    Reading,
    measure,
    metrics_of,
    speed_over_time,
    tier_metrics,
    tier_picture,
    timeline,
)
from strata.runner.arm.premise import check_premise
from strata.runner.arm.prompt_bar import prompt_bar
from strata.runner.arm.tracing import save_recording
from strata.tiers.trace import Recording

_PR_SET_PDEATHSIG = 1


def open_engine(job: Job, pack: Pack | None = None) -> Engine:
    pack = pack or Pack(Path(job.model_path))
    if pack.stamp != job.model_stamp:
        raise StrataError(f"{pack.path} has changed since this sweep began. Start a new sweep.")
    model = model_of(pack)
    ranking = Profile.load(Path(job.profile_path), model.experts.shape).ranking()
    policies = make_policies(job.tier, job.lookahead, job.speculation)
    head = head_for(policies.speculation, pack, model)
    return Engine(model, job.settings, ranking, policies, head, pack.tokenizer.end_ids)


def run_job(job: Job, folder: Path) -> dict[str, Any]:
    if job.llamacpp_bin:
        from strata.runner import llamacpp

        return llamacpp.run_job(job)
    return replaying.run_job(job) if job.trace_path else _generate(job, folder)


def _generate(job: Job, folder: Path) -> dict[str, Any]:
    start = time.perf_counter()
    pack = Pack(Path(job.model_path))
    with open_engine(job, pack) as engine:
        load_s, store = time.perf_counter() - start, engine.store
        check_premise(job.premise, store.tiers)
        residency = {"start": tier_picture(store.tiers)}
        engine.tiering.recording = Recording() if job.trace or job.save_profile else None
        if job.warmup_tokens:
            list(engine.generate(next(iter(job.prompts.values())), job.warmup_tokens, job.sampler, job.seeds[0]))
            engine.forget()
        forced = job.forced or [[]] * len(job.requests)
        served = [
            _serve(engine, pack.tokenizer, job, *each, ids) for each, ids in zip(job.requests, forced, strict=True)
        ]
        engine.tiering.finish()
        residency["end"] = tier_picture(store.tiers)
        readings = [reading for reading, _ in served]
        metrics = metrics_of(readings) | {"load_s": load_s} | tier_metrics(store)
        metrics |= {"pinned_mib": store.memory.pinned_bytes / 2**20, "peak_rss_mib": _peak_rss_mib()}
        if engine.tiering.recording:
            save_recording(engine.tiering.recording, engine, job, readings, folder)

    decisions = dict(engine.decisions)
    if job.lookahead.get("stats") and "lookahead_recall" in metrics:
        recall, wasted = metrics["lookahead_recall"], metrics["wasted_reads_per_token"]
        decisions["lookahead_reason"] += f" (recall {recall:.1%}, {wasted:.2f} wasted reads per token)"
    return {
        "answer_hash": hashlib.sha256(json.dumps([r.output_ids for r in readings]).encode()).hexdigest()[:16],
        "metrics": metrics,
        "requests": [record for _, record in served],
        "speed_over_time": speed_over_time(readings),
        "timeline": timeline(readings, [name for name, _ in job.requests]),
        "residency": residency,
        "decisions": decisions,
    }


def _serve(
    engine: Engine, tokenizer: Tokenizer, job: Job, name: str, seed: int, forced: list[int]
) -> tuple[Reading, dict[str, Any]]:
    """Streams the answer to standard output, which the parent connects to the terminal or to nothing."""
    stream, pieces, prompt = TextStream(tokenizer), [], job.prompts[name]

    def show(piece: str) -> None:
        pieces.append(piece)
        _write(piece)

    _write(f"[{name}]\n" if len(job.seeds) == 1 else f"[{name}, seed {seed}]\n")
    sampler, count, end_ids = job.sampler, job.max_tokens, () if job.ignore_eos else tokenizer.end_ids
    if forced:
        sampler = Forcing(**asdict(sampler), tokens=tuple(forced), first_position=len(prompt))
        count, end_ids = len(forced), ()
    with prompt_bar(name, len(prompt)) as on_progress:
        tokens = engine.generate(prompt, count, sampler, seed, end_ids, on_progress=on_progress)
        reading = measure(engine, tokens, len(prompt), lambda token: show(stream.push(token)))
    show(stream.finish())
    _write("\n\n")
    return reading, {
        "name": name,
        "seed": seed,
        "prompt_ids": prompt,
        "output_ids": reading.output_ids,
        "text": "".join(pieces),
        "metrics": metrics_of([reading]),
    }


def _write(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # a reader that has left must not cost the result
        os.write(sys.stdout.fileno(), text.encode())


def _peak_rss_mib() -> float:
    """Not from getrusage, whose peak is inherited from the parent."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[1]) / 1024 if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(folder: Path, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        return
    logging.basicConfig(format="%(message)s")
    logging.getLogger("strata").setLevel(logging.INFO)
    with collecting_warnings() as warnings:
        try:
            outcome = run_job(Job.from_json(json.loads((folder / "job.json").read_text())), folder)
        except StrataError as error:
            outcome = {"error": str(error)}
    with replacing(folder / "outcome.json") as path:
        path.write_text(json.dumps(outcome | {"warnings": warnings}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
