"""Lists the settings worth trying. A choice is a few overrides, and at most one choice of each factor is taken.

The search drops those that the planner refuses, finds idle or has chosen already. Of the planner's choices, only three
are not varied: the budgets take all that is safe, the context is no matter of speed, and pinning affects only loading.
"""

from collections.abc import Sequence

from strata.platform.processor import usable_cpus
from strata.policies.specs import make_policy
from strata.runner.arm.job import Job

Choice = tuple[str, ...]
_NAMED: list[Choice] = [("tier=follow",), ("STRATA_RAM_ADAPT=8",), ("tier=lru",), ("tier=static",)]
_DRAFTERS: list[Choice] = [
    ("speculation=mtp",),
    *(("speculation=mtp", f"speculation.window={window}") for window in (2, 4)),
    ("speculation=lookup",),
]


def name_of(choice: Choice) -> str:
    latest = {override.partition("=")[0]: override.lstrip("+") for override in choice}
    return " ".join(latest.values()) or "defaults"


def placements(job: Job, fixed: set[str]) -> list[Choice]:
    """Returns what a replay can judge, beside the placement of `job`. `fixed` has the keys that the user has set."""
    # A named tier runs alone, so it has to ask for the drafts that the planner has chosen.
    drafts = ("speculation=mtp",) * (_uses_head(job) and "speculation" not in fixed)
    choices = [] if _is_fixed("tier", fixed, "STRATA_RAM_ADAPT") else [each + drafts for each in _NAMED]
    if job.plan.device == "cuda" and "memory.vram_cache" not in fixed:
        return [*choices, *((f"memory.vram_cache={share}",) for share in ("0", "50%", "100%"))]
    return choices


def factors(job: Job, metrics: dict[str, float], fixed: set[str], simd: Sequence[str]) -> dict[str, list[Choice]]:
    """Returns what a replay cannot judge, the most promising first. `metrics` are those of a run with its budgets."""
    plan, on_gpu, found = job.plan, job.plan.device == "cuda", dict[str, list[Choice]]()
    if not fixed & {"speculation", "speculation._target_", "speculation.window"}:
        found["speculation"] = [("speculation=none",)] * _uses_head(job) + _DRAFTERS
    elif "speculation.window" not in fixed:
        found["speculation"] = [(f"speculation.window={window}",) for window in (2, 4)]
    if "prefill.chunk" not in fixed:
        # A chunk counts only if a prompt fills it, or if its buffers take the experts' room.
        longest, is_short = max(map(len, job.prompts.values())), metrics["ram_experts" if on_gpu else "file_experts"]
        rival = plan.chunk if plan.long_chunk else 2 * plan.chunk  # A chunk that is named never borrows the cache.
        sizes = [rival] * (longest > plan.chunk) + [plan.chunk // 2] * bool(longest > plan.chunk // 2 or is_short)
        found["chunk"] = [(f"prefill.chunk={size}",) for size in sizes]
    if not _is_fixed("lookahead", fixed, "STRATA_LOOKAHEAD", "STRATA_LOOKAHEAD_STATS"):
        names = ["none"] if job.predicts else ["always"] * bool(metrics["file_experts"])
        names += ["preload", "foresight"] * on_gpu
        found["lookahead"] = [(f"lookahead={name}",) for name in names]
    if "tier.adapt_async" not in fixed:
        found["background"] = [(f"++tier.adapt_async={str(not plan.adapt_async).lower()}",)]
    if on_gpu and "memory.pcie_share" not in fixed:
        shares = (round(min(max(plan.pcie_share + step, 0), 1), 2) for step in (-0.2, 0.2))
        found["pcie"] = [(f"memory.pcie_share={share}",) for share in shares]
    if not on_gpu or metrics["ram_experts"] or metrics["file_experts"]:
        if "threads" not in fixed:
            counts = (plan.threads - 1, min(len(usable_cpus()), 2 * plan.threads), plan.threads // 2)
            found["threads"] = [(f"threads={count}",) for count in counts if count]
        if "simd" not in fixed:
            found["simd"] = [(f"simd={name}",) for name in simd if name != "portable"]
    if on_gpu and "device" not in fixed and (metrics["ram_experts"] or metrics["file_experts"]):
        found["device"] = [("device=cpu",)]
    return found


def _uses_head(job: Job) -> bool:
    return bool(make_policy("speculation", job.plan.speculation).uses_head)


def _is_fixed(group: str, fixed: set[str], *others: str) -> bool:
    own = (key for key in fixed if key != "tier.adapt_async")
    return any(key in (group, *others) or key.startswith(f"{group}.") for key in own)
