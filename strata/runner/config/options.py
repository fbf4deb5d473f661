"""Checks an arm's values once, at the edge, and turns them into the engine's plain objects."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from strata.backends.native import SIMD_FEATURES
from strata.backends.shapes import KvOptions
from strata.engine.loading import Policies
from strata.engine.sampling import Sampler
from strata.engine.settings import DEVICES, Wishes
from strata.errors import StrataError
from strata.paths import user_path
from strata.policies.optimal import Optimal
from strata.policies.pinning import PIN_GUARDS
from strata.runner.arm.job import make_policies
from strata.runner.arm.premise import PREMISES
from strata.runner.config.source import Source, read_source
from strata.runner.config.workload import Request, read_requests
from strata.tiers.budget import Budget, parse_bytes
from strata.tiers.file import FILE_IO

_MAX_THREADS, _MAX_CHUNK, _MAX_CONTEXT = 1024, 1 << 15, 1 << 24


@dataclass(frozen=True)
class Options:
    source: Source | None  # a replay has none
    wishes: Wishes
    sampler: Sampler
    requests: list[Request]
    policies: Policies
    profile: Path | None
    save_profile: Path | None
    llamacpp_bin: Path | None
    llamacpp_flags: list[str] | None
    replayed_trace: Path | None
    on_file: Budget | None
    vram_total: int | None
    cap: int | Literal["auto"] | None


def read_options(config: dict[str, Any]) -> Options:
    memory, workload, kv = config["memory"], config["workload"], config["kv"]
    _count("STRATA_RAM_ADAPT", config["STRATA_RAM_ADAPT"], least=0)
    _count("workload.max_tokens", workload["max_tokens"])
    _count("workload.warmup_tokens", workload["warmup_tokens"], least=0)
    if workload["prompt_tokens"] is not None:
        _count("workload.prompt_tokens", workload["prompt_tokens"], most=_MAX_CONTEXT)
    if memory["on_file"] and memory["ram"] != "auto":
        raise StrataError("memory.on_file decides the RAM budget, so it needs memory.ram=auto. Set either.")
    if not workload["seeds"]:
        raise StrataError("workload.seeds is empty. Each request runs once per seed, so give at least one.")
    for seed in workload["seeds"]:
        _count("workload.seeds", seed, least=0, most=2**64 - 1)
    for key in ("STRATA_LOOKAHEAD", "STRATA_LOOKAHEAD_STATS"):
        _count(key, config[key] or 0, least=0, most=1)
    _one_of("workload.replay", workload["replay"], (False, True, "auto"))
    _one_of("premise", config["premise"], (None, *PREMISES))
    policies = make_policies(config["tier"], config["lookahead"], config["speculation"])
    engine = _one_of("engine.name", config["engine"]["name"], ("strata", "llamacpp", "replay"))
    if isinstance(policies.placement, Optimal) and engine != "replay":
        raise StrataError("tier=optimal needs to know the future, so it runs only with engine=replay.")
    save_profile = _path(config["pack"]["save_profile"])
    if save_profile and (save_profile.is_dir() or not save_profile.parent.is_dir()):
        raise StrataError(f"pack.save_profile={save_profile} must name a file in a folder that exists.")

    wishes = Wishes(
        device=_choice("device", config["device"], DEVICES),
        threads=None if config["threads"] == "auto" else _count("threads", config["threads"], most=_MAX_THREADS),
        simd=_choice("simd", config["simd"], tuple(SIMD_FEATURES)),
        vram=None if memory["vram"] == "auto" else Budget.parse(memory["vram"], "memory.vram"),
        ram=None if memory["ram"] == "auto" else Budget.parse(memory["ram"], "memory.ram"),
        vram_reserve=parse_bytes(memory["vram_reserve"], "memory.vram_reserve"),
        pcie_share=None if memory["pcie_share"] == "auto" else _share("memory.pcie_share", memory["pcie_share"]),
        max_context=_count("kv.max_context", kv["max_context"], most=_MAX_CONTEXT),
        chunk=None
        if (chunk := config["prefill"]["chunk"]) == "auto"
        else _count("prefill.chunk", chunk, most=_MAX_CHUNK),
        kv=KvOptions(
            _one_of("kv.dtype", kv["dtype"], ("f16", "int8")),
            None if kv["resident"] is None else _count("kv.resident", kv["resident"], most=_MAX_CONTEXT),
        ),
        prompt_cache=workload["prompt_cache"],
        file_io=_one_of("memory.file_io", memory["file_io"], FILE_IO),
        adapt_async=_one_of("tier.adapt_async", config["tier"].get("adapt_async", False), (False, True)),
        vram_cache=_percentage("memory.vram_cache", memory["vram_cache"]),
        pin_mode=_pin_mode(str(config["STRATA_PIN_GUARD"])),
        skip=_skip(str(config["STRATA_ROUTE_TAIL_SKIP"])),
        guest_slots=getattr(policies.lookahead, "slots", 0) if config["STRATA_LOOKAHEAD"] != 0 else 0,
    )
    return Options(
        None if engine == "replay" else read_source(config["pack"]),
        wishes,
        Sampler(**config["sampling"]),
        read_requests(workload),
        policies,
        _path(config["pack"]["profile"]),
        save_profile,
        _needed(config["engine"], "bin", "the folder of llama.cpp's programs") if engine == "llamacpp" else None,
        _words("engine.flags", config["engine"]["flags"]),
        _needed(config["engine"], "trace", "a file that trace=true has saved") if engine == "replay" else None,
        Budget.parse(memory["on_file"], "memory.on_file") if memory["on_file"] else None,
        _size("memory.vram_total", memory["vram_total"]),
        "auto" if memory["cap"] == "auto" else _size("memory.cap", memory["cap"]),
    )


def _size(key: str, text: str | None) -> int | None:
    if (size := None if text is None else parse_bytes(text, key)) == 0:
        raise StrataError(f"{key}={text} leaves no room. Give a size, or null for no limit.")
    return size


def _words(key: str, text: str | None) -> list[str] | None:
    try:
        words = None if text is None else shlex.split(text)
    except ValueError as error:
        raise StrataError(f"Cannot read {key}: {error}. Write it as in a shell.") from error
    if words and not words[0].startswith("-"):
        raise StrataError(f"{key} starts with {words[0]}, which is no flag. Write it as in `--flash-attn on`.")
    return words


def _path(text: str | None) -> Path | None:
    return user_path(text) if text else None


def _needed(engine: dict[str, Any], key: str, meaning: str) -> Path:
    if not engine[key]:
        raise StrataError(f"engine={engine['name']} needs engine.{key}, {meaning}.")
    return user_path(engine[key])


def _pin_mode(guard: str) -> str | None:
    by_number = {str(number): mode for number, mode in enumerate(PIN_GUARDS)}
    if by_number.get(guard, guard) not in PIN_GUARDS:
        raise StrataError(f"STRATA_PIN_GUARD={guard} is unknown. Choose from: 0 or bulk, 1 or auto, 2 or paced.")
    return None if by_number.get(guard, guard) == "auto" else by_number.get(guard, guard)


def _skip(text: str) -> Budget:
    if not re.fullmatch(r"\d{1,4}|\d{1,2}(\.\d+)?%", text):
        raise StrataError(f"STRATA_ROUTE_TAIL_SKIP is {text}; give 0 (off), a rank (7), or a share of the ranks (70%).")
    return Budget(float(text.rstrip("%")), "%" if text.endswith("%") else "slots")


def _one_of(key: str, value: Any, options: tuple[Any, ...]) -> Any:
    if value not in options:
        names = ", ".join("null" if option is None else str(option).lower() for option in options)
        raise StrataError(f"{key}={value} is unknown. Choose from: {names}.")
    return value


def _choice(key: str, value: str, options: tuple[str, ...]) -> str | None:
    return None if _one_of(key, value, ("auto", *options)) == "auto" else value


def _count(key: str, value: int | str, least: int = 1, most: int = 2**31 - 1) -> int:
    if not str(value).isdecimal() or not least <= int(value) <= most:
        raise StrataError(f"{key} is {value}; it must be a whole number from {least} to {most:,}.")
    return int(value)


def _percentage(key: str, text: str) -> float:
    if not re.fullmatch(r"0|(100|\d{1,2}(\.\d+)?) ?%", text):
        raise StrataError(f"{key} is {text}; it must be a share of memory.vram, from 0 to 100%.")
    return float(text.rstrip("%")) / 100


def _share(key: str, value: str) -> float:
    try:
        if 0 <= float(value) <= 1:
            return float(value)
    except ValueError:
        pass
    raise StrataError(f"{key} is {value}; it must be auto or a number from 0 to 1.")
