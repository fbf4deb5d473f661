"""Spare RAM slots, beside the budget. Reads land in them, so keeping an expert swaps addresses and copies nothing."""

from collections.abc import Callable

import numpy as np

from strata.backends.memory import address_of
from strata.pack.experts import ExpertLayout

MAX_SPARES, _MIN_SPARES = 32, 12

# As Spares in kernels/cpu/file_tier.h.
_RING = np.dtype([("count", "i8"), ("next", "i8"), ("slots", "u8", (MAX_SPARES,)), ("holds", "i8", (MAX_SPARES,))])


def spare_counts(layout: ExpertLayout, on_file: int) -> dict[int, int]:
    """The slots for reads, by slot size: the sizes share 32 between them, with a floor for each."""
    sizes, layers = np.unique(layout.slot_bytes, return_counts=True)
    return {
        int(size): max(1, min(on_file, max(_MIN_SPARES, MAX_SPARES * int(count) // layout.layers)))
        for size, count in zip(sizes, layers, strict=True)
    }


def spare_bytes(layout: ExpertLayout, on_file: int) -> int:
    return sum(size * (count + 1) for size, count in spare_counts(layout, on_file).items())


class Spares:
    """For each slot size, a ring that reads take in turn, and one slot for exchanges with VRAM."""

    def __init__(self, layout: ExpertLayout, on_file: int, carve: Callable[[int], int]) -> None:
        self._layout = layout
        self._rings, self.exchange_slots = {}, {}
        for size, count in spare_counts(layout, on_file).items():
            ring = self._rings[size] = np.zeros((), _RING)
            ring["count"], ring["holds"] = count, -1
            ring["slots"][:count] = [carve(size) for _ in range(count)]
            self.exchange_slots[size] = carve(size)
        self.rings_by_layer = np.array(
            [address_of(self._rings[size]) for size in layout.slot_bytes.tolist()], np.uint64
        )

    def holding(self, expert: int) -> int:
        """The spare slot that still has this expert's bytes from a read, or 0."""
        ring = self._rings[self._layout.slot_size(expert)]
        return int(next(iter(ring["slots"][ring["holds"] == expert]), 0))

    def trade(self, expert: int, slot: int, vacated: int) -> None:
        """Takes `slot`, which holds `expert`, out of its ring, and puts `vacated` in its place."""
        ring = self._rings[self._layout.slot_size(expert)]
        position = ring["slots"] == slot
        ring["slots"][position], ring["holds"][position] = vacated, -1
