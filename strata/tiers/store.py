"""The three tiers together: the table, and the memory and the file behind it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import Memory
from strata.pack.experts import ExpertLayout, ExpertSizes
from strata.tiers.file import FileTier
from strata.tiers.loader import Loader
from strata.tiers.residency import Residency, Tier
from strata.tiers.spares import Spares, spare_bytes

Copy = tuple[int, int, int]  # target, source, bytes


class Arena:
    def __init__(self, address: int) -> None:
        self.start = self.end = address

    @property
    def used(self) -> int:
        return self.end - self.start

    def carve(self, size: int) -> int:
        self.end += size
        return self.end - size


class Store(Residency, ABC):
    """What moves need of the tiers, whether they hold real bytes or are replayed."""

    def __init__(self, layout: ExpertSizes, spares: Spares, mapped: bool) -> None:
        super().__init__(layout.shape)
        self.layout, self.spares = layout, spares
        self.mapped = mapped  # passes compute on the page cache, so their reads leave nothing in the spare slots

    @abstractmethod
    def copy_all(self, copies: Sequence[Copy]) -> None:
        """In order, on any thread. All have landed on return."""

    @abstractmethod
    def read(self, expert: int, slot: int) -> None: ...

    @abstractmethod
    def read_counts(self) -> dict[str, int]:
        """Of whole experts that passes have read."""


class TieredStore(Store):
    """It starts with every expert on file. Slots are made once; after that experts only trade them, so budgets hold."""

    layout: ExpertLayout

    def __init__(
        self, layout: ExpertLayout, memory: Memory, simd: str, mapped: bool = False, lodgings: int = 1
    ) -> None:
        self.memory = memory
        self.spare_arena = Arena(memory.allocate_ram(spare_bytes(layout, lodgings)))
        super().__init__(layout, Spares(layout, lodgings, self.spare_arena.carve), mapped)
        self.file = FileTier(layout, self.spares, simd, mapped)
        self.loader = Loader(layout, self.file, memory, self.spares)

    def fill(self, tier: Tier, experts: NDArray[np.intp], arena: Arena) -> None:
        """Gives the experts the arena's next slots, and has the loader start on them."""
        sizes = self.layout.slot_bytes[experts // self.layout.experts]
        slots = arena.carve(int(sizes.sum())) + sizes.cumsum() - sizes
        (self.loader.upload if tier is Tier.VRAM else self.loader.read)(experts, slots)
        self.settle_all(experts, tier, slots)

    def copy_all(self, copies: Sequence[Copy]) -> None:
        self.memory.copy_all(copies)

    def read(self, expert: int, slot: int) -> None:
        self.file.read(expert, slot)

    def read_counts(self) -> dict[str, int]:
        return self.file.counters()

    def close(self) -> None:
        self.loader.close()
        self.file.close()
