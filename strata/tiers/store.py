"""The three tiers together: their memory, the first fill, and the moves that policies ask for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import Memory
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.tiers.budget import tier_bytes
from strata.tiers.file import FileTier
from strata.tiers.residency import Residency, Tier
from strata.tiers.spares import Spares, spare_bytes


@dataclass
class MoveCounts:
    vram_moves: int = 0  # into VRAM, from either tier
    ram_moves: int = 0  # from the file to RAM
    promotion_reads: int = 0  # made for a move, because the bytes were no longer in a spare slot


class _Arena:
    def __init__(self, address: int) -> None:
        self._next = address

    def carve(self, size: int) -> int:
        self._next += size
        return self._next - size


class TieredStore(Residency):
    """Slots are made once, for the start placement. After that experts only trade them, so budgets hold."""

    def __init__(self, layout: ExpertLayout, start: NDArray[np.uint8], memory: Memory, simd: str) -> None:
        super().__init__(layout.shape)
        self.layout, self._memory = layout, memory
        self.moves = MoveCounts()
        on_file = int((start == Tier.FILE).sum())
        vram = _Arena(memory.allocate_vram(tier_bytes(layout, start, Tier.VRAM)))
        ram = _Arena(memory.allocate_ram(tier_bytes(layout, start, Tier.RAM) + spare_bytes(layout, on_file)))
        self._spares = Spares(layout, on_file, ram.carve)
        self.file = FileTier(layout, self._spares, simd)
        try:
            self._fill(start, vram, ram)
        except BaseException:
            self.close()
            raise

    def _fill(self, start: NDArray[np.uint8], vram: _Arena, ram: _Arena) -> None:
        for expert in np.flatnonzero(start == Tier.VRAM).tolist():
            size = self.layout.slot_size(expert)
            slot = vram.carve(size)
            self._memory.copy(slot, self.file.stage(expert), size)
            self.settle(expert, Tier.VRAM, slot)
        experts = np.flatnonzero(start == Tier.RAM).tolist()
        slots = [ram.carve(self.layout.slot_size(expert)) for expert in experts]
        self.file.read(experts, slots)
        for expert, slot in zip(experts, slots, strict=True):
            self.settle(expert, Tier.RAM, slot)

    def swap(self, incoming: int, outgoing: int) -> None:
        """`incoming` takes the place of `outgoing`, in a faster tier, and `outgoing` takes its place."""
        self._check_swap(incoming, outgoing)
        (source, source_slot), (target, slot) = self.where(incoming), self.where(outgoing)
        size = self.layout.slot_size(incoming)
        if source is Tier.RAM:
            lodging = self._spares.exchange_slots[size]
            self._memory.copy(lodging, slot, size)
            self._memory.copy(slot, source_slot, size)
            self._spares.exchange_slots[size] = source_slot
        elif target is Tier.VRAM:
            lodging = 0
            self._memory.copy(slot, self._bytes_from_file(incoming), size)
        else:
            lodging, vacated, slot = 0, slot, self._bytes_from_file(incoming)
            self._spares.trade(incoming, slot, vacated)
        self.settle(incoming, target, slot)
        self.settle(outgoing, source, lodging)
        self.moves.vram_moves += target is Tier.VRAM
        self.moves.ram_moves += target is Tier.RAM

    def close(self) -> None:
        self.file.close()

    def _bytes_from_file(self, expert: int) -> int:
        """The spare slot that has them: from a recent read if they are still there."""
        if slot := self._spares.holding(expert):
            return slot
        self.moves.promotion_reads += 1
        return self.file.stage(expert)

    def _check_swap(self, incoming: int, outgoing: int) -> None:
        if not (0 <= incoming < self.tiers.size and 0 <= outgoing < self.tiers.size):
            problem = f"the model has {self.tiers.size} experts"
        elif self.tiers.flat[incoming] <= self.tiers.flat[outgoing]:
            problem = f"{self.where(outgoing)[0].name} is no faster than {self.where(incoming)[0].name}"
        elif self.layout.slot_size(incoming) != self.layout.slot_size(outgoing):
            problem = "their slots differ in size"
        else:
            return
        raise StrataError(f"The placement policy wants expert {incoming} in the place of {outgoing}, but {problem}.")
