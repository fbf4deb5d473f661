"""Holds the one table of where each expert is, and the memory and the file behind it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import Arena, Memory, address_of, bytes_at
from strata.backends.structs import Cache, CacheCounts, CachePolicy, CacheSlot, Tier
from strata.pack.experts import ExpertLayout, ExpertSizes
from strata.platform.structs import dtype_of
from strata.tiers.buffers import Buffers, buffer_bytes
from strata.tiers.file import FileTier
from strata.tiers.loader import Loader

Copy = tuple[int, int, int]  # It has the target, the source and the number of bytes.
_LONG_AGO = -(1 << 40)


class Store(ABC):
    """It describes the tiers, whether they hold real bytes or are replayed. All tables are [layers, experts].

    `tiers` says where the host has placed each expert, and an expert that it places in VRAM is locked there.
    One that it places in RAM may also be in an unlocked slot of VRAM, which `vram` shows.
    """

    def __init__(self, layout: ExpertSizes, memory: Memory, buffers: Buffers, mapped: bool) -> None:
        self.layout, self.memory, self.buffers = layout, memory, buffers
        self.mapped = mapped  # Passes compute on the page cache, so their reads leave nothing in the buffers.
        self.tiers, self.ram = np.full(layout.shape, Tier.FILE, np.uint8), np.zeros(layout.shape, np.uint64)
        # A GPU writes its changes to the cache straight into this table.
        table = bytes_at(memory.allocate_mapped(self.ram.nbytes), self.ram.nbytes)
        self.vram = table.view(np.uint64).reshape(layout.shape)
        self.vram[:], self.version = 0, 0
        self.caches = [Cache(slot_bytes=size) for size in layout.slot_bytes.tolist()]
        self.cache_policy, self.cache_memory = CachePolicy(), range(0)

    def visible_tiers(self) -> NDArray[np.uint8]:
        """Returns the fastest tier that has each expert now, the cache included."""
        return np.where(self.vram, np.uint8(Tier.VRAM), self.tiers)

    def vram_slots(self) -> NDArray[np.int64]:
        """Returns each layer's number of slots in VRAM, locked or not."""
        unlocked = np.array([cache.slot_count for cache in self.caches], np.int64)
        return unlocked + np.bincount(np.nonzero(self.tiers == Tier.VRAM)[0], minlength=self.layout.layers)

    def place(self, experts: NDArray[np.intp], tier: Tier, slots: NDArray[np.int64] | int = 0) -> None:
        self.tiers.flat[experts] = tier
        self.vram.flat[experts] = slots if tier == Tier.VRAM else 0
        self.ram.flat[experts] = slots if tier == Tier.RAM else 0
        self.version += 1

    def open_cache(self, counts: NDArray[np.int64], policy: CachePolicy, ranking: NDArray[np.intp]) -> list[Copy]:
        """Gives each layer that many unlocked slots. Returns the copies that fill them with its hottest in RAM."""
        self.cache_policy = policy._replace(counts=self.memory.hold(np.array([CacheCounts()], dtype_of(CacheCounts))))
        arena, copies = Arena(self.allocate_cache(int(counts @ self.layout.slot_bytes))), []
        heat = self.memory.hold(np.zeros(self.layout.shape, np.float32))
        layers, ids = np.divmod(ranking[self.ram.flat[ranking] != 0], self.layout.experts)
        for layer in np.flatnonzero(counts).tolist():
            size, count, row = self.caches[layer].slot_bytes, int(counts[layer]), address_of(self.vram[layer])
            slots = np.array([CacheSlot(arena.carve(size), -1, _LONG_AGO) for _ in range(count)], dtype_of(CacheSlot))
            for slot, id in zip(slots, ids[layers == layer] if policy.admits else (), strict=False):
                slot["expert"], self.vram[layer, id] = id, slot["address"]
                copies.append((int(slot["address"]), int(self.ram[layer, id]), size))
            own_heat = heat + 4 * layer * self.layout.experts
            self.caches[layer] = Cache(row, row, self.memory.hold(slots), own_heat, count, size)
        self.cache_memory = range(arena.start, arena.end)
        self.version += 1
        return copies

    def vacate(self, end: int) -> None:
        """Empties the unlocked slots that begin before that address. Later misses fill them again."""
        assert end <= self.cache_memory.stop
        self.vram[(self.vram >= self.cache_memory.start) & (self.vram < end)] = 0
        self.version += 1

    def prefetches(self) -> int:
        """Returns how many predicted experts have been copied into the cache."""
        counts = np.zeros((), dtype_of(CacheCounts))
        self.memory.copy(address_of(counts), self.cache_policy.counts, counts.nbytes)
        return int(counts["prefetches"])

    @abstractmethod
    def allocate_cache(self, count: int) -> int: ...

    @abstractmethod
    def copy_all(self, copies: Sequence[Copy]) -> None:
        """Copies in order, on any thread. All have landed on return."""

    @abstractmethod
    def read(self, expert: int, slot: int) -> None: ...

    @abstractmethod
    def read_counts(self) -> dict[str, int]:
        """Returns the counts of whole experts that passes have read."""


class TieredStore(Store):
    """It starts with every expert on file. Slots are made once; after that experts only trade them, so budgets hold."""

    layout: ExpertLayout

    def __init__(
        self, layout: ExpertLayout, memory: Memory, simd: str, mapped: bool = False, background: bool = False
    ) -> None:
        self.buffer_arena = Arena(memory.allocate_ram(buffer_bytes(layout, background)))
        super().__init__(layout, memory, Buffers(layout, background, self.buffer_arena.carve), mapped)
        self.file = FileTier(layout, self.buffers, simd, mapped)
        self.loader = Loader(layout, self.file, memory, self.buffers)

    def fill(self, tier: Tier, experts: NDArray[np.intp], arena: Arena) -> None:
        """Gives the experts the arena's next slots, and has the loader start on them."""
        sizes = self.layout.slot_bytes[experts // self.layout.experts]
        slots = arena.carve(int(sizes.sum())) + sizes.cumsum() - sizes
        (self.loader.upload if tier is Tier.VRAM else self.loader.read)(experts, slots)
        self.place(experts, tier, slots)

    def expect(self, routed: NDArray[np.int32]) -> None:
        """Takes the first layers' [layers, tokens, top_k] experts, and starts the reads for the pass that follows."""
        self.file.expect(self._on_file(routed))

    def guess(self, routed: NDArray[np.int16]) -> None:
        """Takes the [layers, tokens, ranks] experts that the next pass will probably need."""
        self.file.guess(self._on_file(routed))

    def _on_file(self, routed: NDArray[np.int16] | NDArray[np.int32]) -> NDArray[np.int64]:
        experts = np.unique(routed + self.layout.experts * np.arange(len(routed))[:, None, None])
        on_file: NDArray[np.int64] = experts[self.tiers.flat[experts] == Tier.FILE]
        return on_file

    def allocate_cache(self, count: int) -> int:
        return self.memory.allocate_vram(count)

    def copy_all(self, copies: Sequence[Copy]) -> None:
        self.memory.copy_all(copies)

    def read(self, expert: int, slot: int) -> None:
        self.file.read(expert, slot)

    def read_counts(self) -> dict[str, int]:
        return self.file.counters()

    def close(self) -> None:
        self.loader.close()
        self.file.close()
        self.vram = self.vram.copy()  # Its memory is about to be freed.
