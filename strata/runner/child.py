"""One arm, once, in a process of its own. Reads job.json in the folder it is given, and writes outcome.json there."""

import contextlib
import ctypes
import hashlib
import itertools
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
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.tokenizer import TextStream, Tokenizer
from strata.paths import replacing
from strata.runner.forcing import Forcing
from strata.runner.job import Job, collecting_warnings, make_policies
from strata.runner.measure import Reading, measure, metrics_of, speed_over_time, timeline
from strata.runner.premise import check_premise
from strata.tiers.residency import Tier

_log = logging.getLogger("strata.runner.child")  # it runs as __main__
_PR_SET_PDEATHSIG = 1


def open_engine(job: Job, pack: Pack | None = None) -> Engine:
    pack = pack or Pack(Path(job.model_path))
    if pack.stamp != job.model_stamp:
        raise StrataError(f"{pack.path} has changed since this sweep began. Start a new sweep.")
    model = model_of(pack)
    ranking = Profile.load(Path(job.profile_path), model.experts.shape).ranking()
    return Engine(model, job.settings, ranking, make_policies(job.tier, job.lookahead))


def run_job(job: Job) -> dict[str, Any]:
    if job.llamacpp_bin:
        from strata.runner import llamacpp

        return llamacpp.run_job(job)
    start = time.perf_counter()
    pack = Pack(Path(job.model_path))
    tokenizer = pack.tokenizer
    with open_engine(job, pack) as engine:
        load_s, residency = time.perf_counter() - start, {"start": _picture(engine)}
        check_premise(job.premise, engine.store.tiers)
        if job.warmup_tokens:
            list(engine.generate(next(iter(job.prompts.values())), job.warmup_tokens, job.sampler, job.seeds[0]))
        requests = enumerate(itertools.product(job.prompts, job.seeds))
        served = [
            _serve(engine, tokenizer, job, *request, job.forced[i] if job.forced else []) for i, request in requests
        ]
        engine.tiering.finish()
        residency["end"] = _picture(engine)
        memory = {
            "vram_slots": int((engine.store.tiers == Tier.VRAM).sum()),
            "ram_experts": int((engine.store.tiers == Tier.RAM).sum()),
            "file_experts": int((engine.store.tiers == Tier.FILE).sum()),
            "pinned_mib": engine.store.memory.pinned_bytes / 2**20,
            "peak_rss_mib": _peak_rss_mib(),
        }

    readings = [reading for reading, _ in served]
    metrics = metrics_of(readings)
    if job.lookahead.get("stats") and "lookahead_recall" in metrics:
        _log.info(
            "Lookahead: recall {lookahead_recall:.1%}, {wasted_reads_per_token:.2f} wasted reads per token.".format(
                **metrics
            )
        )
    return {
        "answer_hash": hashlib.sha256(json.dumps([r.output_ids for r in readings]).encode()).hexdigest()[:16],
        "metrics": {**metrics, "load_s": load_s, **memory},
        "requests": [record for _, record in served],
        "speed_over_time": speed_over_time(readings),
        "timeline": timeline(readings, [record["name"] for _, record in served]),
        "residency": residency,
        "decisions": engine.decisions,
    }


def _picture(engine: Engine) -> list[str]:
    """A string per layer, with each expert's tier as a letter."""
    return [layer.tobytes().translate(bytes.maketrans(bytes(Tier), b"VRF")).decode() for layer in engine.store.tiers]


def _serve(
    engine: Engine, tokenizer: Tokenizer, job: Job, name: str, seed: int, forced: list[int]
) -> tuple[Reading, dict[str, Any]]:
    """Streams the answer to standard output, which the parent connects to the terminal or to nothing."""
    stream, pieces, prompt = TextStream(tokenizer), [], job.prompts[name]

    def show(piece: str) -> None:
        pieces.append(piece)
        _write(piece)

    _write(f"[{name}]\n" if len(job.seeds) == 1 else f"[{name}, seed {seed}]\n")
    if forced:
        sampler = Forcing(**asdict(job.sampler), tokens=tuple(forced), first_position=len(prompt))
        tokens = engine.generate(prompt, len(forced), sampler, seed)
    else:
        tokens = engine.generate(prompt, job.max_tokens, job.sampler, seed, () if job.ignore_eos else tokenizer.end_ids)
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
            outcome = run_job(Job.from_json(json.loads((folder / "job.json").read_text())))
        except StrataError as error:
            outcome = {"error": str(error)}
    with replacing(folder / "outcome.json") as path:
        path.write_text(json.dumps(outcome | {"warnings": warnings}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
