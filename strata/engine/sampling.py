"""Picks a token from logits. The random number depends on the seed and the position alone."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from strata.engine.logits import Logits, best_of
from strata.errors import StrataError

_FIRST_CANDIDATES, _BLOCK, _DRAWS = 32, 1024, 64
_NEVER = -1e9  # A logit must be finite.
_COLDEST = 1e-20  # A lower temperature would overflow, and picks the same.


@dataclass(frozen=True)
class Sampler:
    """It applies top-k, top-p, min-p and the temperature, in that order. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all tokens.
    min_p: float = 0.0  # It is a share of the best token's probability.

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
        if (best := best_of(logits)) is None:
            raise StrataError(f"The logits at position {position} are not finite. The model file may be damaged.")
        if self.temperature == 0:
            return best
        row = Logits(logits, best)
        draw, temperature = _draws(seed, position // _DRAWS)[position % _DRAWS], max(self.temperature, _COLDEST)
        if not self.top_k and self.top_p == 1 and not self.min_p:
            return _among_all(row.weights(temperature), draw)
        ids = self._survivors(row)
        below_best = row.values[ids] - row.top
        weights = np.exp(below_best.astype(np.float64) / temperature)
        if self.min_p:
            weights *= np.exp(below_best) >= self.min_p
        return int(ids[_place(weights, draw)])

    def _survivors(self, row: Logits) -> NDArray[np.intp]:
        """Returns the tokens that top-k and top-p keep, or with neither, those that min-p may keep."""
        if not self.top_k and self.top_p == 1:
            return np.flatnonzero(row.values >= row.top + np.float32(math.log(self.min_p) - 0.01))
        # The nucleus is nearly always short, so sort no more than it needs.
        total, count = 0 if self.top_k else row.total_weight(), self.top_k or _FIRST_CANDIDATES
        while True:
            ids = row.likeliest(count)
            if self.top_p < 1:
                cumulative = np.exp(row.values[ids] - row.top).cumsum(dtype=np.float64)
                ids = ids[: cumulative.searchsorted(self.top_p * (total or cumulative[-1])) + 1]
            if self.top_k or len(ids) < count:
                return ids
            count *= 16


@dataclass(frozen=True)
class Penalties:
    """They apply to the tokens among the `last_n`."""

    last_n: int = 0
    repeat: float = 1.0  # It divides a positive logit, and multiplies any other.
    freq: float = 0.0  # This is then taken off for each occurrence,
    present: float = 0.0  # and this once.

    def applied(self, logits: NDArray[np.float32], history: list[int]) -> NDArray[np.float32]:
        ids, counts = np.unique(np.array(history[max(len(history) - self.last_n, 0) :], np.intp), return_counts=True)
        penalised = logits.copy()
        penalised[ids] = self.of(logits[ids], counts)
        return penalised

    def of(self, logits: NDArray[np.float32], counts: NDArray[np.integer]) -> NDArray[np.float32]:
        """Returns the logits of tokens that have each occurred so many times, and at least once."""
        scaled = np.where(logits > 0, logits / self.repeat, logits * self.repeat)
        penalised: NDArray[np.float32] = (scaled - (counts * self.freq + self.present)).astype(np.float32)
        return penalised


@dataclass(frozen=True)
class Penalised(Sampler):
    """It serves one request. `history` starts as its prompt, and gains each pick."""

    penalties: Penalties = field(default_factory=Penalties)
    history: list[int] = field(default_factory=list)

    def pick(self, logits: NDArray[np.float32], seed: int, position: int) -> int:
        assert position == len(self.history)
        self.history.append(super().pick(self.penalties.applied(logits, self.history), seed, position))
        return self.history[-1]


@dataclass(frozen=True, kw_only=True)
class Suppressing(Sampler):
    """Keeps another sampler from some tokens, whatever it adds to their logits."""

    sampler: Sampler
    ids: list[int]

    def pick(self, logits: NDArray[np.float32], seed: int, position: int) -> int:
        rest = np.array(logits)
        rest[self.ids] = _NEVER
        return self.sampler.pick(rest, seed, position)


def token_ids(listed: object, vocabulary: int) -> list[int]:
    """Returns those of a file's ids that are tokens. llama.cpp passes over the others too."""
    return [id for id in listed if type(id) is int and 0 <= id < vocabulary] if isinstance(listed, list) else []


@lru_cache(maxsize=64)  # Each running request has its own.
def _draws(seed: int, block: int) -> list[float]:
    """A generator is slow to make, so it serves a block of positions. Each value of its counter gives four numbers."""
    generator = np.random.Generator(np.random.Philox(key=seed, counter=block * _DRAWS))
    draws: list[float] = generator.random(4 * _DRAWS)[::4].tolist()
    return draws


def _place(weights: NDArray[np.floating], draw: float) -> int:
    """Returns the index whose share of the weights holds `draw`, which is from 0 to below 1."""
    cumulative = weights.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(draw * cumulative[-1], side="right"))


def _among_all(weights: NDArray[np.float32], draw: float) -> int:
    """Does what `_place` does, but finds the block first, since a running sum over all weights is slow."""
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).astype(np.float64)
    block = _place(sums, draw)
    within = min(max((draw * sums.sum() - sums[:block].sum()) / sums[block], 0), 1 - 1e-12)
    return block * _BLOCK + _place(weights[block * _BLOCK :][:_BLOCK], within)
