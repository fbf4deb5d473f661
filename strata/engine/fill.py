"""The first fill of the tiers, hottest experts first. RAM may come out smaller than its budget, and partly pageable.

The disk is the slow part, so its queue is kept full: RAM is touched and pinned ahead of the reads, or beside them.
"""

import logging
import mmap
import os
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import Memory, bytes_at
from strata.engine.machine import available_ram
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.policies.pinning import PIN_MODES, Pinning
from strata.tiers.budget import start_tiers
from strata.tiers.loader import thread_pool
from strata.tiers.residency import Tier
from strata.tiers.store import Arena, TieredStore

_log = logging.getLogger(__name__)
_PIECE_BYTES, _LEAST_PIECES = 1 << 30, 8
_TOUCH_BYTES, _MOST_TOUCHERS = 16 << 20, 8
_HEADROOM = 64 << 20  # of RAM, that the fill leaves
_ADDRESS_HEADROOM = 512 << 20  # of address space, for work buffers and threads


def fill_tiers(store: TieredStore, settings: Settings, ranking: NDArray[np.intp]) -> None:
    start_fill(store, settings, ranking)
    store.loader.finish()


def start_fill(store: TieredStore, settings: Settings, ranking: NDArray[np.intp]) -> None:
    """On return the table is final, and VRAM is full. No pass may run before `store.loader.finish()`."""
    planned = start_tiers(store.layout, ranking, settings.placed_vram, settings.ram).flat[ranking]
    sizes = store.layout.slot_bytes[ranking // store.layout.experts]
    in_vram, in_ram = planned == Tier.VRAM, planned == Tier.RAM
    pinning = PIN_MODES[settings.pin_mode] if settings.device == "cuda" else None
    if pinning and not store.memory.pin(store.spare_arena.start, store.spare_arena.used):
        _log.warning(
            f"Pinning the {store.spare_arena.used >> 20:,} MiB of spare slots was refused. "
            "Moves are slower, and the CPU computes the experts that they leave there."
        )
    store.fill(Tier.VRAM, ranking[in_vram], Arena(store.memory.allocate_vram(int(sizes[in_vram].sum()))))
    with thread_pool(min(len(os.sched_getaffinity(0)), _MOST_TOUCHERS), "toucher") as touchers:
        _fill_ram(store, ranking[in_ram], sizes[in_ram], pinning, touchers)
    if (held := int((store.tiers == Tier.RAM).sum())) < in_ram.sum():
        _log.warning(
            f"RAM ran out with {held:,} of memory.ram's {in_ram.sum():,} experts in it. The rest stay on file."
        )
    store.loader.finish_uploads()


def _fill_ram(
    store: TieredStore, experts: NDArray[np.intp], sizes: NDArray[np.int64], pinning: Pinning | None, touchers: Executor
) -> None:
    count = _most_that_can_be_mapped(sizes)
    arena = Arena(store.memory.allocate_ram(total := int(sizes[:count].sum())))
    pieces = np.array_split(np.arange(count), max(min(_LEAST_PIECES, count), -(-total // _PIECE_BYTES), 1))
    pinned, refused = arena.start, False
    for number, piece in enumerate(pieces, 1):
        fits = available_ram() >= (piece_bytes := int(sizes[piece].sum())) + _HEADROOM
        if fits:
            _touch(arena.end, piece_bytes, touchers)
            store.fill(Tier.RAM, np.sort(experts[piece]), arena)  # a prompt copies a layer's neighbours at once
        if pinning and not refused and pinned < arena.end:
            step = pinning.after_piece(available_ram(), last=not fits or number == len(pieces))
            refused = step == "stop" or (step == "pin" and not store.memory.pin(pinned, arena.end - pinned))
            pinned = arena.end if step == "pin" and not refused else pinned
        if not fits:
            break
    if refused:
        _log.warning(
            f"Pinning stopped at {(pinned - arena.start) >> 20:,} MiB of the RAM tier's "
            f"{arena.used >> 20:,}: {'little RAM is left' if step == 'stop' else 'it was refused'}. "
            "The rest is pageable, so the CPU computes all of its experts."
        )


def _touch(address: int, count: int, touchers: Executor) -> None:
    """Takes the pages now, so that `available_ram` counts them while their reads still wait."""
    parts = (bytes_at(address + at, min(_TOUCH_BYTES, count - at)) for at in range(0, count, _TOUCH_BYTES))
    list(touchers.map(lambda part: part[:: mmap.PAGESIZE].fill(0), parts))


def _most_that_can_be_mapped(sizes: NDArray[np.int64]) -> int:
    """Under a limit on address space, or with overcommit off, that may be fewer than all."""
    count = len(sizes)
    while count:
        try:
            Memory().allocate_ram(int(sizes[:count].sum()) + _ADDRESS_HEADROOM)
            break
        except StrataError:
            count = count * 15 // 16
    return count
