"""Hands out the KV pool's blocks. Sequences with a common start list the same ones, which none of them writes to."""

from collections.abc import Iterable

import numpy as np

from strata.backends.limits import KV_BLOCK
from strata.backends.ops import StatePool


def blocks_for(positions: int) -> int:
    return -(-positions // KV_BLOCK)


class BlockPool:
    def __init__(self, states: StatePool) -> None:
        self._states, self.count = states, states.blocks
        self.tables: list[list[int]] = [[] for _ in range(states.slots)]
        self._users = np.zeros(self.count, np.int32)  # So many slots hold each block.

    @property
    def free(self) -> int:
        return self.count - int(np.count_nonzero(self._users))

    def borrowed_by(self, slot: int) -> range:
        """Returns the blocks in which the slot keeps its recurrent state. It holds them unless its table is empty."""
        end = self.count - (slot - 1) * self._states.borrowed_blocks
        return range(end - self._states.borrowed_blocks, end) if slot else range(0)

    def held_by(self, slots: Iterable[int]) -> set[int]:
        return {each for slot in slots if self.tables[slot] for each in (*self.tables[slot], *self.borrowed_by(slot))}

    def lacks(self, slot: int, positions: int) -> int:
        """Returns how many more blocks the slot needs for that many positions, or less than 1 if none."""
        return blocks_for(positions) - len(self.tables[slot])

    def reserve(self, slot: int, positions: int) -> None:
        """Lengthens the slot's table. It takes the lowest free blocks, since slots borrow the highest."""
        if (count := self.lacks(slot, positions)) > 0:
            self._append(slot, self._lowest_free(slot, count))

    def release(self, slot: int) -> None:
        """The cells stay as they are until someone writes there."""
        self._users[list(self.held_by([slot]))] -= 1
        self.tables[slot] = []

    def fork(self, slot: int, shared: list[int], copied: int | None) -> None:
        """Starts an empty table with the `shared` blocks, and then one of its own with the cells of `copied`."""
        if shared:
            self._append(slot, shared)
        if copied is not None and not self._users[copied]:
            self._append(slot, [copied])
        elif copied is not None:
            self._append(slot, self._lowest_free(slot, 1))
            self._states.copy_block(self.tables[slot][-1], copied)

    def _lowest_free(self, slot: int, count: int) -> list[int]:
        borrowed, free = self.borrowed_by(slot), np.flatnonzero(self._users == 0)
        blocks: list[int] = free[(free < borrowed.start) | (free >= borrowed.stop)][:count].tolist()
        assert len(blocks) == count
        return blocks

    def _append(self, slot: int, blocks: list[int]) -> None:
        table = self.tables[slot]
        self._states.assign_blocks(slot, blocks, len(table))
        if not table:
            borrowed = list(self.borrowed_by(slot))
            assert not self._users[borrowed].any()
            self._users[borrowed] = 1
        self._users[blocks] += 1
        table += blocks
