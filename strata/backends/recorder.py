"""Turns a model's calls into an op list: the part that the `cpu` and `cuda` backends share."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends import steps
from strata.backends.memory import Memory
from strata.backends.ops import AttentionShape, ExpertStore, Forward
from strata.backends.steps import KV_TILE, MATMUL_FANOUT, Matrix
from strata.backends.workspace import Buffer, Workspace
from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor


class KvCache(NamedTuple):
    shape: AttentionShape
    capacity: int
    keys: int
    values: int
    frequencies: int


class Routing(NamedTuple):
    layer: int
    ids: int
    weights: Buffer


@dataclass(frozen=True)
class OpList:
    """The steps read all that varies from memory, so the list serves every pass of its width."""

    steps: list[steps.Step]
    inputs: int  # int32: the position, then the tokens
    routed: int  # int32 of routed_shape
    routed_shape: tuple[int, int, int]
    output: int  # float32 of output_shape
    output_shape: tuple[int, int]


class RecordingBackend:
    """Holds weights and caches in the memory where the steps run."""

    def __init__(self, memory: Memory, store: ExpertStore) -> None:
        self._memory, self._store = memory, store
        self._workspace = Workspace(memory.allocate_vram)

    def matrix(self, tensor: Tensor) -> Matrix:
        return Matrix.of(tensor, self._memory.place(tensor))

    def vector(self, values: NDArray[np.float32]) -> int:
        address = self._memory.allocate_vram(values.nbytes)
        self._memory.upload(address, values)
        return address

    def kv_cache(self, shape: AttentionShape, positions: int) -> KvCache:
        capacity = -(-positions // KV_TILE) * KV_TILE
        size = shape.cache_bytes(capacity)
        keys = self._memory.allocate_vram(size, sparse=True)
        return KvCache(shape, capacity, keys, keys + size // 2, self.vector(shape.frequencies()))

    def _op_list(self, forward: Forward, width: int) -> OpList:
        layout = self._store.layout
        inputs, routed = self._workspace.take(1, 1 + width), self._workspace.take(layout.layers * width, layout.used)
        recorder = _Recorder(self._workspace, layout, width, inputs.address, routed.address)
        output: Buffer = forward(recorder)
        return OpList(
            recorder.steps,
            inputs.address,
            routed.address,
            (layout.layers, width, layout.used),
            output.address,
            (output.rows, output.width),
        )


class _Recorder:
    def __init__(self, workspace: Workspace, layout: ExpertLayout, tokens: int, inputs: int, routed: int) -> None:
        self.steps: list[steps.Step] = []
        self._take, self._layout, self._tokens = workspace.take, layout, tokens
        self._position, self._ids, self._routed = inputs, inputs + 4, routed

    def embed(self, table: Matrix, scale: float) -> Buffer:
        y = self._take(self._tokens, table.cols)
        self.steps.append(steps.Embed(table, self._ids, y.address, y.rows, float(scale)))
        return y

    def norm(self, x: Buffer, weight: int, eps: float) -> Buffer:
        y = self._take(x.rows, x.width)
        self.steps.append(steps.Norm(x.address, weight, y.address, x.rows, x.width, float(eps)))
        return y

    def add(self, x: Buffer, update: Buffer, scale: float) -> Buffer:
        assert (x.rows, x.width) == (update.rows, update.width)
        y = self._take(x.rows, x.width)
        self.steps.append(steps.Add(x.address, update.address, y.address, x.rows * x.width, float(scale)))
        return y

    def matmul(self, x: Buffer, *weights: Matrix) -> list[Buffer]:
        assert len(weights) <= MATMUL_FANOUT and all(matrix.cols == x.width for matrix in weights)
        outputs = [self._take(x.rows, matrix.rows) for matrix in weights]
        for _, run in itertools.groupby(zip(weights, outputs, strict=True), key=lambda pair: pair[0].format):
            used = [(matrix, y.address) for matrix, y in run]
            matrices, addresses = zip(*used, *[(Matrix(), 0)] * (MATMUL_FANOUT - len(used)), strict=True)
            self.steps.append(steps.Matmul(matrices, addresses, x.address, x.rows))
        return outputs

    def attention(self, q: Buffer, k: Buffer, v: Buffer, cache: KvCache) -> Buffer:
        shape = cache.shape
        assert q.width == shape.heads * shape.head_size and k.width == v.width == shape.kv_heads * shape.head_size
        rotated_q, y = self._take(q.rows, q.width), self._take(q.rows, q.width)
        self.steps.append(
            steps.Attention(
                q=q.address,
                k=k.address,
                v=v.address,
                frequencies=cache.frequencies,
                position=self._position,
                keys=cache.keys,
                values=cache.values,
                rotated_q=rotated_q.address,
                y=y.address,
                tokens=q.rows,
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                head_size=shape.head_size,
                capacity=cache.capacity,
                scale=float(shape.scale),
            )
        )
        return y

    def route(self, logits: Buffer, layer: int) -> Routing:
        assert (logits.rows, logits.width) == (self._tokens, self._layout.experts)
        weights = self._take(logits.rows, self._layout.used)
        ids = self._routed + layer * weights.nbytes
        self.steps.append(steps.Route(logits.address, ids, weights.address, logits.rows, logits.width, weights.width))
        return Routing(layer, ids, weights)

    def experts(self, x: Buffer, routing: Routing) -> Buffer:
        experts, used = self._layout.experts, self._layout.used
        parts = tuple(map(Matrix.of, self._layout.matrices[routing.layer]))
        assert x.width == parts[0].cols
        outputs, y = self._take(x.rows * used, x.width), self._take(x.rows, x.width)
        self.steps += [
            steps.Experts(parts, x.address, routing.ids, outputs.address, x.rows, experts, used, routing.layer),
            steps.Combine(outputs.address, routing.weights.address, y.address, x.rows, used, x.width),
        ]
        return y

    def last(self, x: Buffer) -> Buffer:
        return replace(x, address=x.address + 4 * (x.rows - 1) * x.width, rows=1)
