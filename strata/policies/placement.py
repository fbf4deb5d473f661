"""Placement policies: which experts trade places before the next decode window."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from strata.tiers.residency import Tier

# Thresholds on an expert's decayed count of routed entries.
HOT = 2.0  # at least this, to move up a tier
VRAM_LEAD = 1.5  # over the expert it displaces; without a lead, near-equals trade places for ever
COLD = 0.5  # below this, to give up a place in RAM
RAM_PAIRS_PER_LAYER = 4
_FORGOTTEN = 1e-30  # a count would otherwise end as a denormal, which is slow to multiply


class Swap(NamedTuple):
    """Two experts, each as `layer * experts + id`, trade places. `incoming` is in the slower tier."""

    incoming: int
    outgoing: int


class Start(NamedTuple):
    """What `Attentive.begin` is told."""

    tiers: NDArray[np.uint8]  # [layers, experts], after the fill
    ranking: NDArray[np.intp]  # all experts, hottest first by the profile
    slot_bytes: NDArray[np.int64]  # [layers]
    used: int  # experts per token and layer


class Placement(Protocol):
    def observe(self, routed: NDArray[np.int32]) -> None:
        """After each decode window: the [layers, tokens, used] ids that it routed to."""

    def plan(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        """Before each decode window: the swaps to make, in order. `tiers` is [layers, experts] of Tier, read-only."""


class Static:
    """Keeps the start placement."""

    def observe(self, routed: NDArray[np.int32]) -> None:
        pass

    def plan(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        return []


class Attentive(Static):
    """The base of a policy that wants to hear more. Any other class may use these names as it likes."""

    def begin(self, start: Start) -> None:
        """Once, after the fill."""

    def observe_prompt(self, routed: NDArray[np.int32]) -> None:
        """After each prompt chunk."""

    def keep(self, read: NDArray[np.int64], tiers: NDArray[np.uint8]) -> list[Swap]:
        """After `observe`: swaps for the window's reads that are still in spare slots, which come oldest first."""
        return []


@dataclass
class Adaptive:
    """Follows a decayed count of each expert's use. Experts trade places within their layer.

    Every `every` windows, up to `swaps` experts move into VRAM and the counts shrink by `decay`.
    Before every window, up to `ram_moves` move from the file into RAM.
    """

    every: int = 4
    swaps: int = 96
    decay: float = 0.7
    ram_moves: int = 0
    _counts: NDArray[np.float32] = field(init=False, repr=False, default_factory=lambda: np.zeros(0, np.float32))
    _windows: int = field(init=False, default=0)  # since the last round

    def __post_init__(self) -> None:
        if self.every < 1 or self.swaps < 0 or self.ram_moves < 0 or not 0 <= self.decay <= 1:
            raise ValueError("every must be at least 1, swaps and ram_moves at least 0, and decay from 0 to 1")

    def observe(self, routed: NDArray[np.int32]) -> None:
        np.add.at(self._counts, (np.arange(len(routed))[:, None, None], routed), np.float32(1))
        self._windows += 1

    def plan(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        if not self._counts.size:
            self._counts = np.zeros(tiers.shape, np.float32)
        swaps = []
        if self._windows >= self.every:
            swaps = self._vram_round(tiers)
            self._counts *= self.decay
            self._counts[self._counts < _FORGOTTEN] = 0
            self._windows = 0
        if self.ram_moves:
            swaps += self._ram_round(_after(tiers, swaps))
        return swaps

    def _vram_round(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        in_vram = tiers == Tier.VRAM
        pairs = _pair_up(self._counts, ~in_vram & (self._counts >= HOT), in_vram, tiers.shape[1])
        return _best(self._counts, pairs, VRAM_LEAD, self.swaps)

    def _ram_round(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        hot = (tiers == Tier.FILE) & (self._counts >= HOT)
        cold = (tiers == Tier.RAM) & (self._counts < COLD)
        return _best(self._counts, _pair_up(self._counts, hot, cold, RAM_PAIRS_PER_LAYER), 0, self.ram_moves)


def _pair_up(
    counts: NDArray[np.float32], candidates: NDArray[np.bool], victims: NDArray[np.bool], per_layer: int
) -> list[Swap]:
    """In each layer, the i-th hottest candidate with the i-th coldest victim. Lower ids go first on ties."""
    pairs: list[Swap] = []
    for layer in np.flatnonzero(candidates.any(axis=1) & victims.any(axis=1)):
        rising, falling = np.flatnonzero(candidates[layer]), np.flatnonzero(victims[layer])
        rising = rising[np.argsort(-counts[layer, rising], kind="stable")[:per_layer]]
        falling = falling[np.argsort(counts[layer, falling], kind="stable")[: len(rising)]]
        first = layer * counts.shape[1]
        pairs += map(Swap, (first + rising).tolist(), (first + falling).tolist())
    return pairs


def _best(counts: NDArray[np.float32], pairs: list[Swap], least_gain: float, most: int) -> list[Swap]:
    """The pairs that gain most, over all layers."""
    if not pairs:
        return []
    incoming, outgoing = counts.ravel()[np.array(pairs)].T
    gains = incoming - outgoing
    return [pairs[i] for i in np.argsort(-gains, kind="stable")[:most] if gains[i] >= least_gain]


def _after(tiers: NDArray[np.uint8], swaps: list[Swap]) -> NDArray[np.uint8]:
    tiers = tiers.copy()
    for incoming, outgoing in swaps:
        tiers.flat[[incoming, outgoing]] = tiers.flat[[outgoing, incoming]]
    return tiers
