"""Work buffers for activations, shared by all of a backend's programs."""

from collections.abc import Callable
from dataclasses import dataclass


class Workspace:
    """Steps run in the order they were recorded, and one program runs at a time. So a block is free
    for later steps as soon as the recording code drops its last reference to it.
    """

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate = allocate
        self._free: list[tuple[int, int]] = []  # (bytes, address)
        self._dropped: list[tuple[int, int]] = []

    def take(self, rows: int, width: int, recycle: bool = True) -> "Buffer":
        """Without `recycle`, it is no block that has been dropped since the last recycling."""
        if recycle:
            self.recycle()
        needed = 4 * rows * width
        # The widest program is recorded early, and the narrower ones fit its blocks.
        size = -(-needed // 256) * 256
        block = min((block for block in self._free if block[0] >= size), default=None)
        if block:
            self._free.remove(block)
        else:
            block = size, self._allocate(size)
        return Buffer(block[1], rows, width, _Lease(self._dropped, block))

    def recycle(self) -> None:
        while self._dropped:
            self._free.append(self._dropped.pop())


class _Lease:
    def __init__(self, dropped: list[tuple[int, int]], block: tuple[int, int]) -> None:
        self._dropped, self._block = dropped, block

    def __del__(self) -> None:
        self._dropped.append(self._block)


@dataclass(frozen=True)
class Buffer:
    """[rows, width] values of 4 bytes."""

    address: int
    rows: int
    width: int
    lease: _Lease | None = None

    @property
    def nbytes(self) -> int:
        return 4 * self.rows * self.width
