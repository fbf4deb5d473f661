"""Turns an arm's settings and budgets into the flags that llama.cpp may be fastest with."""

import itertools
import logging
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.backends.structs import Tier
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.policies.speculation import Lookup, Mtp, Speculation
from strata.runner.arm.job import Job
from strata.runner.llamacpp.build import Build
from strata.tiers.budget import tier_bytes

Flags = dict[str, str | None]  # A flag that takes no value has None.

BATCH, CACHE = "--ubatch-size", "--moe-cache-mib"
_LEAST_BATCH, _CONTEXT_STEP = 512, 256
# The CPU takes these shares of the cache's misses. Pinned experts cross PCIe at full speed. One thread faults in and
# copies the mapped ones, so the CPU's several threads then do better.
_SHARES_IF_PINNED, _SHARES_IF_MAPPED = ("0", "0.25", "0.6", "0.9"), ("0.9", "0.5", "0")
_log = logging.getLogger(__name__)

# These are llama.cpp's drafters and their count flags. Its other n-gram drafters would remember the warm-up's answer.
_KINDS = {Lookup: ("ngram-simple", "--spec-ngram-simple-size-m"), Mtp: ("draft-mtp", "--spec-draft-n-max")}


def common_flags(build: Build, job: Job) -> Flags:
    plan, batch = job.plan, batch_sizes(job)[0]
    flags: Flags = {
        "--model": job.plan.model_path,
        "--threads": str(plan.threads),
        "--threads-batch": str(plan.threads),
        "--ctx-size": str(_context(job)),
        "--batch-size": str(max(batch, 2048)),
        BATCH: str(batch),
        "--parallel": str(plan.parallel),
    }
    if plan.device != "cuda":
        flags |= {"--device": "none", "--gpu-layers": "0"}
    elif build.gpus:
        flags |= {"--device": build.gpus[0], "--gpu-layers": "999"}
    else:
        raise StrataError(f"{build.program} finds no GPU. Give engine.bin a CUDA build, or set device=cpu.")
    if plan.kv.dtype == "int8":
        flags |= {"--cache-type-k": "q8_0", "--cache-type-v": "q8_0"}
    optional: Flags = {"--fit": "off", "--offline": None}  # `fit` would override the budgets.
    if job.warmup_tokens:
        optional["--no-warmup"] = None  # Its own warm-up runs every expert, and the workload has one.
    if not plan.prompt_cache:
        optional |= {"--cache-ram": "0", "--ctx-checkpoints": "0"}  # Otherwise it copies state for nothing.
    return flags | {flag: value for flag, value in optional.items() if flag in build.help}


