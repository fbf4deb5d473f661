"""What sampling asks of a token's logits. With a summary from the backend, most of them are never read."""

import math

import numpy as np
from numpy.typing import NDArray

from strata.backends.shapes import SUMMARY_BLOCK
from strata.policies.extremes import highest


class Summarised(np.ndarray[tuple[int], np.dtype[np.float32]]):
    """Logits, and a [2, blocks] summary: each block's peak, or NaN if one is not finite; its sum of exp(logit - peak).

    A copy, which may be changed, has no summary.
    """

    summary: NDArray[np.float32] | None = None


def summarised(values: NDArray[np.float32], summary: NDArray[np.float32]) -> Summarised:
    logits = values.view(Summarised)
    logits.summary = summary
    return logits


class Logits:
    def __init__(self, values: NDArray[np.float32]) -> None:
        self.values = np.asarray(values)
        self._summary = values.summary if isinstance(values, Summarised) else None
        if self._summary is None:
            self.best = int(self.values.argmax())  # the first NaN, if there is one
            other = self.values.min()
        else:
            block = int(self._summary[0].argmax())
            self.best = block * SUMMARY_BLOCK + int(
                self.values[block * SUMMARY_BLOCK : (block + 1) * SUMMARY_BLOCK].argmax()
            )
            other = self._summary[0, block]
        self.top: np.float32 = self.values[self.best]
        self.are_finite = math.isfinite(self.top) and math.isfinite(other)

    def likeliest(self, count: int) -> NDArray[np.intp]:
        """Best first, and the lowest id on ties."""
        if self._summary is None:
            return highest(self.values, count)
        ids = (np.sort(highest(self._summary[0], count))[:, None] * SUMMARY_BLOCK + np.arange(SUMMARY_BLOCK)).ravel()
        ids = ids[: ids.searchsorted(len(self.values))]
        return ids[highest(self.values.take(ids), count)]

    def weights(self, temperature: float) -> NDArray[np.float32]:
        """Of all tokens. The best has 1."""
        weights: NDArray[np.float32] = self.values - self.top
        if temperature != 1:
            weights *= np.float32(1 / temperature)
        np.exp(weights, out=weights)
        return weights

    def total_weight(self) -> float:
        """At a temperature of 1."""
        if self._summary is None:
            return float(self.weights(1).sum())
        return float((np.exp(self._summary[0] - self.top) * self._summary[1]).sum())
