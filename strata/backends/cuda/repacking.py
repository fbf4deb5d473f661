"""Puts dense Q8_0 in an order that the GPU loads faster: Repacked in kernels/cuda/weights.cuh."""

import math

import numpy as np
from numpy.typing import NDArray

from strata.pack.tensor import Tensor

_BLOCK = np.dtype([("scale", "V2"), ("codes", "V32")])
_MOST_BLOCKS = 8
_PIECE = 2048  # This many groups stay in the processor's cache.


def repacked_blocks(tensor: Tensor) -> int:
    """Returns the number of blocks in each group, or 0 if the tensor stays as it is."""
    count = math.gcd(tensor.row_bytes // _BLOCK.itemsize, _MOST_BLOCKS)
    return count if tensor.format.name == "Q8_0" and count > 1 else 0


def bytes_for_gpu(tensor: Tensor) -> NDArray[np.uint8]:
    data = tensor.read()
    if count := repacked_blocks(tensor):
        groups = data.view([("scale", "V2", count), ("codes", "V32", count)])
        for first in range(0, len(groups), _PIECE):
            piece = groups[first : first + _PIECE]
            blocks = piece.view(np.uint8).copy().view(_BLOCK).reshape(-1, count)
            piece["scale"], piece["codes"] = blocks["scale"], blocks["codes"]
    return data
