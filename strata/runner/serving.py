"""From `strata-run`'s config to an engine that answers the line protocol."""

import logging
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

from strata.engine.machine import Machine
from strata.engine.protocol import Parser
from strata.engine.sampling import Sampler
from strata.engine.server import Server
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.runner.arm.job import open_engine
from strata.runner.arm.prepare import prepare
from strata.runner.config.compose import Arm, SweepRequest
from strata.runner.config.overrides import choices_of, is_sweep_key
from strata.runner.config.schema import SamplingConfig

_log = logging.getLogger(__name__)
_HONOURED = ("workload.prompt_cache", "workload.ignore_eos", "arms")


def serve(request: SweepRequest, requests: BinaryIO, replies: BinaryIO) -> None:
    arm = _only_arm(request)
    os.environ.update(arm.environment)
    defaults = Sampler(**arm.config["sampling"])
    [job] = prepare([_without_workload(arm)], Machine()).values()
    if isinstance(job, StrataError):
        raise job
    for warning in job.warnings:
        _log.warning(warning)

    pack = Pack(Path(job.model_path))
    with open_engine(job, pack) as engine:
        parser = Parser(engine.model.vocabulary, job.settings.max_context, defaults)
        facts = {"vram_free_mib": _free_vram(job.settings.device) >> 20, "engine": f"strata-{job.host['strata']}"}
        server = Server(engine, job.settings, () if job.ignore_eos else pack.tokenizer.end_ids, replies)
        server.serve(parser, requests, facts)


def _only_arm(request: SweepRequest) -> Arm:
    arm, *others = request.arms
    if others:
        raise StrataError(f"strata-serve runs one arm, and this config has {len(request.arms)}. Choose one.")
    if (name := arm.config["engine"]["name"]) != "strata":
        raise StrataError(f"strata-serve cannot serve engine={name}. Leave that key out.")
    for key in choices_of(request.overrides):
        of_a_run = key.split(".")[0] in ("workload", "trace") or key == "pack.save_profile" or is_sweep_key(key)
        if of_a_run and key not in _HONOURED:
            _log.warning(f"{key} has no effect: strata-serve takes its requests from standard input, and records none.")
    if arm.config["memory"]["cap"]:
        _log.warning("memory.cap has no effect: strata-serve starts no process to cap.")
    return arm


def _without_workload(arm: Arm) -> Arm:
    """Requests and their sampling are the client's. Two of one token stand in for them while the job is planned."""
    stand_in = {"requests": [{"ids": [0]}] * 2, "path": None, "max_tokens": 1, "warmup_tokens": 0, "replay": False}
    own = {"workload": arm.config["workload"] | stand_in, "sampling": asdict(SamplingConfig())}
    return replace(arm, config=arm.config | own)


def _free_vram(device: str) -> int:
    if device != "cuda":
        return 0
    from cupy.cuda import runtime

    return int(runtime.memGetInfo()[0])
