"""Every config key, with its type. docs/configuration.md explains them."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from strata.runner.sweep_keys import SweepKeys


@dataclass
class PackConfig:
    path: str | None = None
    size: str | None = None  # these two are the synthetic model's
    mix: str | None = None


@dataclass
class AdaptiveConfig:
    _target_: str = MISSING
    every: int = MISSING
    swaps: int = MISSING
    decay: float = MISSING
    ram_moves: int = MISSING


@dataclass
class MemoryConfig:
    vram: str = "auto"
    ram: str = "auto"
    vram_reserve: str = "700MiB"
    pcie_share: str = "auto"


@dataclass
class KvConfig:
    max_context: int = 8192


@dataclass
class PrefillConfig:
    chunk: str = "auto"


@dataclass
class WorkloadConfig:
    requests: list[Any] = field(default_factory=list)
    path: str | None = None
    max_tokens: int = 128
    warmup_tokens: int = 0
    ignore_eos: bool = False
    replay: bool = False
    seeds: list[int] = field(default_factory=lambda: [101])


@dataclass
class SamplingConfig:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class Config(SweepKeys):
    pack: PackConfig = field(default_factory=PackConfig)
    tier: Any = MISSING  # `_target_` and its arguments: any class may stand here
    workload: WorkloadConfig = field(default_factory=WorkloadConfig)
    device: str = "auto"
    threads: str = "auto"
    simd: str = "auto"
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    kv: KvConfig = field(default_factory=KvConfig)
    prefill: PrefillConfig = field(default_factory=PrefillConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    STRATA_RAM_ADAPT: int = 0


def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    store.store(group="tier", name="adaptive_schema", node=AdaptiveConfig)


def default_keys() -> dict[str, Any]:
    return asdict(Config(tier=AdaptiveConfig()))
