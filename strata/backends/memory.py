"""Raw memory, by address. Without a GPU, "VRAM" is a second pool of host memory."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.pack.tensor import Tensor
from strata.platform.memory import PAGE, zeroed_pages

_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE


def address_of(array: NDArray[np.generic]) -> int:
    return int(array.ctypes.data)


def bytes_at(address: int, count: int) -> NDArray[np.uint8]:
    """Returns host memory as an array, without a copy."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


class Rows(NamedTuple):
    """These are `height` runs of `width` bytes, which start `pitch` bytes apart."""

    address: int
    pitch: int
    width: int
    height: int


class Arena:
    def __init__(self, address: int) -> None:
        self.start = self.end = address

    @property
    def used(self) -> int:
        return self.end - self.start

    def carve(self, size: int) -> int:
        self.end += size
        return self.end - size


class Memory:
    """It owns all that it allocates, until `close`."""

    has_device = False  # If set, the host cannot read what `allocate_vram` returns.
    key_lanes: int | None = None  # The indexer's keys are interleaved in runs of this many numbers, or else are whole.

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._mappings: list[NDArray[np.uint8]] = []
        self._slab_rest = range(0)
        self._read: Callable[[Tensor, NDArray[np.uint8]], object] = lambda tensor, out: tensor.read(out)
        self._toucher = ThreadPoolExecutor(1, "toucher")

    def allocate_ram(self, count: int) -> int:
        """Returns page-aligned host memory for expert slots."""
        return self._map(count, huge_pages=True)

    def touch_ahead(self, count: int) -> Future[NDArray[np.uint8]]:
        """Makes an array in the background, since first touching its pages takes far longer than a copy to it."""
        return self._toucher.submit(np.ones, count, np.uint8)

    def pin(self, address: int, count: int) -> bool:
        """Lets a GPU reach a range of RAM. Returns False if that is refused."""
        return False

    def free_vram(self) -> int:
        return 0

    def allocate_mapped(self, count: int) -> int:
        """Returns host memory that the device reaches at the same address."""
        return self._map(count, huge_pages=False)

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        """Returns memory where the backend computes. Most of a `sparse` block may never be touched."""
        if sparse or count >= _HUGE_PAGE:
            return self._map(count, huge_pages=not sparse)
        # Small blocks get huge pages by sharing them.
        if count >= len(self._slab_rest):
            start = self._map(_SLAB, huge_pages=True)
            self._slab_rest = range(start, start + _SLAB)
        address = self._slab_rest.start
        self._slab_rest = self._slab_rest[-(-count // PAGE) * PAGE :]
        return address

    def copy(self, target: int, source: int, count: int) -> None:
        """Copies between any two kinds of memory, on any thread. The bytes have landed on return."""
        ctypes.memmove(target, source, count)

    def copy_all(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """Copies each (target, source, bytes), in order."""
        for copy in copies:
            self.copy(*copy)

    def copy_apart(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """Does the same in any order, so no two may overlap."""
        self.copy_all(copies)

    def copy_rows(self, copies: Iterable[tuple[Rows, Rows]]) -> None:
        """Copies each (target, source), which have the same width and height."""
        for target, source in copies:
            for row in range(source.height):
                self.copy(target.address + row * target.pitch, source.address + row * source.pitch, source.width)

    def upload(self, target: int, array: NDArray[np.generic]) -> None:
        self.copy(target, address_of(array), array.nbytes)

    def hold(self, array: NDArray[np.generic], allocate: Callable[[int], int] | None = None) -> int:
        """Copies an array to new memory, by default where the backend computes, and returns its address there."""
        self.upload(address := (allocate or self.allocate_vram)(array.nbytes), np.ascontiguousarray(array))
        return address

    def place(self, tensor: Tensor) -> int:
        """Reads a dense tensor to where the backend computes."""
        address = self.allocate_vram(tensor.nbytes)
        self._read(tensor, bytes_at(address, tensor.nbytes))
        return address

    @contextlib.contextmanager
    def placing_on(self, readers: Executor) -> Iterator[None]:
        """Within it, `place` only starts its read. All have landed when it ends."""
        reads, plain = list[Future[object]](), self._read
        self._read = lambda tensor, out: reads.append(readers.submit(plain, tensor, out))
        try:
            yield
        finally:
            self._read = plain
            wait(reads)
        for read in reads:
            read.result()

    def close(self) -> None:
        self._toucher.shutdown()
        self._mappings.clear()
        self._slab_rest = range(0)

    def _map(self, count: int, huge_pages: bool) -> int:
        # Huge pages speed up first touches, direct reads and streaming, but only aligned ranges get them.
        alignment = _HUGE_PAGE if huge_pages and count >= _HUGE_PAGE else PAGE
        try:
            self._mappings.append(zeroed_pages(count + alignment, huge_pages))
        except (OSError, OverflowError) as error:
            raise StrataError(
                f"Cannot allocate {count >> 20:,} MiB of RAM ({error}). Lower memory.ram or kv.max_context."
            ) from error
        return -(-address_of(self._mappings[-1]) // alignment) * alignment
