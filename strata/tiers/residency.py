"""The one table of where each expert is."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Tier(IntEnum):
    VRAM = 0
    RAM = 1
    FILE = 2


MOVING = 3  # in place of a tier, where a policy is shown the table while moves are in flight


class Residency:
    """All arrays are [layers, experts]. An expert is in exactly one tier."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.tiers = np.full(shape, Tier.FILE, np.uint8)
        self.vram = np.zeros(shape, np.uint64)  # slot addresses; 0 where the expert is not in that tier
        self.ram = np.zeros(shape, np.uint64)
        self.version = 0

    def where(self, expert: int) -> tuple[Tier, int]:
        """Its tier and its slot's address."""
        return Tier(int(self.tiers.flat[expert])), int(self.vram.flat[expert] | self.ram.flat[expert])

    def settle(self, expert: int | NDArray[np.int64], tier: Tier, slot: int | NDArray[np.int64] = 0) -> None:
        """Call it only between passes, and only once the bytes are in the slot."""
        self.tiers.flat[expert] = tier
        self.vram.flat[expert] = slot if tier is Tier.VRAM else 0
        self.ram.flat[expert] = slot if tier is Tier.RAM else 0
        self.version += 1
