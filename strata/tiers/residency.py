"""The one table of where each expert is."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Tier(IntEnum):
    VRAM = 0
    RAM = 1
    FILE = 2


VRAM, RAM, FILE = map(int, Tier)  # NumPy compares a table with these seven times faster than with the enum
MOVING = 3  # in place of a tier, where a policy is shown the table while moves are in flight


class Residency:
    """All arrays are [layers, experts]. An expert is in exactly one tier."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.tiers = np.full(shape, Tier.FILE, np.uint8)
        self.vram = np.zeros(shape, np.uint64)  # slot addresses; 0 where the expert is not in that tier
        self.ram = np.zeros(shape, np.uint64)
        self.version = 0

    @property
    def sole_tier(self) -> Tier | None:
        """The one that has all experts, if any does. Then none can ever move."""
        return Tier(self.tiers.min()) if self.tiers.min() == self.tiers.max() else None

    def settle_all(self, experts: NDArray[np.intp], tier: Tier, slots: NDArray[np.int64] | int = 0) -> None:
        self.tiers.flat[experts] = tier
        self.vram.flat[experts] = slots if tier == VRAM else 0
        self.ram.flat[experts] = slots if tier == RAM else 0
        self.version += 1
