"""What the user asks of an engine, and what that has come to on one machine."""

from dataclasses import dataclass, field

from strata.backends.shapes import KvOptions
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
