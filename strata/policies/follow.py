"""strata's own placement: keep what was read if it is likelier than a resident, and promote only what pays."""

import numpy as np
from numpy.typing import NDArray

from strata.policies.forecast import Sequels, UseRates
from strata.policies.placement import Start, Swap
from strata.tiers.residency import Tier

_ROUND, _MOST_PROMOTIONS = 4, 96  # windows between VRAM rounds, and the most swaps of one slot size in each
# An exchange is two transfers, a hit saves about one, and a lead in rate lasts some twelve tokens.
_PAYING_LEAD = 2 / 12


class Follow:
    """It never reads for a move, and a VRAM victim goes to RAM. Experts of one size trade across layers."""

    def begin(self, start: Start) -> None:
        layers, experts = start.tiers.shape
        self._starts = np.arange(layers)[:, None, None] * experts
        sizes = np.repeat(start.slot_bytes, experts)
        self._kinds = [sizes == size for size in np.unique(sizes)]
        self._rates, self._sequels = UseRates(start.ranking, start.used / experts), Sequels(layers * start.used)
        self._windows = 0

    def observe_prompt(self, routed: NDArray[np.int32]) -> None:
        tokens = (routed + self._starts).swapaxes(0, 1).reshape(routed.shape[1], -1)
        self._rates.add(tokens)
        self._sequels.add(tokens)

    def observe(self, routed: NDArray[np.int32]) -> None:
        self.observe_prompt(routed)
        self._windows += 1

    def plan(self, tiers: NDArray[np.uint8]) -> list[Swap]:
        if self._windows < _ROUND:
            return []
        self._windows, rates, swaps = 0, self._rates.blend(), list[Swap]()
        for kind in self._kinds:
            in_ram, in_vram = (np.flatnonzero(kind & (tiers.ravel() == tier)) for tier in (Tier.RAM, Tier.VRAM))
            swaps += _trades(rates, in_ram, in_vram, _PAYING_LEAD, _MOST_PROMOTIONS)
        return swaps

    def keep(self, read: NDArray[np.int64], tiers: NDArray[np.uint8]) -> list[Swap]:
        forecast, swaps = self._sequels.sharpen(self._rates.blend()), list[Swap]()
        for kind in self._kinds:
            newcomers = read[kind[read]]
            if (in_ram := np.flatnonzero(kind & (tiers.ravel() == Tier.RAM))).size:
                swaps += _trades(forecast, newcomers, in_ram, 0, len(read))
            else:  # with no RAM to pass through, keeping costs one transfer
                in_vram = np.flatnonzero(kind & (tiers.ravel() == Tier.VRAM))
                swaps += _trades(forecast, newcomers, in_vram, _PAYING_LEAD / 2, len(read))
        return swaps


def _trades(rates: NDArray[np.float32], rising: NDArray[np.intp], held: NDArray[np.intp], lead: float, most: int) -> list[Swap]:
    """The likeliest of `rising` for the least likely of `held`, while they lead by enough."""
    if not (count := min(most, len(rising), len(held))):
        return []
    rising, held = _least(-rates[rising], rising, count), _least(rates[held], held, count)
    pays = rates[rising] > rates[held] + lead
    return list(map(Swap, rising[pays].tolist(), held[pays].tolist()))


def _least(keys: NDArray[np.float32], experts: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """In order, and lowest id first on ties, so that every processor's sort gives the same."""
    least = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    return experts[least[np.argsort(keys[least], kind="stable")[:count]]]
