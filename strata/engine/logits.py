"""Answers sampling's questions about a token's logits. With a summary from the backend, most are never read."""

import math

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import SUMMARY_BLOCK
from strata.backends.ops import Output
from strata.policies.extremes import highest


class Summarised(np.ndarray[tuple[int], np.dtype[np.float32]]):
    """These logits carry the [2, blocks] summary of `Output`. A copy, which may be changed, has none."""

    summary: NDArray[np.float32] | None = None
    peaks: NDArray[np.float32]  # This is the summary's first row.
    plain: NDArray[np.float32]  # The same values are quicker to slice as a plain array.


def summarised(values: NDArray[np.float32], summary: NDArray[np.float32]) -> Summarised:
    logits = values.view(Summarised)
    logits.summary, logits.peaks, logits.plain = summary, summary[0], values
    return logits


def rows_of(output: Output) -> list[NDArray[np.float32]]:
    """Returns each token's logits, with their summary if the backend has made one."""
    return list(output.values if output.summary is None else map(summarised, output.values, output.summary))


def best_of(values: NDArray[np.float32]) -> int | None:
    """Returns the best token, the lowest id on ties, or None if any logit is not finite."""
    if isinstance(values, Summarised) and values.summary is not None:
        block = int(values.peaks.argmax())  # This finds the first NaN, if there is one.
        first, are_finite = block * SUMMARY_BLOCK, math.isfinite(values.peaks.item(block))
        return first + int(values.plain[first : first + SUMMARY_BLOCK].argmax()) if are_finite else None
    best = int(values.argmax())
    return best if math.isfinite(values.item(best)) and math.isfinite(values.min()) else None


class Logits:
    def __init__(self, values: NDArray[np.float32], best: int) -> None:
        self.values = np.asarray(values)
        self._summary = values.summary if isinstance(values, Summarised) else None
        self.top: np.float32 = self.values[best]

    def likeliest(self, count: int) -> NDArray[np.intp]:
        """Returns that many tokens, best first, and the lowest id on ties."""
        if self._summary is None:
            return highest(self.values, count)
        ids = (np.sort(highest(self._summary[0], count))[:, None] * SUMMARY_BLOCK + np.arange(SUMMARY_BLOCK)).ravel()
        ids = ids[: ids.searchsorted(len(self.values))]
        return ids[highest(self.values.take(ids), count)]

    def weights(self, temperature: float) -> NDArray[np.float32]:
        """Returns every token's probability, scaled so that the best has 1."""
        weights: NDArray[np.float32] = self.values - self.top
        if temperature != 1:
            weights *= np.float32(1 / temperature)
        np.exp(weights, out=weights)
        return weights

    def total_weight(self) -> float:
        """Returns the sum of the weights at a temperature of 1."""
        if self._summary is None:
            return float(self.weights(1).sum())
        return float((np.exp(self._summary[0] - self.top) * self._summary[1]).sum())
