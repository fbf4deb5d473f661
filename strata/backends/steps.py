"""The steps of an op list. kernels/steps.h has the same fields in the same order, and says what they mean."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from strata.pack.formats import FORMATS
from strata.pack.tensor import Tensor

MATMUL_FANOUT = 4
REPACKED = {-8: "Q8_0_BY_4"}  # a backend's own order of a format, under the negative of its id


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
        return REPACKED.get(self.format) or FORMATS[self.format].name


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
    rows: int
    width: int
    weight_rows: int
    eps: float


class Add(NamedTuple):
    x: int
    update: int
    y: int
    values: int
    scale: float


class Activate(NamedTuple):
    x: int
    factor: int
    y: int
    values: int
    silu: bool


class Spread(NamedTuple):
    base: int
    update: int
    logits: int
    y: int
    tokens: int
    streams: int
    width: int
    gain: float


class Merge(NamedTuple):
    x: int
    logits: int
    y: int
    tokens: int
    streams: int
    width: int


class Affinity(NamedTuple):
    a: int
    b: int
    y: int
    rows: int
    width: int


class Matmul(NamedTuple):
    weights: tuple[Matrix, ...]
    y: tuple[int, ...]
    x: int
    tokens: int

    @staticmethod
    def of(products: Sequence[tuple[Matrix, int]], x: int, tokens: int) -> "Matmul":
        """From each matrix with the address of its output."""
        matrices, outputs = zip(*products, *[(Matrix(), 0)] * (MATMUL_FANOUT - len(products)), strict=True)
        return Matmul(matrices, outputs, x, tokens)


class Convolve(NamedTuple):
    x: int
    weights: int
    position: int
    history: int
    y: int
    tokens: int
    channels: int
    taps: int
    dilation: int
    ring: int


class DeltaNet(NamedTuple):
    qkv: int
    beta: int
    alpha: int
    rates: int
    bias: int
    position: int
    state: int
    pending: int
    settled: int
    y: int
    tokens: int
    key_heads: int
    value_heads: int
    size: int


class Rope(NamedTuple):
    frequencies: int = 0
    pairs: int = 0
    neighbours: bool = False


class Selection(NamedTuple):
    blocks: int = 0
    block_size: int = 1
    budget: int = 0


class Select(NamedTuple):
    q: int
    k: int
    key_norm: int
    rope: Rope
    position: int
    recent: int
    block_keys: int
    rotated_q: int
    scores: int
    selection: Selection
    tokens: int
    heads: int
    size: int
    ring: int
    max_blocks: int
    batch: int
    eps: float


class KvCache(NamedTuple):
    pages: int = 0
    slots: int = 0
    tags: int = 0
    page_size: int = 0
    page_bytes: int = 0
    page_count: int = 0
    slot_count: int = 0
    int8: bool = False


class Attention(NamedTuple):
    q: int
    k: int
    v: int
    rope: Rope
    selection: Selection
    position: int
    cache: KvCache
    staging: int
    partials: int
    rotated_q: int
    y: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float


class Route(NamedTuple):
    logits: int
    ids: int
    weights: int
    tokens: int
    experts: int
    used: int


class Ahead(NamedTuple):
    ids: int = 0
    router: Matrix = Matrix()


class Experts(NamedTuple):
    parts: tuple[Matrix, ...]
    x: int
    ids: int
    y: int
    tokens: int
    experts: int
    used: int
    layer: int
    skip_rank: int = 0
    ahead: Ahead = Ahead()
    foresight: int = 0


class Combine(NamedTuple):
    outputs: int
    weights: int
    shared: int
    y: int
    tokens: int
    used: int
    width: int


Step = (
    Embed
    | Norm
    | Add
    | Activate
    | Spread
    | Merge
    | Affinity
    | Matmul
    | Convolve
    | DeltaNet
    | Select
    | Attention
    | Route
    | Experts
    | Combine
)


def packed(value: Any) -> bytes:
    """A step as its C struct: 8 bytes for each address, integer and float."""
    if isinstance(value, tuple):
        try:
            return struct.pack(f"{len(value)}q", *value)
        except struct.error:  # not all are integers
            return b"".join(map(packed, value))
    return struct.pack("d" if isinstance(value, float) else "q", value)