def _context(job: Job) -> int:
    """Each slot gets an equal part of the context, which must hold the longest request."""
    longest = max((len(ids) + max(job.tokens_of(name), job.warmup_tokens) for name, ids in job.prompts.items()))
    per_slot = -(-(longest + 1) // _CONTEXT_STEP) * _CONTEXT_STEP
    return max(job.plan.max_context, job.plan.parallel * per_slot) if job.plan.parallel > 1 else job.plan.max_context


def batch_sizes(job: Job) -> list[int]:
    """Returns the largest first, since each batch of a prompt uploads the host's experts anew."""
    longest = max(map(len, job.prompts.values()), default=0)
    first = min(max(longest, _LEAST_BATCH), job.plan.max_context if job.is_prompt_only else job.plan.chunk)
    return [first, *(size for size in (8192, 4096, 2048, 1024, _LEAST_BATCH) if size < first)]


def candidates(build: Build, job: Job, layout: ExpertLayout, tiers: NDArray[np.uint8]) -> list[Flags]:
    """Returns the ways to run within the budgets, the likeliest first. `tiers` is where strata would start."""
    if job.plan.device != "cuda":
        # Repacking makes a copy, which unlike the mapping cannot be dropped when memory is short.
        mapped: Flags = {"--no-repack": None} if job.memory_cap and (tiers == Tier.FILE).any() else {}
        modes = ("on",) if job.plan.kv.dtype == "int8" else ("on", "off")  # A quantised cache needs it.
        return [{"--flash-attn": mode} | mapped for mode in modes]
    samples = "--backend-sampling" in build.help and not job.is_prompt_only
    sampling: Flags = {"--backend-sampling": None} if samples else {}  # The host then skips the logits.
    if (tiers == Tier.VRAM).all():
        return [sampling, {}] if samples else [{}]

    vram_bytes = tier_bytes(layout, tiers, Tier.VRAM)
    # --n-cpu-moe keeps the first layers on the host, so the last ones get the VRAM.
    whole_layers = int(np.searchsorted(np.cumsum(layout.expert_bytes[::-1]) * layout.experts, vram_bytes, "right"))
    layered = _on_host(max(layout.layers - whole_layers, 1), build, job, layout) | sampling
    if CACHE not in build.help or not vram_bytes >> 20 or job.is_prompt_only:  # Only decode fills the cache.
        return [layered]
    cache = _on_host(layout.layers, build, job, layout) | sampling | {CACHE: str(vram_bytes >> 20)}
    if "--moe-cache-cpu-share" not in build.help:
        return [cache, layered]
    shares = _SHARES_IF_PINNED if _fits_ram(layout.layers, job, layout) else _SHARES_IF_MAPPED
    return [*(cache | {"--moe-cache-cpu-share": share} for share in shares), layered]


def speculation_flags(build: Build, policy: Speculation, model: Path, head: Path | None) -> Flags:
    """`head` is where the MTP head is, which may be the model's own file."""
    if policy.widest == 1 or (policy.uses_head and not head):
        return {}
    kind, count = _KINDS.get(type(policy), ("", ""))
    is_readable = not head or head == model or (head.is_file() and head.suffix == ".gguf")
    if not (kind and kind in build.help.get("--spec-type", "") and count in build.help and is_readable):
        why = "this build has no such drafts" if is_readable else "it reads an MTP head only from a GGUF file"
        _log.warning(f"speculation has no effect on llama.cpp: {why}.")
        return {}
    flags: Flags = {"--spec-type": kind}
    if isinstance(policy.window, int):
        flags[count] = str(policy.window - 1)
        if kind == "ngram-simple":  # It drops any draft that is shorter than the match.
            flags["--spec-ngram-simple-size-n"] = flags[count]
    if head and head != model:
        flags["--spec-draft-model"] = str(head)
    if policy.min_p and head:
        flags["--spec-draft-p-min"] = str(policy.min_p)
    elif policy.min_p:
        _log.warning("speculation.min_p has no effect on llama.cpp: its n-gram drafts have no probability.")
    return flags


def overridden(flags: Flags, given: list[str], build: Build) -> Flags:
    """A flag of the user's replaces ours in any spelling, its negation included."""
    own: Flags = {}
    for word, following in itertools.pairwise([*given, "--end"]):
        if _is_flag(word):
            if word not in build.help or word in own:
                why = "twice" if word in own else f"which `{build.program} --help` does not list"
                raise StrataError(f"engine.flags has {word}, {why}. Correct it.")
            own[word] = None if _is_flag(following) else following
        elif not _is_flag(following):
            raise StrataError(f"engine.flags has two values in a row: {word} {following}. A flag takes one at most.")
    replaced = {build.help[flag] for flag in own}
    return {flag: value for flag, value in flags.items() if build.help.get(flag) not in replaced} | own


def beyond_ram(flags: Flags, job: Job, layout: ExpertLayout, tiers: NDArray[np.uint8]) -> int:
    """Returns the bytes of experts that llama.cpp maps, if they are over the RAM budget and there is no cap."""
    on_host = max(int(flags.get("--n-cpu-moe") or 0) - layout.first_block, 0)  # The flag counts dense blocks too.
    layers = on_host if job.plan.device == "cuda" else layout.layers
    fits = _fits_ram(layers, job, layout) if job.plan.device == "cuda" else not (tiers == Tier.FILE).any()
    return 0 if fits or job.memory_cap else int(layout.expert_bytes[:layers].sum()) * layout.experts


def words(flags: Flags) -> list[str]:
    return [word for pair in flags.items() for word in pair if word is not None]


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[a-z]", word))


def _on_host(layers: int, build: Build, job: Job, layout: ExpertLayout) -> Flags:
    """Keeps the experts of the first so many layers in RAM. Unmapped, they are pinned, and cross PCIe faster."""
    unmapped: Flags = {"--load-mode": "none"} if "--load-mode" in build.help else {"--no-mmap": None}
    return {"--n-cpu-moe": str(layout.first_block + layers), **(unmapped if _fits_ram(layers, job, layout) else {})}


def _fits_ram(layers: int, job: Job, layout: ExpertLayout) -> bool:
    needed = np.repeat(np.arange(min(layers, layout.layers)), layout.experts)
    return job.plan.ram.take(needed, layout) == len(needed)
