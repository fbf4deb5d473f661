"""From logits to a token. The random number depends on the seed and the position alone."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError

_FIRST_CANDIDATES = 256


@dataclass(frozen=True)
class Sampler:
    """Top-k, then top-p over its survivors, then min-p, then the temperature. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0  # as a share of the best token's probability

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise StrataError(f"sampling.temperature is {self.temperature}; it must be 0 or more.")
        if not 0 < self.top_p <= 1:
            raise StrataError(f"sampling.top_p is {self.top_p}; it must be above 0 and at most 1.")
        if self.top_k < 0:
            raise StrataError(f"sampling.top_k is {self.top_k}; it must be 0 (off) or more.")
        if not 0 <= self.min_p <= 1:
            raise StrataError(f"min_p is {self.min_p}; it must be from 0 to 1.")

    def pick(self, logits: NDArray[np.float32], seed: int, position: int) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not (np.isfinite(logits[best]) and np.isfinite(logits.min())):
            raise StrataError(f"The logits at position {position} are not finite. The model file may be damaged.")
        if self.temperature == 0:
            return best
        below_best = logits - logits[best]
        ids = self._survivors(below_best)
        if self.min_p:
            ids = ids[np.exp(below_best[ids]) >= self.min_p]
        cumulative = np.cumsum(np.exp(below_best[ids].astype(np.float64) / self.temperature))
        draw = np.random.Generator(np.random.Philox(key=seed, counter=position)).random()
        return int(ids[np.searchsorted(cumulative, draw * cumulative[-1], side="right")])

    def _survivors(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        if self.top_k:
            ids = _top(logits, self.top_k)
            return self._nucleus(ids, logits, np.exp(logits[ids]).sum(dtype=np.float64))
        if self.top_p == 1:
            return np.arange(len(logits))
        # The nucleus is nearly always short, so sort no more than it needs.
        total, count = np.exp(logits).sum(dtype=np.float64), _FIRST_CANDIDATES
        while len(ids := self._nucleus(_top(logits, count), logits, total)) == count:
            count *= 16
        return ids

    def _nucleus(self, ids: NDArray[np.intp], logits: NDArray[np.float32], total: np.float64) -> NDArray[np.intp]:
        cumulative = np.cumsum(np.exp(logits[ids]), dtype=np.float64)
        return ids if self.top_p == 1 else ids[: np.searchsorted(cumulative, self.top_p * total) + 1]


@dataclass(frozen=True)
class Penalties:
    """On the tokens among the `last_n`."""

    last_n: int = 0
    repeat: float = 1.0  # divides a positive logit, and multiplies any other
    freq: float = 0.0  # is then taken off for each occurrence
    present: float = 0.0  # and this once

    def applied(self, logits: NDArray[np.float32], history: list[int]) -> NDArray[np.float32]:
        ids, counts = np.unique(np.array(history[max(len(history) - self.last_n, 0) :], np.intp), return_counts=True)
        penalised, own = logits.copy(), logits[ids]
        penalised[ids] = np.where(own > 0, own / self.repeat, own * self.repeat) - (counts * self.freq + self.present)
        return penalised


@dataclass(frozen=True)
class Penalised(Sampler):
    """For one request: `history` starts as its prompt, and gains each pick."""

    penalties: Penalties = field(default_factory=Penalties)
    history: list[int] = field(default_factory=list)

    def pick(self, logits: NDArray[np.float32], seed: int, position: int) -> int:
        assert position == len(self.history)
        self.history.append(super().pick(self.penalties.applied(logits, self.history), seed, position))
        return self.history[-1]


def _top(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The best ids, best first and lowest id on ties."""
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
