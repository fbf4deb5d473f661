"""How likely each expert is to be needed by the next few tokens. Experts are `layer * experts + id`."""

import numpy as np
from numpy.typing import NDArray

_HALF_LIVES = np.array([[4], [24], [256]], np.float32)  # tokens: the phrase, the passage, the conversation
_DECAY = 0.5 ** (1 / _HALF_LIVES)
_WEIGHTS = np.array([0.2, 0.6, 0.2], np.float32)
_FLOOR = 0.01  # of the profile's rate, that is never forgotten. It also keeps the rates clear of slow denormals.

_MEMORY, _SIGNATURE = 1024, 96  # tokens remembered, and the entries by which they are compared
_LIKENESSES, _SEQUEL = 8, 6  # the most similar tokens, and how many tokens after each count
_SEQUEL_WEIGHTS = 0.7 ** np.arange(_SEQUEL) / (0.7 ** np.arange(_SEQUEL)).sum()
_STEPS = np.arange(1, _SEQUEL + 1)
_DOUBT, _TRUST = 0.3, 0.5


class UseRates:
    """Uses per token, averaged over three horizons."""

    def __init__(self, ranking: NDArray[np.intp], mean_rate: float) -> None:
        self._profile = np.empty(len(ranking), np.float32)
        self._profile[ranking] = np.linspace(2 * mean_rate, mean_rate / len(ranking), len(ranking))
        self._rates = np.tile(self._profile, (len(_HALF_LIVES), 1))
        self._floor = _FLOOR * self._profile

    def add(self, tokens: NDArray[np.intp]) -> None:
        """`tokens` is [tokens, entries] experts, oldest first."""
        gains = (1 - _DECAY) * _DECAY ** np.arange(len(tokens) - 1, -1, -1, dtype=np.float32)
        by_horizon = zip(self._rates, (_DECAY ** len(tokens)).ravel(), gains.repeat(tokens.shape[1], 1), strict=True)
        for rates, kept, by_entry in by_horizon:  # one at a time stays in the processor's cache
            rates *= kept
            rates += (1 - kept) * self._floor
            np.add.at(rates, tokens.ravel(), by_entry)

    def blend(self) -> NDArray[np.float32]:
        blended: NDArray[np.float32] = np.einsum("h,he->e", _WEIGHTS, self._rates)
        return blended


class Sequels:
    """What followed the earlier tokens that routed most like the latest. Words and phrases recur, and so do experts."""

    def __init__(self, entries: int) -> None:
        self._tokens = np.zeros((_MEMORY, entries), np.intp)  # a ring
        self._compared = slice(None, None, -(-entries // _SIGNATURE))
        self._signatures = self._tokens[:, self._compared].copy()
        self._count = 0

    def add(self, tokens: NDArray[np.intp]) -> None:
        for count, token in enumerate(tokens[-_MEMORY:], self._count + max(len(tokens) - _MEMORY, 0)):
            self._tokens[count % _MEMORY], self._signatures[count % _MEMORY] = token, token[self._compared]
        self._count += len(tokens)

    def sharpen(self, rates: NDArray[np.float32]) -> NDArray[np.float32]:
        """The rates, moved towards those of the sequels as far as the likenesses warrant."""
        earlier = np.arange(max(0, self._count - _MEMORY), self._count - _SEQUEL)
        if len(earlier) < _LIKENESSES:
            return rates
        latest, surprise = self._tokens[(self._count - 1) % _MEMORY], np.zeros(len(rates), np.float32)
        surprise[latest] = np.maximum(1 - rates[latest], 0.01) ** 2  # sharing a rare expert says more
        overlaps = np.einsum("ts->t", surprise.take(self._signatures[: self._count], mode="wrap"))
        likeness = overlaps.take(earlier % _MEMORY) / overlaps[(self._count - 1) % _MEMORY]
        best = (-likeness).argpartition(_LIKENESSES - 1)[:_LIKENESSES]
        weights = likeness[best] ** 3
        weights *= _TRUST / (weights.sum() + _DOUBT)
        sequels = self._tokens.take((earlier[best, None] + _STEPS) % _MEMORY, axis=0)
        gains = (weights[:, None] * _SEQUEL_WEIGHTS).astype(np.float32)
        sharpened: NDArray[np.float32] = (1 - gains.sum()) * rates
        np.add.at(sharpened, sequels.ravel(), gains.repeat(sequels.shape[2]))
        return sharpened
