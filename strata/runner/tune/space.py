"""The settings worth trying. A choice is a few overrides, and at most one choice of each factor is taken."""

from pathlib import Path

from strata.models import model_of
from strata.models.mtp import read_head
from strata.pack.pack import Pack
from strata.runner.arm.job import Job

Choice = tuple[str, ...]
PLACEMENTS: list[Choice] = [(), ("tier=follow",), ("STRATA_RAM_ADAPT=8",), ("tier=lru",), ("tier=static",)]


def placements(fixed: set[str]) -> list[Choice]:
    return PLACEMENTS[:1] if _is_fixed("tier", fixed, "STRATA_RAM_ADAPT") else PLACEMENTS


def factors(job: Job, metrics: dict[str, float], placement: Choice, fixed: set[str]) -> dict[str, list[Choice]]:
    """What a replay cannot judge, the most promising first. `metrics` are those of a run of `job`."""
    settings, found = job.settings, dict[str, list[Choice]]()
    on_gpu, in_vram, in_ram = settings.device == "cuda", metrics["vram_slots"], metrics["ram_experts"]
    if "speculation" not in fixed and not _is_fixed("speculation.window", fixed):
        drafter = "mtp" if job.speculation.get("path") or _has_head(job) else "lookup"
        windows = ["auto", "2", "4"] if drafter == "mtp" else ["auto"]
        found["speculation"] = [(f"speculation={drafter}", f"speculation.window={window}") for window in windows]
    elif job.speculation.get("window") == "auto" and not job.speculation["_target_"].endswith("Plain"):
        found["speculation"] = [
            (f"speculation.window={window}",) for window in (2, 4) if "speculation.window" not in fixed
        ]
    if not _is_fixed("lookahead", fixed, "STRATA_LOOKAHEAD", "STRATA_LOOKAHEAD_STATS"):
        found["lookahead"] = [("lookahead=none",)] * bool(metrics["file_experts"])
        found["lookahead"] += [("lookahead=foresight",)] * bool(on_gpu and in_ram)
        found["lookahead"] += [("lookahead=preload",)] * bool(settings.vram_cache)
    if (
        in_vram
        and in_ram + metrics["file_experts"]
        and placement != ("tier=static",)
        and "tier.adapt_async" not in fixed
    ):
        found["background"] = [("++tier.adapt_async=true",)]
    if on_gpu and in_ram and "memory.pcie_share" not in fixed:
        shares = {round(min(max(settings.pcie_share + step, 0), 1), 2) for step in (-0.2, 0.2)} - {settings.pcie_share}
        found["pcie"] = [(f"memory.pcie_share={share}",) for share in sorted(shares)]
    if "threads" not in fixed and (not on_gpu or in_ram + metrics["file_experts"]):
        counts = {settings.threads - 1, settings.threads // 2} - {0}
        found["threads"] = [(f"threads={count}",) for count in sorted(counts, reverse=True)]
    return {name: choices for name, choices in found.items() if choices}


def _is_fixed(group: str, fixed: set[str], *others: str) -> bool:
    own = (key for key in fixed if key != "tier.adapt_async")
    return any(key in (group, *others) or key.startswith(f"{group}.") for key in own)


def _has_head(job: Job) -> bool:
    pack = Pack(Path(job.model_path))
    return read_head(pack, model_of(pack), None) is not None
