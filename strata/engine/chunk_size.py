"""Settles `prefill.chunk=auto`. `cost` gives the bytes that a model needs beside its experts, with some chunk."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.backends.cuda.ring import RingShape
from strata.engine.ledger import Ledger
from strata.engine.settings import Settings, Wishes
from strata.pack.experts import ExpertLayout
from strata.tiers.budget import Budget, start_tiers, tier_bytes
from strata.tiers.residency import Tier

_CHUNK_STEP = 256


@dataclass(frozen=True)
class _ChunkRule:
    least: int
    most: int
    share: float  # of an automatic budget that is too small for all experts, which a larger chunk may take


_GPU_CHUNKS = _ChunkRule(256, 8192, 1 / 4)
_CPU_CHUNKS = _ChunkRule(Settings.chunk, 2048, 1 / 16)  # with a file tier, which each chunk reads


def plan_gpu_prefill(
    wishes: Wishes,
    layout: ExpertLayout,
    ranking: NDArray[np.intp],
    vram: Ledger,
    ram: Ledger,
    cost: Callable[[int], int],
) -> int:
    """Charges for the ring if any expert is left outside VRAM, and returns the chunk."""
    least = wishes.chunk or _GPU_CHUNKS.least
    tiers = start_tiers(layout, ranking, wishes.vram or Budget(vram.room(cost(least)), "bytes"), Budget(0, "slots"))
    complete = bool((tiers == Tier.VRAM).all())

    def with_ring(chunk: int) -> int:
        return cost(chunk) + (0 if complete else RingShape.of(layout, chunk).vram_bytes)

    if complete or wishes.vram:
        spare = vram.room(with_ring(least) + tier_bytes(layout, tiers, Tier.VRAM))
    else:
        spare = int(_GPU_CHUNKS.share * vram.room(with_ring(least)))
    chunk = wishes.chunk or _largest_chunk(_GPU_CHUNKS, wishes.max_context, with_ring, with_ring(least) + spare)
    if not complete:
        ring = RingShape.of(layout, chunk)
        vram.parts["prefill ring"], ram.parts["prefill reads"] = ring.vram_bytes, ring.ram_bytes
    return chunk


def plan_cpu_prefill(
    wishes: Wishes, layout: ExpertLayout, ranking: NDArray[np.intp], ram: Ledger, cost: Callable[[int], int]
) -> int:
    if wishes.chunk:
        return wishes.chunk
    vram, least = wishes.vram or Budget(0, "slots"), cost(_CPU_CHUNKS.least)
    taken = least + tier_bytes(layout, start_tiers(layout, ranking, vram, Budget(0, "slots")), Tier.VRAM)
    tiers = start_tiers(layout, ranking, vram, wishes.ram or Budget(ram.room(taken), "bytes"))
    if not (tiers == Tier.FILE).any():
        return _CPU_CHUNKS.least
    spare = ram.room(taken + tier_bytes(layout, tiers, Tier.RAM)) if wishes.ram else _CPU_CHUNKS.share * ram.room(taken)
    return _largest_chunk(_CPU_CHUNKS, wishes.max_context, cost, least + int(spare))


def _largest_chunk(rule: _ChunkRule, context: int, cost: Callable[[int], int], limit: int) -> int:
    larger = range(rule.least + _CHUNK_STEP, min(rule.most, context + _CHUNK_STEP - 1) + 1, _CHUNK_STEP)
    return rule.least + _CHUNK_STEP * bisect_right(larger, limit, key=cost)
