"""The steps of an op list. kernels/steps.h has the same fields in the same order, and says what they mean."""

import struct
from typing import Any, NamedTuple

from strata.pack.formats import FORMATS
from strata.pack.tensor import Tensor

MATMUL_FANOUT, KV_TILE = 3, 32


class Matrix(NamedTuple):
    data: int = 0
    format: int = 0
    rows: int = 0
    cols: int = 0
    row_bytes: int = 0

    @staticmethod
    def of(tensor: Tensor, data: int = 0) -> "Matrix":
        return Matrix(data, tensor.format.id, tensor.shape[0], tensor.shape[1], tensor.row_bytes)

    @property
    def format_name(self) -> str:
        return FORMATS[self.format].name


class Embed(NamedTuple):
    table: Matrix
    ids: int
    y: int
    tokens: int
    scale: float


class Norm(NamedTuple):
    x: int
    weight: int
    y: int
    tokens: int
    width: int
    eps: float


class Add(NamedTuple):
    x: int
    update: int
    y: int
    values: int
    scale: float


class Matmul(NamedTuple):
    weights: tuple[Matrix, ...]
    y: tuple[int, ...]
    x: int
    tokens: int


class Attention(NamedTuple):
    q: int
    k: int
    v: int
    frequencies: int
    position: int
    keys: int
    values: int
    rotated_q: int
    y: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    capacity: int
    scale: float


class Route(NamedTuple):
    logits: int
    ids: int
    weights: int
    tokens: int
    experts: int
    used: int


class Experts(NamedTuple):
    parts: tuple[Matrix, ...]
    x: int
    ids: int
    y: int
    tokens: int
    experts: int
    used: int
    layer: int


class Combine(NamedTuple):
    outputs: int
    weights: int
    y: int
    tokens: int
    used: int
    width: int


Step = Embed | Norm | Add | Matmul | Attention | Route | Experts | Combine


def packed(value: Any) -> bytes:
    """A step as its C struct: 8 bytes for each address, integer and float."""
    if isinstance(value, tuple):
        return b"".join(map(packed, value))
    return struct.pack("d" if isinstance(value, float) else "q", value)
