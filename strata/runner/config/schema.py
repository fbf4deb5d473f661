"""Every config key, with its type. docs/configuration.md explains them."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from strata.runner.config.sweep_keys import SWEEP_KEYS, SweepKeys

NO_LOOKAHEAD = {"_target_": "strata.policies.lookahead.Never"}
NO_SPECULATION = {"_target_": "strata.policies.speculation.Plain"}


@dataclass
class EngineConfig:
    name: str = "strata"
    bin: str | None = None
    flags: str | None = None
    trace: str | None = None


@dataclass
class PackConfig:
    path: str | None = None
    size: str | None = None  # these two are the synthetic model's
    mix: str | None = None
    profile: str | None = None
    save_profile: str | None = None


@dataclass
class VramRuleConfig:
    _target_: str = MISSING
    adapt_async: bool = False
    every: int = MISSING
    swaps: int = MISSING
    decay: float = MISSING


@dataclass
class AdaptiveConfig(VramRuleConfig):
    ram_moves: int = MISSING


@dataclass
class LruConfig(VramRuleConfig):
    pool: str = MISSING


@dataclass
class MemoryConfig:
    vram: str = "auto"
    ram: str = "auto"
    vram_cache: str = "0"
    on_file: str | None = None
    cap: str | None = None
    vram_total: str | None = None
    vram_reserve: str = "700MiB"
    pcie_share: str = "auto"
    file_io: str = "direct"


@dataclass
class KvConfig:
    max_context: int = 8192
    dtype: str = "f16"
    resident: int | None = None


@dataclass
class PrefillConfig:
    chunk: str = "auto"


@dataclass
class WorkloadConfig:
    requests: list[Any] = field(default_factory=list)
    path: str | None = None
    prompt_tokens: int | None = None
    max_tokens: int = 128
    warmup_tokens: int = 0
    ignore_eos: bool = False
    replay: Any = False  # or auto
    prompt_cache: bool = False
    seeds: list[int] = field(default_factory=lambda: [101])


@dataclass
class SamplingConfig:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class Config(SweepKeys):
    engine: EngineConfig = field(default_factory=EngineConfig)
    pack: PackConfig = field(default_factory=PackConfig)
    tier: Any = MISSING  # `_target_` and its arguments: any class may stand here
    lookahead: Any = MISSING
    speculation: Any = MISSING
    workload: WorkloadConfig = field(default_factory=WorkloadConfig)
    device: str = "auto"
    threads: str = "auto"
    simd: str = "auto"
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    kv: KvConfig = field(default_factory=KvConfig)
    prefill: PrefillConfig = field(default_factory=PrefillConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    STRATA_RAM_ADAPT: int = 0
    STRATA_ROUTE_TAIL_SKIP: Any = 0
    STRATA_LOOKAHEAD: int | None = None
    STRATA_LOOKAHEAD_STATS: int = 0
    STRATA_PIN_GUARD: Any = 1
    trace: bool = False
    premise: str | None = None


def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    store.store(group="tier", name="adaptive_schema", node=AdaptiveConfig)
    store.store(group="tier", name="lru_schema", node=LruConfig)


def with_later_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """An arm's config as an earlier release stored it, with what that release did for the keys that it lacked."""
    defaults = asdict(Config(tier={}, lookahead=NO_LOOKAHEAD, speculation=NO_SPECULATION))
    return {
        key: default | stored[key] if isinstance(default, dict) and key in stored else stored.get(key, default)
        for key, default in defaults.items()
        if key not in SWEEP_KEYS
    }


def default_keys() -> dict[str, Any]:
    return asdict(
        Config(
            tier=asdict(AdaptiveConfig()) | asdict(LruConfig()),
            lookahead=dict.fromkeys(("device", "slots", "budget", "depth")),
            speculation=dict.fromkeys(("window", "min_p", "path", "optional")),
        )
    )
