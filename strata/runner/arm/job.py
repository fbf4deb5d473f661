"""All that a child process needs to run one arm, with nothing left to decide."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hydra.errors import HydraException
from hydra.utils import instantiate

from strata.backends.shapes import KvOptions
from strata.engine.loading import Policies
from strata.engine.sampling import Sampler
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.runner.config.schema import NO_LOOKAHEAD, NO_SPECULATION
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
    lookahead: dict[str, Any] = field(default_factory=NO_LOOKAHEAD.copy)
    speculation: dict[str, Any] = field(default_factory=NO_SPECULATION.copy)
    premise: str | None = None
    trace: bool = False
    save_profile: str | None = None
    trace_path: str | None = None  # that this arm replays. It has no model then, and the stamp is the trace's.

    @property
    def requests(self) -> list[tuple[str, int]]:
        """The name and seed of each measured one, in the order they run."""
        return [(name, seed) for name in self.prompts for seed in self.seeds]

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Job":
        budgets = {key: Budget(**fields["settings"][key]) for key in ("vram", "ram")}
        kv = KvOptions(**fields["settings"].get("kv", {}))
        typed: dict[str, Any] = {
            "settings": Settings(**fields["settings"] | budgets | {"kv": kv}),
            "sampler": Sampler(**fields["sampler"]),
        }
        return Job(**fields | typed)


def make_policies(
    tier: dict[str, Any], lookahead: dict[str, Any], speculation: dict[str, Any] = NO_SPECULATION
) -> Policies:
    arguments = {key: value for key, value in tier.items() if key != "adapt_async"}  # that one is the engine's
    return Policies(
        make_policy("tier", arguments, "plan", "observe"),
        make_policy("lookahead", lookahead, "decide"),
        make_policy("speculation", speculation, "widest", "draft", "observe"),
    )


def make_policy(group: str, config: dict[str, Any], *methods: str) -> Any:
    try:
        policy = instantiate(config, _convert_="all")
    except HydraException as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise StrataError(f"Cannot make the {group} policy {config.get('_target_')}: {reason}") from error
    if not all(hasattr(policy, method) for method in methods):
        raise StrataError(f"{group}._target_ must name a class with {' and '.join(f'`{name}`' for name in methods)}.")
    return policy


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
