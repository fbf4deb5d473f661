"""What the user asks of an engine, and what that has come to on one machine."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from strata.backends.shapes import KvOptions
from strata.pack.experts import ExpertSizes
from strata.tiers.budget import Budget
from strata.tiers.spares import BACKGROUND_LODGINGS

DEVICES = ("cuda", "cpu", "reference")


@dataclass(frozen=True, kw_only=True)
class Given:
    """What is never automatic."""

    max_context: int = 8192
    kv: KvOptions = field(default_factory=KvOptions)
    prompt_cache: bool = False
    file_io: str = "direct"
    adapt_async: bool = False
    vram_cache: float = 0.0  # the share of the VRAM budget that the GPU runs as a cache of the RAM tier

    def given(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Given)}

    @property
    def lodgings(self) -> int:
        return BACKGROUND_LODGINGS if self.adapt_async else 1


@dataclass(frozen=True)
class Wishes(Given):
    """None stands for `auto`."""

    device: str | None = None
    threads: int | None = None
    simd: str | None = None
    vram: Budget | None = None
    ram: Budget | None = None
    vram_reserve: int = 700 << 20
    pcie_share: float | None = None
    chunk: int | None = None
    pin_mode: str | None = None
    skip: Budget = Budget(0, "slots")  # noqa: RUF009 (it is frozen). A rank, or a share of the experts used.
    guest_slots: int = 0  # per layer, for Foresight


@dataclass(frozen=True)
class Settings(Given):
    """Nothing here is left to decide."""

    device: str = "cpu"
    threads: int = 1
    simd: str = "portable"
    vram: Budget = Budget(0, "%")  # noqa: RUF009
    ram: Budget = Budget(100, "%")  # noqa: RUF009
    pcie_share: float = 0.0  # of a window's routed RAM experts, that the GPU fetches and computes
    chunk: int = 512
    pin_mode: str = "bulk"  # on cuda
    skip_rank: int = 0

    @property
    def placed_vram(self) -> Budget:
        """What the cache leaves to the placement policy."""
        return replace(self.vram, amount=self.vram.amount * (1 - self.vram_cache))

    def cache_slots(self, layout: ExpertSizes) -> int:
        """Of each layer."""
        a_slot_in_each = {"bytes": int(layout.slot_bytes.sum()), "slots": layout.layers, "%": 100 / layout.experts}
        return min(int(self.vram.amount * self.vram_cache / a_slot_in_each[self.vram.unit]), layout.experts)
