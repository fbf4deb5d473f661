"""The file tier. By default it reads with O_DIRECT, so that the page cache cannot pose as a policy's gain."""

import errno
import fcntl
import logging
import mmap
import os
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import address_of
from strata.backends.native import load_library
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.pack.split import part_paths
from strata.pack.tensor import Stamp
from strata.tiers.spares import Spares

_log = logging.getLogger(__name__)
FILE_IO = ("direct", "mmap")
READ_COUNTS = ("demand_reads", "prefetch_reads", "wasted_reads")  # as ReadCounts in kernels/cpu/file_tier.h


class FileTier:
    def __init__(self, layout: ExpertLayout, spares: Spares, simd: str, mapped: bool = False) -> None:
        """With `mapped`, a pass computes on the page cache, and nothing lands in the spare slots."""
        self._library, self.mapped = load_library(simd), mapped
        self._kept_alive = layout, spares  # native code points into them
        # Parts without experts are opened only to notice a change: one may hold a table that is read by row.
        others = [path for path in part_paths(layout.paths[0]) if path not in layout.paths and path.exists()]
        self._paths = [path.absolute() for path in (*layout.paths, *others)]
        self._counts = np.zeros(len(READ_COUNTS), np.int64)
        with ExitStack() as files:
            self._descriptors = np.array([_open(path, os.O_DIRECT, files) for path in self._paths], np.int32)
            self._stamps = dict(zip(map(str, self._paths), map(Stamp.of, self._descriptors.tolist()), strict=True))
            for matrix in {matrix.path: matrix for layer in layout.matrices for matrix in layer}.values():
                with matrix.opened():  # refuses a file that has changed since its header gave the layout
                    pass
            self._cached = np.array([_open(path, 0, files) for path in layout.paths if mapped], np.int32)
            self._maps = [_map(*each) for each in zip(self._cached.tolist(), layout.paths, strict=False)]
            self._map_table = np.array([(address_of(each), each.size) for each in self._maps], np.int64)
            # On a file that is not open for direct I/O, AIO would block.
            direct = all(fcntl.fcntl(each, fcntl.F_GETFL) & os.O_DIRECT for each in self._descriptors.tolist())
            setup = np.array(  # as FileSetup in kernels/cpu/file_tier.h
                [
                    *map(address_of, (layout.extents, layout.slot_bytes, self._descriptors, self._map_table)),
                    *map(address_of, (spares.table, self._counts)),
                    *(len(self._maps), len(spares.table), layout.experts, direct),
                ],
                np.uint64,
            )
            self.handle: int = self._library.file_open(address_of(setup))
            if not self.handle:
                raise StrataError("Cannot start reading the model: the system has no memory or threads left.")
            self._files = files.pop_all()

    def counters(self) -> dict[str, int]:
        """Whole experts that passes have read."""
        return dict(zip(READ_COUNTS, self._counts.tolist(), strict=True))

    def read(self, expert: int, slot: int) -> None:
        """Blocks, holds no GIL meanwhile, and is safe on any thread."""
        self._read(self._cached if self.mapped else self._descriptors, np.array([expert]), np.array([slot]))

    def load(self, experts: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        """The same for several, and past the page cache even if passes use it."""
        self._read(self._descriptors, experts, slots)

    def stage(self, expert: int) -> list[int]:
        parts = np.zeros(3, np.uint64)
        self.check(self._library.file_stage(self.handle, expert, address_of(parts)))
        return [int(address) for address in parts]

    def time_reads(self, experts: list[int]) -> tuple[float, float, float]:
        """Reads them as a pass would. The seconds until all had been asked for, the first had landed, and all had."""
        start = time.perf_counter()
        spares = [self._library.file_fetch(self.handle, expert, False) for expert in experts]
        asked = time.perf_counter()
        landed = []
        for spare in spares:
            self._library.file_wait(self.handle, spare)
            landed.append(time.perf_counter())
        self.check(self._library.file_settle(self.handle))
        return asked - start, landed[0] - start, landed[-1] - start

    def check(self, status: int) -> None:
        if status:
            reason = "the file has become shorter" if status == errno.ENODATA else os.strerror(status)
            raise StrataError(f"Cannot read an expert from {self._changed() or self._paths[0]}: {reason}.")

    def check_unchanged(self) -> None:
        if path := self._changed():
            raise StrataError(f"{path} changed while it was in use. Run again.")

    def close(self) -> None:
        self._library.file_close(self.handle)
        self._maps.clear()
        self._files.close()

    def _read(self, descriptors: NDArray[np.int32], experts: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        arrays = address_of(descriptors), address_of(experts), address_of(slots)
        self.check(self._library.file_read(self.handle, *arrays, len(experts)))

    def _changed(self) -> str | None:
        for path, stamp in self._stamps.items():
            if not stamp.fits(path):
                return path
        return None


def _map(descriptor: int, path: Path) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ), np.uint8)
    except (OSError, ValueError) as error:
        raise StrataError(f"Cannot map {path} into memory ({error}). Set memory.file_io=direct.") from error


def _open(path: Path, flags: int, files: ExitStack) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | flags)
    except OSError as error:
        if error.errno != errno.EINVAL or not flags:
            raise StrataError(f"Cannot read {path}: {error.strerror}.") from error
        _log.warning(f"The file system of {path} has no direct I/O, so reads of experts go through the page cache.")
        return _open(path, 0, files)
    files.callback(os.close, descriptor)
    return descriptor
