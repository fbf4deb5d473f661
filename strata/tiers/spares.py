"""Spare RAM slots, beside the budget. Reads land in them, so keeping an expert swaps addresses and copies nothing."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from strata.pack.experts import ExpertSizes

READ_SPARES, _LEAST = 32, 12
BACKGROUND_LODGINGS = 96  # a whole round of the adaptive rule

# As Spare in kernels/cpu/file_tier.h.
_SPARE = np.dtype([(name, np.int64) for name in ("slot", "bytes", "holds", "turn", "state", "parts_left")])


def _sizes(layout: ExpertSizes, total: int) -> list[int]:
    """The size of each slot. The sizes share `total` by their number of layers, with a floor for each."""
    sizes, layers = np.unique(layout.slot_bytes, return_counts=True)
    counts = np.clip(total * layers // layout.layers, min(total, _LEAST), layers * layout.experts)
    each: list[int] = np.repeat(sizes, counts).tolist()
    return each


def spare_bytes(layout: ExpertSizes, lodgings: int) -> int:
    return sum(_sizes(layout, READ_SPARES)) + sum(_sizes(layout, lodgings))


class Spares:
    """Slots that a pass reads its misses into, and lodgings, which hold an expert in the middle of a move."""

    def __init__(
        self, layout: ExpertSizes, lodgings: int, carve: Callable[[int], int], reads: int = READ_SPARES
    ) -> None:
        sizes = _sizes(layout, reads)
        self.table = np.zeros(len(sizes), _SPARE)
        self.table["slot"], self.table["bytes"], self.table["holds"] = list(map(carve, sizes)), sizes, -1
        self._slots, self._holds, self._turns = (self.table[name] for name in ("slot", "holds", "turn"))
        self.lodgings: dict[int, list[int]] = {size: [] for size in sizes}  # the free ones, by size
        for size in _sizes(layout, lodgings):
            self.lodgings[size].append(carve(size))

    @property
    def turn(self) -> int:
        """Of the latest read that is still held."""
        return int(self._turns[self._turns.argmax()])

    def read_since(self, turn: int) -> NDArray[np.int64]:
        """The experts read after that turn and still held, oldest first."""
        recent = (self._turns > turn).nonzero()[0]
        return self._holds[recent[self._turns[recent].argsort()]]

    def forget(self) -> None:
        self._holds[:], self._turns[:] = -1, 0

    def find(self, expert: int) -> int | None:
        """The index of a spare that holds it."""
        index = int((self._holds == expert).argmax())
        return index if self._holds.item(index) == expert else None

    def trade(self, index: int, vacated: int) -> int:
        """Gives up that spare's slot, and takes `vacated` in its place."""
        slot: int = self._slots.item(index)
        self._slots[index], self._holds[index], self._turns[index] = vacated, -1, 0
        return slot
