"""Runs a job on llama-server, and gives the outcome that strata's own engine would."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shlex
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from strata.engine.speculator import head_for
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.tokenizer import TextStream, Tokenizer
from strata.runner.arm.job import Job, make_policy
from strata.runner.llamacpp.build import probe
from strata.runner.llamacpp.completion import Answer, ask
from strata.runner.llamacpp.flags import candidates, common_flags, words
from strata.runner.llamacpp.server import Server
from strata.runner.llamacpp.speculation import speculation_flags
from strata.runner.llamacpp.trials import fastest
from strata.tiers.budget import start_tiers

_log = logging.getLogger(__name__)


def run_job(job: Job) -> dict[str, Any]:
    assert job.llamacpp_bin
    build, pack = probe(Path(job.llamacpp_bin)), Pack(Path(job.model_path))
    if pack.stamp != job.model_stamp:
        raise StrataError(f"{pack.path} has changed since this sweep began. Start a new sweep.")
    model, speculation = model_of(pack), make_policy("speculation", job.speculation)
    layout, head = model.experts, head_for(speculation, pack, model)
    common = common_flags(build, job) | speculation_flags(build, speculation, pack.path, head.path if head else None)
    ranking = Profile.load(Path(job.profile_path), layout.shape).ranking()
    tiers = start_tiers(layout, ranking, job.settings.vram, job.settings.ram)
    chosen, reason = fastest(build, job, common, candidates(build, job, layout, tiers), layout.paths)
    for warning in [*chosen.warnings, *_departures(job)]:
        _log.warning(warning)

    flags, start = common | chosen.flags, time.perf_counter()
    with Server(build.program, flags) as server:
        load_s = time.perf_counter() - start
        if job.warmup_tokens:
            ask(server, job, next(iter(job.prompts.values())), job.seeds[0], job.warmup_tokens)
        lengths = [len(ids) for ids in job.forced] if job.forced else [None] * len(job.requests)
        answers = [
            # The first gains nothing from the warm-up, whose prompt is the same.
            ask(server, job, job.prompts[name], seed, length, reuse=job.settings.prompt_cache and index > 0)
            for index, ((name, seed), length) in enumerate(zip(job.requests, lengths, strict=True))
        ]
        memory = {"peak_rss_mib": peak} if (peak := server.peak_rss_mib()) else {}

    records = [
        _record(job, pack.tokenizer, *request, answer) for request, answer in zip(job.requests, answers, strict=True)
    ]
    # The server times whole requests. Streaming each token here would take CPU time from it.
    ends = itertools.accumulate(answer.decode_tokens for answer in answers)
    timeline = [
        {"token": end, "request": record["name"], "tok_s": record["metrics"]["decode_tok_s"]}
        for end, record in zip(ends, records, strict=True)
        if "decode_tok_s" in record["metrics"]
    ]
    return {
        "answer_hash": hashlib.sha256(json.dumps([a.output_ids for a in answers]).encode()).hexdigest()[:16],
        "metrics": {**_metrics(answers), "load_s": load_s, **memory},
        "requests": records,
        "speed_over_time": [(point["token"], point["tok_s"]) for point in timeline],
        "timeline": timeline,
        "decisions": {
            "speculation": flags.get("--spec-type", "off"),
            "llamacpp": build.version,
            "flags": shlex.join(words(flags)),
            "flags_reason": reason,
        },
    }


def _departures(job: Job) -> list[str]:
    warnings = []
    if job.forced:
        warnings.append("llama.cpp cannot be given the replayed tokens. It writes as many, of its own choice.")
    if ignored := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        warnings.append(f"{', '.join(ignored)} has no effect: the arm's settings alone choose llama.cpp's flags.")
    return warnings


def _record(job: Job, tokenizer: Tokenizer, name: str, seed: int, answer: Answer) -> dict[str, Any]:
    stream = TextStream(tokenizer)
    text = "".join(map(stream.push, answer.output_ids)) + stream.finish()
    title = name if len(job.seeds) == 1 else f"{name}, seed {seed}"
    with contextlib.suppress(BrokenPipeError):  # a reader that has left must not cost the result
        os.write(sys.stdout.fileno(), f"[{title}]\n{text}\n\n".encode())
    return {
        "name": name,
        "seed": seed,
        "prompt_ids": job.prompts[name],
        "output_ids": answer.output_ids,
        "text": text,
        "metrics": _metrics([answer]),
    }


def _metrics(answers: list[Answer]) -> dict[str, float]:
    tokens, seconds = sum(a.decode_tokens for a in answers), sum(a.decode_s for a in answers)
    drafted = sum(answer.drafted for answer in answers)
    return {
        **({"decode_tok_s": tokens / seconds} if tokens else {}),
        "prompt_tok_s": sum(a.prompt_tokens for a in answers) / sum(a.first_token_s for a in answers),
        "first_token_ms": 1e3 * statistics.median(answer.first_token_s for answer in answers),
        "decode_tokens": tokens,
        **({"draft_acceptance": sum(answer.accepted for answer in answers) / drafted} if drafted else {}),
    }
