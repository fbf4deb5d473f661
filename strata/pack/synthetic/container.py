"""Streams a GGUF file to disk. No tensor is ever whole in memory, and the next piece is made while one is written."""

import math
import os
import struct
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strata.pack.formats import Format
from strata.pack.progress import with_progress
from strata.pack.synthetic.blocks import Bytes

_ALIGNMENT = 32
_SCALARS = {int: (4, "<I"), float: (6, "<f"), bool: (7, "<?")}
_ARRAYS = {"int32": 5, "uint64": 10}
_STRING, _ARRAY = 8, 9
_PIECES_IN_FLIGHT = 16
_FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    format: Format
    pieces: Iterable[Bytes]  # made as they are read, once

    @property
    def nbytes(self) -> int:
        return self.format.bytes_of(math.prod(self.shape))


def write_gguf(path: Path, metadata: dict[str, Any], tensors: Sequence[Planned], description: str) -> None:
    with path.open("wb") as file, ThreadPoolExecutor(1) as writer:
        flushed = 0

        def write(piece: Bytes) -> None:
            nonlocal flushed
            file.write(piece.data)
            if (end := file.tell()) - flushed > _FLUSH_BYTES:
                # Starts the disk at once. Linux would first let gigabytes pile up in the page cache.
                os.posix_fadvise(file.fileno(), flushed, end - flushed, os.POSIX_FADV_DONTNEED)
                flushed = end

        header = _header(metadata, tensors)
        file.write(header + bytes(-len(header) % _ALIGNMENT))
        writes = deque[Future[None]]()
        for tensor in with_progress(tensors, description):
            left = tensor.nbytes
            for piece in tensor.pieces:
                left -= piece.nbytes
                writes.append(writer.submit(write, piece))
                while len(writes) > _PIECES_IN_FLIGHT:
                    writes.popleft().result()
            assert left == 0, tensor.name
            writes.append(writer.submit(write, np.zeros(-tensor.nbytes % _ALIGNMENT, np.uint8)))
        for pending in writes:
            pending.result()


def _header(metadata: dict[str, Any], tensors: Sequence[Planned]) -> bytes:
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        parts += [
            _string(tensor.name),
            struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.format.id, offset),
        ]
        offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return b"".join(parts)


def _value(value: Any) -> bytes:
    """A list holds strings. Arrays of numbers are NumPy's, which know their type."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _ARRAYS[value.dtype.name], len(value)) + value.tobytes()
    kind, code = _SCALARS[type(value)]
    return struct.pack("<I", kind) + struct.pack(code, value)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
