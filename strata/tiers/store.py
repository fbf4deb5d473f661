"""The three tiers together: the table, the memory behind it, and the first fill."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from strata.backends.memory import Memory
from strata.pack.experts import ExpertLayout, ExpertSizes
from strata.tiers.file import FileTier
from strata.tiers.residency import Residency, Tier
from strata.tiers.spares import Spares, spare_bytes

Copy = tuple[int, int, int]  # target, source, bytes

_READERS = 8  # enough to keep a disk busy, and to fault pages in faster than it delivers


class Arena:
    def __init__(self, address: int) -> None:
        self.start = self.end = address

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

    def fill(self, tier: Tier, experts: Sequence[int], arena: Arena) -> None:
        """Reads the experts into the arena's next slots."""
        sizes = [self.layout.slot_size(expert) for expert in experts]
        loads = sorted(zip(experts, map(arena.carve, sizes), sizes, strict=True))  # in file order
        scratch = Memory()
        stages = [scratch.allocate_ram(max(sizes, default=0)) if tier is Tier.VRAM else 0 for _ in range(_READERS)]

        def load(reader: int) -> None:
            for expert, slot, size in loads[reader::_READERS]:
                self.file.read(expert, stages[reader] or slot, past_cache=True)
                if stages[reader]:
                    self.memory.copy(slot, stages[reader], size)

        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(load, range(_READERS)))
        if loads:
            indices, slots, _ = np.array(loads).T
            self.settle_all(indices, tier, slots)

    def copy_all(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self.memory.copy(*copy)

    def read(self, expert: int, slot: int) -> None:
        self.file.read(expert, slot)

    def read_counts(self) -> dict[str, int]:
        return self.file.counters()

    def close(self) -> None:
        self.file.close()
