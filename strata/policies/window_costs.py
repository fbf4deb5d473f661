"""What a window of each width costs on this machine, learnt from the windows that have run."""

import math
from typing import NamedTuple

import numpy as np

from strata.backends.shapes import MAX_WINDOW

_WIDTHS = np.arange(1, MAX_WINDOW + 1)
# Covariances of the widths' log costs: all rise together, or the curve over the widths bends.
_LEVEL = np.ones((MAX_WINDOW, MAX_WINDOW))
_SHAPE = 0.25**2 * np.outer(np.log(_WIDTHS), np.log(_WIDTHS)) + 0.05**2 * (np.minimum.outer(_WIDTHS, _WIDTHS) - 1)
_DRIFT = 0.03**2 * _LEVEL + _SHAPE / 2000  # per window
_NOISE = 0.15**2  # of one timing
_OUTLIER, _OPTIMISM = 3.0, 0.5  # in standard deviations
_PLAIN_EVERY = 40  # windows


class Timing(NamedTuple):
    """Of one round of the decode loop."""

    width: int
    window_s: float  # the pass, sampling and the commit
    drafting_s: float


class WindowCosts:
    """A Kalman filter over the log costs.

    An average per width would go stale: as the context grows or the tiers warm up, every width's cost changes, but
    only those in use are timed. Here each timing corrects them all.
    """

    def __init__(self) -> None:
        self._mean = np.log(0.02 * (1 + 0.25 * (_WIDTHS - 1)))
        self._covariance = 10 * _LEVEL + _SHAPE
        self._windows = self._last_plain = 0

    @property
    def plain_is_due(self) -> bool:
        """Wide windows alone never show what a plain one would cost. So one is timed now and then, at first often."""
        return self._windows - self._last_plain >= min(self._last_plain, _PLAIN_EVERY)

    def observe(self, timing: Timing) -> None:
        self._windows += 1
        if timing.width == 1:
            self._last_plain = self._windows
        index, covariance = timing.width - 1, self._covariance + _DRIFT
        variance = covariance[index, index] + _NOISE
        limit = _OUTLIER * math.sqrt(variance)
        surprise = min(max(math.log(timing.window_s) - self._mean[index], -limit), limit)
        gain = covariance[index] / variance
        self._mean += gain * surprise
        self._covariance = covariance - gain[:, None] * covariance[index]

    def seconds(self) -> list[float]:
        """By the number of drafts. A width that is in doubt looks cheaper, so that it gets tried."""
        hopeful = np.exp(self._mean - _OPTIMISM * np.sqrt(self._covariance.diagonal()))
        return list(map(float, np.maximum.accumulate(hopeful)))
