"""The config keys that describe a sweep, and no arm."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class CompareKeys:
    within: str | None = None


@dataclass
class SweepKeys:
    repeats: int | None = None
    resume: str | None = None
    runs: str = "runs"
    arms: list[Any] = field(default_factory=list)  # {name, overrides}, or the name of one that a config file defines
    compare: CompareKeys = field(default_factory=CompareKeys)


SWEEP_KEYS = tuple(key.name for key in fields(SweepKeys))
