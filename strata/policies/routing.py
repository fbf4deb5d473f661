"""Routing policies: which routed experts go uncomputed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.tiers.residency import VRAM


@dataclass(frozen=True)
class TailSkip:
    """Drops an expert outside VRAM that no token of the window ranks among its first `rank`. 0 drops none."""

    rank: int = 0

    def served(self, experts: NDArray[np.int64], tiers: NDArray[np.uint8]) -> NDArray[np.int64]:
        """Of a window's [layers, tokens, used] experts, the entries that are computed."""
        if not self.rank:
            return experts.ravel()
        needed = tiers.ravel() == VRAM
        needed[experts[..., : self.rank]] = True
        return np.extract(needed[experts], experts)
