"""Learns what a window of each width costs on this machine, from the windows that have run."""

import math
from typing import NamedTuple

import numpy as np

from strata.backends.limits import MAX_WINDOW

_WIDTHS = np.arange(1, MAX_WINDOW + 1)
# These are covariances of the widths' log costs: all rise together, or the curve over the widths bends.
_LEVEL = np.ones((MAX_WINDOW, MAX_WINDOW))
_SHAPE = 0.25**2 * np.outer(np.log(_WIDTHS), np.log(_WIDTHS)) + 0.05**2 * (np.minimum.outer(_WIDTHS, _WIDTHS) - 1)
_DRIFT = 0.03**2 * _LEVEL + _SHAPE / 2000  # The costs drift by this much in each window.
_NOISE = 0.15**2  # This is the variance of one timing.
_MOST_FASTER, _MOST_SLOWER, _OPTIMISM = 3.0, 1.0, 0.5  # These are standard deviations. Noise only slows.
_RETRY_EVERY = 40  # A neglected width is tried again after this many windows.
_FAIR_SHAPE = 1 + 0.4 * (_WIDTHS - 1)


class Timing(NamedTuple):
    """It times one round of the decode loop."""

    width: int
    window_s: float  # It covers the pass, sampling and the commit.
    drafting_s: float
    is_shared: bool = False  # If set, other sequences had rows in the pass too.


class WindowCosts:
    """It is a Kalman filter over the log costs.

    An average per width would go stale: as the context grows or the tiers warm up, every width's cost changes, but
    only those in use are timed. Here each timing corrects them all.
    """

    def __init__(self) -> None:
        self._mean = np.log(0.02 * _FAIR_SHAPE)
        self._covariance = 100 * _LEVEL + _SHAPE
        self._windows = self._wide_windows = self._last_plain = self._last_wide = 0

    @property
    def plain_is_due(self) -> bool:
        """Wide windows alone never show what a plain one would cost. So one is timed now and then, at first often."""
        return self._windows - self._last_plain >= min(self._last_plain, _RETRY_EVERY)

    def observe(self, timing: Timing) -> None:
        self._windows += 1
        if timing.width == 1:
            self._last_plain = self._windows
        else:
            self._last_wide, self._wide_windows = self._windows, self._wide_windows + 1
        if timing.is_shared:  # Its time says nothing about its own width.
            return
        index, covariance = timing.width - 1, self._covariance + _DRIFT
        variance = covariance[index, index] + _NOISE
        deviation = math.sqrt(variance)
        surprise = math.log(timing.window_s) - self._mean[index]
        surprise = min(max(surprise, -_MOST_FASTER * deviation), _MOST_SLOWER * deviation)
        gain = covariance[index] / variance
        self._mean += gain * surprise
        self._covariance = covariance - gain[:, None] * covariance[index]

    def seconds(self) -> list[float]:
        """Returns a window's cost by its number of drafts. A width that is in doubt looks cheaper, so it gets tried."""
        hopeful = np.exp(self._mean - _OPTIMISM * np.sqrt(self._covariance.diagonal()))
        if self._windows - self._last_wide >= min(4 * self._wide_windows, _RETRY_EVERY):
            hopeful = np.minimum(hopeful, hopeful[0] * _FAIR_SHAPE)  # A few slow windows must not end drafting.
        return list(map(float, np.maximum.accumulate(hopeful)))
