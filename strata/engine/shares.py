"""Splits the rise of the engine's counters among the requests that the work was for."""

from collections.abc import Callable, Mapping


class Share:
    def __init__(self) -> None:
        self.counts: dict[str, float] = {}

    def add(self, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            self.counts[name] = self.counts.get(name, 0) + count


class Meter:
    """Reading the counters takes time, so it does that only when other requests are served."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self._read, self._shares, self._totals = read, list[Share](), dict[str, float]()

    def charge(self, shares: list[Share]) -> None:
        """What happens from now on is split evenly among these."""
        if shares == self._shares:
            return
        totals, count = self._read(), len(self._shares)
        rises = {name: totals[name] - before for name, before in self._totals.items()}
        for share in self._shares:
            share.add(rises if count == 1 else {name: rise / count for name, rise in rises.items()})
        self._shares, self._totals = shares, totals
