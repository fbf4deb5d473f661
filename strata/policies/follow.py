"""strata's own placement: keep what was read if it is likelier than a resident, and promote only what pays."""

import numpy as np
from numpy.typing import NDArray

from strata.policies.forecast import Sequels, UseRates
from strata.policies.placement import Attentive, Start, Swap
from strata.policies.ranking import highest, lowest
from strata.tiers.residency import FILE, RAM, VRAM

_ROUND, _MOST_MOVES = 4, 96  # windows between rounds, and the most swaps into one tier and slot size in each
# A move is two transfers, a hit saves about one, and a lead in rate lasts some 24 tokens.
_PAYING_LEAD = 2 / 24
_DOOMED = 8  # the least likely of this many in RAM is about to be evicted


class Follow(Attentive):
    """Experts of one slot size trade places across layers, and whatever leaves VRAM goes to RAM."""

    def begin(self, start: Start) -> None:
        layers, experts = start.tiers.shape
        self._starts = np.arange(layers)[:, None, None] * experts
        sizes = np.repeat(start.slot_bytes, experts)
        self._kinds = [sizes == size for size in np.unique(sizes)]
        self._rates, self._sequels = UseRates(start.ranking, start.used / experts), Sequels(layers * start.used)
        self._lost = np.zeros(sizes.size, bool)  # read in this round, but overwritten before they could be kept
        self._windows = 0

    def observe_prompt(self, routed: NDArray[np.int32]) -> None:
        self._latest = (routed + self._starts).swapaxes(0, 1).reshape(routed.shape[1], -1)
        self._rates.add(self._latest)
        self._sequels.add(self._latest)

    def observe(self, routed: NDArray[np.int32]) -> None:
        self.observe_prompt(routed)
        self._windows += 1

    def keep(self, read: NDArray[np.int64], tiers: NDArray[np.uint8]) -> list[Swap]:
        """These cost no read and no copy, so any lead will do."""
        flat, forecast, swaps = tiers.ravel(), self._sequels.sharpen(self._rates.blend()), list[Swap]()
        self._lost[self._latest[flat.take(self._latest) == FILE]] = True
        self._lost[read] = False
        for kind in self._kinds:
            if not (newcomers := read[kind[read]]).size:
                continue
            if (in_ram := _among(kind, flat == RAM)).size:
                swaps += _trades(forecast, newcomers, in_ram, 0)
            else:  # with no RAM to pass through, keeping costs one transfer
                swaps += _trades(forecast, newcomers, _among(kind, flat == VRAM), _PAYING_LEAD / 2)
        return swaps

    def plan(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        """The moves that have to pay."""
        if self._windows < _ROUND:
            return []
        rates, swaps = self._rates.blend(), list[Swap]()
        vram, ram, file = (tiers.ravel() == tier for tier in (VRAM, RAM, FILE))
        for kind in self._kinds:
            in_vram, in_ram, on_file = _among(kind, vram), _among(kind, ram), kind & file
            swaps += (
                reads := _trades(rates, _among(on_file, self._lost), in_ram if in_ram.size else in_vram, _PAYING_LEAD)
            )
            if in_vram.size and in_ram.size and on_file.any():
                # In VRAM, an expert that RAM would not keep costs file reads. Any lead pays for replacing it.
                frontier = np.partition(rates.take(in_ram), len(in_ram) // _DOOMED)[len(in_ram) // _DOOMED]
                rates[in_vram[rates.take(in_vram) < frontier]] -= _PAYING_LEAD
                rates[[swap.outgoing for swap in reads]] = -np.inf
            swaps += _trades(rates, in_ram, in_vram, _PAYING_LEAD)
        self._windows, self._lost[:] = 0, False
        return swaps


def _among(these: NDArray[np.bool], those: NDArray[np.bool]) -> NDArray[np.intp]:
    return (these & those).nonzero()[0]


def _trades(rates: NDArray[np.float32], rising: NDArray[np.intp], held: NDArray[np.intp], lead: float) -> list[Swap]:
    """The likeliest of `rising` for the least likely of `held`, while they lead by enough."""
    if not (count := min(_MOST_MOVES, len(rising), len(held))):
        return []
    rising, held = rising[highest(rates.take(rising), count)], held[lowest(rates.take(held), count)]
    pays = rates[rising] > rates[held] + lead
    return list(map(Swap, rising[pays].tolist(), held[pays].tolist()))
