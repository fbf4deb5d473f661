"""Describes a running engine to another thread, by reading host memory alone. Decoding does nothing for it.

A pass may run meanwhile, so two figures may be a window apart.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.structs import Tier
from strata.engine.scheduler import Scheduler


class Snapshot(NamedTuple):
    tiers: NDArray[np.uint8]  # [layers, experts] The host has placed each expert in that Tier.
    cached: NDArray[np.bool_]  # [layers, experts] These are in RAM, and also in an unlocked slot of VRAM.
    counters: dict[str, float]
    parked_conversations: int
    parked_bytes: int
    suspensions: int  # So often has a running request been parked, for want of KV blocks.


def snapshot_of(scheduler: Scheduler) -> Snapshot:
    store, cache = scheduler.executor.store, scheduler.cache
    tiers, parked = store.tiers.copy(), list(cache.store.parked)
    counters = scheduler.executor.tiering.host_counters() | scheduler.speculator.counts
    cached = (store.vram != 0) & (tiers == Tier.RAM)
    return Snapshot(tiers, cached, counters, len(parked), cache.store.size(parked, []), scheduler.suspensions)
