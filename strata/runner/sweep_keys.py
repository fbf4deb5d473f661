"""The config keys that describe a sweep, and no arm."""

from dataclasses import dataclass, fields


@dataclass
class SweepKeys:
    repeats: int | None = None
    resume: str | None = None
    runs: str = "runs"


SWEEP_KEYS = tuple(key.name for key in fields(SweepKeys))
