"""All that a child process needs to run one arm, with nothing left to decide."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.errors import HydraException
from hydra.utils import instantiate

from strata.engine.sampling import Sampler
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.policies.placement import Placement
from strata.tiers.budget import Budget


@dataclass(frozen=True)
class Job:
    model_path: str
    model_stamp: str
    profile_path: str
    settings: Settings
    tier: dict[str, Any]
    sampler: Sampler
    prompts: dict[str, list[int]]  # by name. Ids, because a chat template may write today's date.
    seeds: list[int]
    max_tokens: int
    warmup_tokens: int
    ignore_eos: bool
    host: dict[str, Any]
    warnings: list[str]
    synthetic: bool = False
    lossy: bool = False
    replay: bool = False  # workload.replay: the sweep is to fill in `forced`
    forced: list[list[int]] | None = None  # the output ids of each measured request, in the order they run
    llamacpp_bin: str | None = None  # the folder of the programs that run this arm in strata's place

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Job":
        budgets = {key: Budget(**fields["settings"][key]) for key in ("vram", "ram")}
        typed: dict[str, Any] = {
            "settings": Settings(**fields["settings"] | budgets),
            "sampler": Sampler(**fields["sampler"]),
        }
        return Job(**fields | typed)


def make_placement(tier: dict[str, Any]) -> Placement:
    try:
        placement: Placement = instantiate(tier, _convert_="all")
    except HydraException as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise StrataError(f"Cannot make the tier policy {tier.get('_target_')}: {reason}") from error
    if not (hasattr(placement, "plan") and hasattr(placement, "observe")):
        raise StrataError("tier._target_ must name a class with the methods `plan` and `observe`.")
    return placement


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that gains each of strata's warnings, for the record."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    log, collector = logging.getLogger("strata"), Collector(logging.WARNING)
    log.addHandler(collector)
    try:
        yield warnings
    finally:
        log.removeHandler(collector)
