"""Turns arms into jobs: fetches and checks the model, tokenises, calibrates, and settles what is automatic."""

import logging
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.engine.calibration import profile_path
from strata.engine.engine import check_tokens
from strata.engine.machine import Machine
from strata.engine.settings import resolve
from strata.errors import StrataError
from strata.models import model_of
from strata.models.model import Model
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.synthetic.script import is_synthetic
from strata.runner.compose import Arm
from strata.runner.host_facts import host_facts
from strata.runner.job import Job, collecting_warnings
from strata.runner.options import Options, read_options
from strata.runner.source import Source
from strata.runner.workload import encode_requests
from strata.tiers.budget import start_tiers
from strata.tiers.residency import Tier

_log = logging.getLogger(__name__)
_VARIABLES = {"STRATA_RAM_ADAPT", "STRATA_CACHE_DIR"}

OpenModel = Callable[[Source], tuple[Pack, Model]]


def prepare(arms: list[Arm]) -> dict[str, Job | StrataError]:
    """A bad value in any arm stops all. An arm that cannot run on this model or machine gets its error instead."""
    options = [read_options(arm.config) for arm in arms]
    machine = Machine()

    @cache
    def open_model(source: Source) -> tuple[Pack, Model]:
        pack = Pack(source.file())
        return pack, model_of(pack)

    jobs: dict[str, Job | StrataError] = {}
    for arm, arm_options in zip(arms, options, strict=True):
        try:
            jobs[arm.name] = _job(arm, arm_options, open_model, machine)
        except StrataError as error:
            jobs[arm.name] = error
    return jobs


def _job(arm: Arm, options: Options, open_model: OpenModel, machine: Machine) -> Job:
    workload = arm.config["workload"]
    pack, model = open_model(options.source)
    prompts = encode_requests(options.requests, pack)
    for name, ids in prompts.items():
        _check_prompt(
            name, ids, model, max(workload["max_tokens"], workload["warmup_tokens"]), options.wishes.max_context
        )

    profile = profile_path(pack, model, machine.cores)
    ranking = Profile.load(profile, model.experts.shape).ranking()
    with collecting_warnings() as warnings:
        settings = resolve(options.wishes, pack, model, ranking, machine)
        _warn_of_idle_settings(arm.config, start_tiers(model.experts, ranking, settings.vram, settings.ram))
    return Job(
        model_path=str(pack.path),
        fingerprint=pack.fingerprint,
        profile_path=str(profile),
        settings=settings,
        tier=arm.config["tier"],
        sampler=options.sampler,
        prompts=prompts,
        seeds=workload["seeds"],
        max_tokens=workload["max_tokens"],
        warmup_tokens=workload["warmup_tokens"],
        ignore_eos=workload["ignore_eos"],
        host=host_facts(machine, settings),
        warnings=warnings,
        synthetic=is_synthetic(pack),
    )


def _check_prompt(name: str, ids: list[int], model: Model, new_tokens: int, max_context: int) -> None:
    try:
        check_tokens(ids, model.vocabulary)
    except StrataError as error:
        raise StrataError(f"Request {name}: {error}") from error
    if len(ids) + new_tokens > max_context:
        raise StrataError(
            f"Request {name} has {len(ids):,} prompt tokens and up to {new_tokens:,} new ones, which exceeds "
            f"kv.max_context={max_context}. Raise that, or lower workload.max_tokens."
        )


def _warn_of_idle_settings(config: dict[str, Any], tiers: NDArray[np.uint8]) -> None:
    if moves := config["STRATA_RAM_ADAPT"]:
        if config["tier"].get("ram_moves") != moves:
            _log.warning(
                f"STRATA_RAM_ADAPT={moves} has no effect: this tier policy does not use it. Use tier=adaptive."
            )
        elif not (tiers == Tier.FILE).any():
            _log.warning(f"STRATA_RAM_ADAPT={moves} has no effect: there is no file tier. Lower memory.ram.")
        elif not (tiers == Tier.RAM).any():
            _log.warning(f"STRATA_RAM_ADAPT={moves} has no effect: RAM holds no expert. Raise memory.ram.")
    sampling = config["sampling"]
    if sampling["temperature"] == 0 and (sampling["top_k"] or sampling["top_p"] < 1):
        _log.warning("sampling.top_k and sampling.top_p have no effect while sampling.temperature is 0.")
    for name in sorted(name for name in os.environ.keys() - _VARIABLES if name.startswith("STRATA_")):
        _log.warning(f"The environment variable {name} has no effect: strata does not know it.")
