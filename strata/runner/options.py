"""Checks an arm's values once, at the edge, and turns them into the engine's plain objects."""

from dataclasses import dataclass
from typing import Any

from strata.backends.native import SIMD_FEATURES
from strata.engine.sampling import Sampler
from strata.engine.settings import DEVICES, Wishes
from strata.errors import StrataError
from strata.runner.job import make_placement
from strata.runner.source import Source, read_source
from strata.runner.workload import Request, read_requests
from strata.tiers.budget import Budget, parse_bytes

_MAX_THREADS, _MAX_CHUNK, _MAX_CONTEXT = 1024, 1 << 15, 1 << 24


@dataclass(frozen=True)
class Options:
    source: Source
    wishes: Wishes
    sampler: Sampler
    requests: list[Request]


def read_options(config: dict[str, Any]) -> Options:
    memory, workload = config["memory"], config["workload"]
    _count("STRATA_RAM_ADAPT", config["STRATA_RAM_ADAPT"], least=0)
    _count("workload.max_tokens", workload["max_tokens"])
    _count("workload.warmup_tokens", workload["warmup_tokens"], least=0)
    if not workload["seeds"]:
        raise StrataError("workload.seeds is empty. Each request runs once per seed, so give at least one.")
    for seed in workload["seeds"]:
        _count("workload.seeds", seed, least=0, most=2**64 - 1)
    make_placement(config["tier"])

    wishes = Wishes(
        device=_choice("device", config["device"], DEVICES),
        threads=None if config["threads"] == "auto" else _count("threads", config["threads"], most=_MAX_THREADS),
        simd=_choice("simd", config["simd"], tuple(SIMD_FEATURES)),
        vram=None if memory["vram"] == "auto" else Budget.parse(memory["vram"], "memory.vram"),
        ram=None if memory["ram"] == "auto" else Budget.parse(memory["ram"], "memory.ram"),
        vram_reserve=parse_bytes(memory["vram_reserve"], "memory.vram_reserve"),
        pcie_share=None if memory["pcie_share"] == "auto" else _share("memory.pcie_share", memory["pcie_share"]),
        max_context=_count("kv.max_context", config["kv"]["max_context"], most=_MAX_CONTEXT),
        chunk=None
        if (chunk := config["prefill"]["chunk"]) == "auto"
        else _count("prefill.chunk", chunk, most=_MAX_CHUNK),
    )
    return Options(read_source(config["pack"]), wishes, Sampler(**config["sampling"]), read_requests(workload))


def _choice(key: str, value: str, options: tuple[str, ...]) -> str | None:
    if value not in ("auto", *options):
        raise StrataError(f"{key}={value} is unknown. Choose from: auto, {', '.join(options)}.")
    return None if value == "auto" else value


def _count(key: str, value: int | str, least: int = 1, most: int = 2**31 - 1) -> int:
    if not str(value).isdecimal() or not least <= int(value) <= most:
        raise StrataError(f"{key} is {value}; it must be a whole number from {least} to {most:,}.")
    return int(value)


def _share(key: str, value: str) -> float:
    try:
        if 0 <= float(value) <= 1:
            return float(value)
    except ValueError:
        pass
    raise StrataError(f"{key} is {value}; it must be auto or a number from 0 to 1.")
