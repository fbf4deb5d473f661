"""Matrices that are stored interleaved with one another."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.pack.tensor import Tensor


@dataclass(frozen=True)
class _Alternate(Tensor):
    whole: Tensor
    run: int
    second: bool

    def read(self, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        out = np.empty(self.nbytes, np.uint8) if out is None else out
        out[:] = self.whole.read().reshape(-1, 2, self.run * self.row_bytes)[:, int(self.second)].ravel()
        return out


def deinterleave(whole: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The two matrices that take turns in `whole`, `run` rows at a time."""
    rows, cols = whole.shape
    first, second = (
        _Alternate(whole.name, (rows // 2, cols), whole.format, whole.path, whole.offset, whole, run, which)
        for which in (False, True)
    )
    return first, second
