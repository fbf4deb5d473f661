"""From an arm's settings and budgets to the flags that llama.cpp may be fastest with."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.runner.arm.job import Job
from strata.runner.llamacpp.build import Build
from strata.tiers.budget import tier_bytes
from strata.tiers.residency import Tier

Flags = dict[str, str | None]  # None for a flag that takes no value

_CPU_SHARES = ("0", "0.3", "0.6")  # of the cache's misses. The best depends on the PCIe link, the CPU and the format.


@dataclass(frozen=True)
class Candidate:
    """One way to run within the VRAM budget."""

    flags: Flags
    warnings: list[str]


def common_flags(build: Build, job: Job) -> Flags:
    settings = job.settings
    flags: Flags = {
        "--model": job.model_path,
        "--threads": str(settings.threads),
        "--threads-batch": str(settings.threads),
        "--ctx-size": str(settings.max_context),
        "--batch-size": str(max(settings.chunk, 2048)),
        "--ubatch-size": str(settings.chunk),
        "--parallel": "1",
    }
    if settings.device != "cuda":
        flags |= {"--device": "none", "--gpu-layers": "0"}
    elif build.gpus:
        flags |= {"--device": build.gpus[0], "--gpu-layers": "999"}
    else:
        raise StrataError(f"{build.program} finds no GPU. Give engine.bin a CUDA build, or set device=cpu.")
    if settings.kv.dtype == "int8":
        flags |= {"--cache-type-k": "q8_0", "--cache-type-v": "q8_0"}
    optional: Flags = {"--fit": "off", "--offline": None}  # `fit` would move what the budgets have placed
    if not settings.prompt_cache:
        optional |= {"--cache-ram": "0", "--ctx-checkpoints": "0"}  # or it copies state that no request reuses
    return flags | {flag: value for flag, value in optional.items() if flag in build.help}


def candidates(build: Build, job: Job, layout: ExpertLayout, tiers: NDArray[np.uint8]) -> list[Candidate]:
    """The likeliest first. `tiers` is where strata would start with the same budgets."""
    if job.settings.device != "cuda":
        warnings = _beyond_ram(layout, layout.layers) if (tiers == Tier.FILE).any() else []
        modes = ("on",) if job.settings.kv.dtype == "int8" else ("on", "off")  # a quantised cache needs it
        return [Candidate({"--flash-attn": mode}, warnings) for mode in modes]
    if (tiers == Tier.VRAM).all():
        return [Candidate({}, [])]

    vram_bytes = tier_bytes(layout, tiers, Tier.VRAM)
    # --n-cpu-moe keeps the first layers on the host, so the last ones get the VRAM.
    whole_layers = int(np.searchsorted(np.cumsum(layout.expert_bytes[::-1]) * layout.experts, vram_bytes, "right"))
    on_host = max(layout.layers - whole_layers, 1)
    found = [_with_host_layers({"--n-cpu-moe": str(on_host)}, on_host, build, job, layout)]
    if "--moe-cache-mib" in build.help and vram_bytes >> 20:
        cache: Flags = {"--cpu-moe": None, "--moe-cache-mib": str(vram_bytes >> 20)}
        shares: list[Flags] = [{"--moe-cache-cpu-share": share} for share in _CPU_SHARES]
        variants = shares if "--moe-cache-cpu-share" in build.help else [{}]
        found[:0] = [_with_host_layers(cache | each, layout.layers, build, job, layout) for each in variants]
    return found


def words(flags: Flags) -> list[str]:
    return [word for pair in flags.items() for word in pair if word is not None]


def _with_host_layers(flags: Flags, layers: int, build: Build, job: Job, layout: ExpertLayout) -> Candidate:
    """The experts of the first `layers` layers are in RAM. Unmapped, they are pinned, and cross PCIe faster."""
    needed = np.repeat(np.arange(layers), layout.experts)
    if job.settings.ram.take(needed, layout) < len(needed):
        return Candidate(flags, _beyond_ram(layout, layers))
    unmapped: Flags = {"--load-mode": "none"} if "--load-mode" in build.help else {"--no-mmap": None}
    return Candidate(flags | unmapped, [])


def _beyond_ram(layout: ExpertLayout, layers: int) -> list[str]:
    mib = int(layout.expert_bytes[:layers].sum()) * layout.experts / 2**20
    return [
        f"memory.ram cannot be enforced on llama.cpp: it maps {mib:,.0f} MiB of experts, which is over the budget, "
        "and the page cache keeps as many as fit in free RAM. That favours llama.cpp."
    ]
