"""A matrix that stays in the file and is read by row: an embedding, or a table far larger than RAM."""

import os
import weakref
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.pack.tensor import Tensor


class RowTable:
    """Rows are far smaller than a sector and the common ones recur, so they go through the page cache."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self, ids: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The packed bytes of those rows, one after another."""
        size = self.tensor.row_bytes
        wanted = (self.tensor.offset + ids.ravel() * size).tolist()
        offsets = list(dict.fromkeys(wanted))  # text repeats its tokens and n-grams
        try:
            for offset in offsets[1:]:  # start them all, so that the disk works on them together
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            rows = {offset: os.pread(self._descriptor, size, offset) for offset in offsets}
        except OSError as error:
            raise StrataError(f"Cannot read {self.tensor.name} from {self.tensor.path}: {error.strerror}.") from error
        packed = bytearray().join([rows[offset] for offset in wanted])
        if len(packed) != len(wanted) * size:
            raise StrataError(f"Cannot read {self.tensor.name} from {self.tensor.path}: the file has become shorter.")
        return np.frombuffer(packed, np.uint8)

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor
