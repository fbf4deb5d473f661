"""A placement policy from outside the package: RAM holds the experts used most recently."""

import numpy as np
from numpy.typing import NDArray

VRAM, RAM, FILE = range(3)


class MostRecent:
    def __init__(self, most: int = 16) -> None:
        self.most = most  # swaps per window
        self.last_use: dict[int, int] = {}
        self.window = 0

    def observe(self, routed: NDArray[np.int32]) -> None:
        self.routed = routed.copy()
        self.window += 1

    def plan(self, tiers: NDArray[np.uint8]) -> list[tuple[int, int]]:
        if not self.window:
            return []
        swaps: list[tuple[int, int]] = []
        for layer, ids in enumerate(self.routed):
            first, used = layer * tiers.shape[1], np.unique(ids)
            self.last_use |= dict.fromkeys((first + used).tolist(), self.window)
            missed = first + used[tiers[layer, used] == FILE]
            idle = first + np.setdiff1d(np.flatnonzero(tiers[layer] == RAM), used)
            oldest = sorted(idle.tolist(), key=lambda expert: self.last_use.get(expert, 0))
            swaps += zip(missed.tolist(), oldest, strict=False)
        return swaps[-self.most :]  # the latest reads are still in memory
