"""The ratio of two arms' speeds, from rounds that ran both, with its 95% interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ratio:
    value: float | None = None  # None without a round that ran both
    interval: tuple[float, float] | None = None  # None without two

    @property
    def verdict(self) -> Literal["faster", "slower", "unclear"]:
        low, high = self.interval or (1, 1)
        return "faster" if low > 1 else "slower" if high < 1 else "unclear"


def paired_ratio(pairs: Sequence[tuple[float, float]]) -> Ratio:
    """Of (arm, baseline) speeds: the geometric mean of the rounds' ratios, with Student's interval on their logs."""
    logs = [math.log(speed / baseline) for speed, baseline in pairs]
    if len(logs) < 2:
        return Ratio(math.exp(logs[0]) if logs else None)
    from scipy.special import stdtrit  # slow to import, and a single run has no use for it

    mean = statistics.fmean(logs)
    margin = float(stdtrit(len(logs) - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)))
