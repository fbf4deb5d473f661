"""Reads experts from the file, by default directly, so that the page cache cannot pose as a policy's gain."""

import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import address_of
from strata.backends.native import load_library
from strata.backends.structs import FileMap, FileSetup, ReadCounts
from strata.errors import StrataError
from strata.pack.experts import SECTOR, ExpertLayout
from strata.pack.tensor import Stamp
from strata.platform.files import Access, map_file, native, open_for_reads, read_at
from strata.platform.memory import zeroed_pages
from strata.platform.structs import dtype_of, packed
from strata.tiers.buffers import Buffers

_log = logging.getLogger(__name__)
_ALL_PARTS = 0b111


class FileTier:
    def __init__(self, layout: ExpertLayout, buffers: Buffers, simd: str, mapped: bool = False) -> None:
        """With `mapped`, a pass computes on the page cache, and nothing lands in the read buffers."""
        self._library, self.mapped = load_library(simd), mapped
        self._kept_alive = layout, buffers  # Native code points into them.
        self._counts = np.zeros(len(ReadCounts._fields), np.int64)
        with ExitStack() as files:
            # The descriptors stay open, so the files may be renamed or deleted.
            buffered = [_open(path, "cached", files) for path in layout.paths]
            self._buffered = np.array([native(each) for each in buffered], np.int32)
            stamps = {matrix.path: matrix.stamp for layer in layout.matrices for matrix in layer}
            self._watched = [
                (stamps[path] or Stamp.of(descriptor), descriptor, path)
                for path, descriptor in zip(layout.paths, buffered, strict=True)
            ]
            self.check_unchanged()
            opened = [native(each) for path in layout.paths if (each := _open_direct(path, files)) is not None]
            direct = len(opened) == len(buffered)  # On a buffered file, AIO would block.
            self._direct = np.array(opened, np.int32) if direct else self._buffered
            self._maps = [_map(descriptor, path) for _, descriptor, path in self._watched if mapped]
            self._map_table = np.array([FileMap(address_of(each), each.size) for each in self._maps], dtype_of(FileMap))
            setup = FileSetup(
                extents=address_of(layout.extents),
                slot_bytes=address_of(layout.slot_bytes),
                direct=address_of(self._direct),
                buffered=address_of(self._buffered),
                maps=address_of(self._map_table),
                buffers=address_of(buffers.reads),
                counts=address_of(self._counts),
                map_count=len(self._maps),
                buffer_count=len(buffers.reads),
                experts=layout.experts,
                try_aio=direct,
            )
            self.handle: int = self._library.file_open(packed(setup))
            if not self.handle:
                raise StrataError("Cannot start reading the model: the system has no memory or threads left.")
            self._files = files.pop_all()

    def counters(self) -> dict[str, int]:
        """Returns the counts of whole experts that passes have read."""
        return dict(zip(ReadCounts._fields, self._counts.tolist(), strict=True))

    def read(self, expert: int, slot: int) -> None:
        """Reads an expert into a slot, on any thread. It holds no GIL while it waits."""
        self._read(self._buffered if self.mapped else self._direct, np.array([expert]), np.array([slot]))

    def load(self, experts: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        """Reads several experts, past the page cache even if passes use it."""
        self._read(self._direct, experts, slots)

    def expect(self, experts: NDArray[np.int64]) -> None:
        """Starts the reads that the next pass is sure to need. That pass must follow at once."""
        self._library.file_expect(self.handle, address_of(experts), len(experts))

    def guess(self, experts: NDArray[np.int64]) -> None:
        """Has the next pass read these ahead, in order, while the disk has time for them."""
        self._guessed = experts  # Native code points into it.
        self._library.file_guess(self.handle, address_of(experts), len(experts))

    def stage(self, expert: int) -> list[int]:
        parts = np.zeros(3, np.uint64)
        self.check(self._library.file_stage(self.handle, expert, address_of(parts)))
        return [int(address) for address in parts]

    def time_reads(self, experts: list[int]) -> tuple[float, float, float]:
        """Reads them as a pass would. Returns the seconds until all are asked for, the first lands, and all have."""
        start = time.perf_counter()
        buffers = [self._library.file_fetch(self.handle, expert, False) for expert in experts]
        asked = time.perf_counter()
        landed = []
        for buffer in buffers:
            self._library.file_wait(self.handle, buffer, _ALL_PARTS)
            landed.append(time.perf_counter())
        self.check(self._library.file_settle(self.handle))
        return asked - start, landed[0] - start, landed[-1] - start

    def check(self, status: int) -> None:
        if status:
            self.check_unchanged()
            raise StrataError(f"Cannot read an expert from {self._watched[0][2]}: {os.strerror(status)}.")

    def check_unchanged(self) -> None:
        for stamp, descriptor, path in self._watched:
            stamp.check(descriptor, path)

    def close(self) -> None:
        self._library.file_close(self.handle)
        self._maps.clear()
        self._files.close()

    def _read(self, descriptors: NDArray[np.int32], experts: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        arrays = address_of(descriptors), address_of(experts), address_of(slots)
        self.check(self._library.file_read(self.handle, *arrays, len(experts)))


def _map(descriptor: int, path: Path) -> NDArray[np.uint8]:
    try:
        return map_file(descriptor)
    except (OSError, ValueError) as error:
        raise StrataError(f"Cannot map {path} into memory ({error}). Set memory.file_io=direct.") from error


def _open(path: Path, access: Access, files: ExitStack) -> int:
    try:
        descriptor = open_for_reads(path, access)
    except OSError as error:
        raise StrataError(f"Cannot read {path}: {error.strerror}.") from error
    files.callback(os.close, descriptor)
    return descriptor


def _open_direct(path: Path, files: ExitStack) -> int | None:
    """Returns None if the storage has no direct I/O. Some storage shows that only at the first read."""
    try:
        descriptor = _open(path, "direct", files)
        read_at(descriptor, zeroed_pages(SECTOR), 0)
    except (StrataError, OSError):
        _log.warning(f"The file system of {path} has no direct I/O, so reads of experts go through the page cache.")
        return None
    return descriptor
