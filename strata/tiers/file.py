"""The file tier. It reads with O_DIRECT, so that the page cache cannot pose as a policy's gain."""

import errno
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from strata.backends.memory import address_of
from strata.backends.native import load_library
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.pack.split import part_paths
from strata.tiers.spares import Spares

_log = logging.getLogger(__name__)


class FileTier:
    def __init__(self, layout: ExpertLayout, spares: Spares, simd: str, asynchronous: bool = True) -> None:
        self._library = load_library(simd)
        # Parts without experts are opened only to notice a change: one may hold a table that is read by row.
        others = [path for path in part_paths(layout.paths[0]) if path not in layout.paths and path.exists()]
        self._paths = [*layout.paths, *others]
        self._descriptors = np.array([_open_direct(path) for path in self._paths], np.int32)
        self._stamps = self._stamp()
        self.handle: int = self._library.file_open(
            address_of(layout.extents),
            address_of(self._descriptors),
            address_of(spares.rings_by_layer),
            layout.experts,
            asynchronous,
        )
        if not self.handle:
            raise MemoryError

    @property
    def reads(self) -> int:
        """Whole experts read so far, by Python and by native code."""
        return int(self._library.file_reads_started(self.handle))

    def read(self, experts: Sequence[int], slots: Sequence[int]) -> None:
        indices, addresses = np.array(experts, np.int64), np.array(slots, np.uint64)
        self.check(self._library.file_read(self.handle, address_of(indices), address_of(addresses), len(indices)))

    def stage(self, expert: int) -> int:
        slot: int = self._library.file_take_spare(self.handle, expert)
        self.read([expert], [slot])
        return slot

    def check(self, status: int) -> None:
        if status:
            reason = "the file has become shorter" if status == errno.ENODATA else os.strerror(status)
            raise StrataError(f"Cannot read an expert from {self._changed() or self._paths[0]}: {reason}.")

    def check_unchanged(self) -> None:
        if path := self._changed():
            raise StrataError(f"{path} changed while it was in use. Run again.")

    def close(self) -> None:
        self._library.file_close(self.handle)
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _changed(self) -> Path | None:
        files = zip(self._paths, self._stamps, self._stamp(), strict=True)
        return next((path for path, then, now in files if then != now), None)

    def _stamp(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.fstat, self._descriptors.tolist())]


def _open_direct(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise StrataError(f"Cannot read {path}: {error.strerror}.") from error
    _log.warning(f"The file system of {path} has no direct I/O, so reads of the file tier go through the page cache.")
    return os.open(path, os.O_RDONLY)
