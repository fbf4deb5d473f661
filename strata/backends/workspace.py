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

    def take(self, rows: int, width: int) -> "Buffer":
        needed = 4 * rows * width
        # The widest program is recorded early, and the narrower ones fit its blocks.
        size = -(-needed // 256) * 256
        block = min((block for block in self._free if block[0] >= size), default=None)
        if block:
            self._free.remove(block)
        else:
            block = size, self._allocate(size)
        return Buffer(block[1], rows, width, _Lease(self._free, block))


class _Lease:
    def __init__(self, free: list[tuple[int, int]], block: tuple[int, int]) -> None:
        self._free, self._block = free, block

    def __del__(self) -> None:
        self._free.append(self._block)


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
