"""Defines the keys of a sweep, of a server, and of an arm beside the engine's. docs/reference.md explains them."""

import ipaddress
import math
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hydra.core.config_store import ConfigStore

from strata.config.judging import JUDGED
from strata.errors import StrataError, one_of, whole_number
from strata.planner.keys import EngineKeys
from strata.policies.lookahead import Never
from strata.policies.specs import spec_of
from strata.policies.speculation import Plain

_HOST_NAME = re.compile(r"(?=.{,253}$)([\w-]{1,63}\.)*[a-z_][\w-]{,62}\.?", re.ASCII | re.IGNORECASE)
_MAX_ROUNDS = 100_000


@dataclass
class CompareKeys:
    metric: str = "auto"  # The verdict is on it.
    within: str | None = None
    seed: int = 0  # It shuffles the order of the arms.
    width: float = 0.04  # repeats=auto ends when every interval is this narrow.
    minutes: float = 30  # It also ends before it would take longer than this.
    score_tokens: int = 512  # A lossy arm is set against its baseline on so many tokens.


@dataclass
class TuneKeys:
    minutes: float | None = None  # Without it, there is no search for the best settings.


@dataclass
class SweepKeys:
    repeats: str | None = None
    resume: str | None = None
    runs: str = "runs"
    timeout: float | None = None  # One process may take so many seconds.
    arms: list[Any] = field(default_factory=list)  # Each is {name, overrides}, or a name from a config file.
    compare: CompareKeys = field(default_factory=CompareKeys)
    tune: TuneKeys = field(default_factory=TuneKeys)

    def check(self) -> None:
        repeats, compare = self.repeats, self.compare
        if repeats and repeats != "auto" and not (repeats.isdecimal() and 1 <= int(repeats) <= _MAX_ROUNDS):
            raise StrataError(f"repeats is {repeats}; it must be auto, or a whole number from 1 to {_MAX_ROUNDS:,}.")
        one_of("compare.metric", compare.metric, ("auto", *JUDGED))
        positive = {"timeout": self.timeout, "compare.width": compare.width, "compare.minutes": compare.minutes}
        for key, value in (positive | {"tune.minutes": self.tune.minutes}).items():
            if value is not None and not 0 < value < math.inf:
                raise StrataError(f"{key} is {value:g}; it must be a finite number above 0.")
        if compare.score_tokens < 0:
            raise StrataError(
                f"compare.score_tokens is {compare.score_tokens}; it must be a count, or 0 for no scoring."
            )


@dataclass
class ServerKeys:
    port: int | None = None  # Without it, strata-serve speaks the line protocol. 0 picks a free one.
    host: str = "127.0.0.1"
    record: str | None = None

    def check(self) -> None:
        if self.port is not None:
            whole_number("port", self.port, 0, 65535)
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            if not _HOST_NAME.fullmatch(self.host):
                raise StrataError(
                    f"host is {self.host!r}; it must be an address or a name of this machine, with no scheme or port. "
                    "127.0.0.1 serves this machine alone, and 0.0.0.0 every network."
                ) from None


SWEEP_KEYS = tuple(key.name for key in fields(SweepKeys))
SERVER_KEYS = tuple(key.name for key in fields(ServerKeys))
SHARED_KEYS = SWEEP_KEYS + SERVER_KEYS  # No arm has these.


@dataclass
class ArmEngineKeys:
    name: str = "strata"
    bin: str | None = None
    flags: str | None = None
    trace: str | None = None
    command: str | None = None
    url: str | None = None
    model: str | None = None


@dataclass
class WorkloadKeys:
    requests: list[Any] = field(default_factory=list)
    path: str | None = None
    limit: int | None = None  # Only so many of the first requests run.
    concurrency: int = 1  # So many are in flight at once.
    prompt_tokens: int | None = None
    max_tokens: int = 128
    warmup_tokens: int = 0
    ignore_eos: bool = False
    replay: Any = False  # It may also be auto.
    prompt_cache: bool = False
    seeds: list[int] = field(default_factory=lambda: [101])


@dataclass
class SamplingKeys:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class Config(SweepKeys, ServerKeys, EngineKeys):
    engine: ArmEngineKeys = field(default_factory=ArmEngineKeys)
    workload: WorkloadKeys = field(default_factory=WorkloadKeys)
    sampling: SamplingKeys = field(default_factory=SamplingKeys)
    trace: bool = False
    premise: str | None = None


def register_schema() -> None:
    """Its defaults read the environment, so call this before each composition."""
    ConfigStore.instance().store(name="schema", node=Config)


def default_keys() -> dict[str, Any]:
    """Returns an arm's keys as they are with no override and no environment variable."""
    unset = {key.name: key.metadata["unset"] for key in fields(Config) if key.metadata}
    return {key: value for key, value in asdict(Config(**unset)).items() if key not in SHARED_KEYS}


def with_later_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns an arm's config as an earlier release stored it, with what that release did for the keys it lacked."""
    defaults = default_keys() | {"lookahead": spec_of(Never), "speculation": spec_of(Plain), "parallel": "1"}
    return {
        key: default | stored[key] if isinstance(default, dict) and key in stored else stored.get(key, default)
        for key, default in defaults.items()
    }
