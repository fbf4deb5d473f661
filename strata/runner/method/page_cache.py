"""How much of a model's files is in the page cache."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np


def cached_bytes(files: list[Path]) -> int | None:
    """None if the kernel will not say: it does only to a user who owns a file, or may write it."""
    pages = 0
    for path in files:
        try:
            if path.stat().st_uid != os.geteuid() and not os.access(path, os.W_OK):
                return None
            mapped = np.memmap(path, mode="r")
        except (OSError, ValueError):
            return None
        present = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
        start, vector = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_void_p(present.ctypes.data)
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(mapped.size), vector):
            return None
        pages += int(np.count_nonzero(present & 1))
    return pages * mmap.PAGESIZE
