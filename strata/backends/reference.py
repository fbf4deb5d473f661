"""The `reference` backend: plain float32 torch. Slow, obvious, and the oracle for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from strata.backends.memory import bytes_at
from strata.backends.ops import AttentionShape, ExpertStore, Forward, Output, Program
from strata.pack.tensor import Tensor


class KvCache(NamedTuple):
    shape: AttentionShape
    keys: torch.Tensor  # [positions, kv_heads, head_size]
    values: torch.Tensor


class Routing(NamedTuple):
    layer: int
    ids: torch.Tensor  # [tokens, used]
    weights: torch.Tensor


class ReferenceBackend:
    def __init__(self, store: ExpertStore, threads: int) -> None:
        self._store = store
        torch.set_num_threads(threads)

    def matrix(self, tensor: Tensor) -> torch.Tensor:
        return torch.from_numpy(tensor.floats())

    def vector(self, values: NDArray[np.float32]) -> torch.Tensor:
        return torch.tensor(values)

    def kv_cache(self, shape: AttentionShape, positions: int) -> KvCache:
        keys, values = torch.empty(2, positions, shape.kv_heads, shape.head_size)
        return KvCache(shape, keys, values)

    def record(self, forward: Forward, width: int) -> Program:
        def run(tokens: Sequence[int], position: int) -> Output:
            ops = _ReferenceOps(self._store, tokens, position)
            return Output(forward(ops).numpy(), ops.routed)

        return run

    def timers(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """Torch frees its own memory."""


class _ReferenceOps:
    def __init__(self, store: ExpertStore, tokens: Sequence[int], position: int) -> None:
        self._store, self._tokens = store, torch.tensor(tokens)
        self._positions = torch.arange(position, position + len(tokens))
        self.routed = np.zeros((store.layout.layers, len(tokens), store.layout.used), np.int32)

    def embed(self, table: torch.Tensor, scale: float) -> torch.Tensor:
        return table[self._tokens] * scale

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add(self, x: torch.Tensor, update: torch.Tensor, scale: float) -> torch.Tensor:
        return x + scale * update

    def matmul(self, x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
        return [x @ weight.T for weight in weights]

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: KvCache) -> torch.Tensor:
        shape, length = cache.shape, int(self._positions[-1]) + 1
        q, k, v = (x.reshape(len(x), -1, shape.head_size) for x in (q, k, v))
        cache.keys[self._positions] = self._rotate(k, shape)
        cache.values[self._positions] = v
        keys, values = (
            x[:length].repeat_interleave(shape.heads // shape.kv_heads, 1) for x in (cache.keys, cache.values)
        )
        scores = torch.einsum("thd,phd->htp", self._rotate(q, shape), keys) * shape.scale
        scores = scores.masked_fill(torch.arange(length) > self._positions[:, None], -torch.inf)
        return torch.einsum("htp,phd->thd", scores.softmax(-1), values).flatten(1)

    def _rotate(self, x: torch.Tensor, shape: AttentionShape) -> torch.Tensor:
        angles = self._positions[:, None, None] * torch.from_numpy(shape.frequencies())
        pairs = torch.complex(x[..., 0::2], x[..., 1::2])
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def route(self, logits: torch.Tensor, layer: int) -> Routing:
        best, ids = (x[:, : self._store.layout.used] for x in logits.sort(dim=-1, descending=True, stable=True))
        self.routed[layer] = ids.numpy()
        return Routing(layer, ids, best.softmax(-1))

    def experts(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        y = torch.zeros_like(x)
        for id in sorted(set(routing.ids.flatten().tolist())):
            gate, up, down = self._expert(routing.layer, id)
            tokens, ranks = torch.where(routing.ids == id)
            hidden = torch.nn.functional.silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)
            y[tokens] += routing.weights[tokens, ranks, None] * (hidden @ down.T)
        return y

    def _expert(self, layer: int, id: int) -> list[torch.Tensor]:
        store, layout = self._store, self._store.layout
        slot = int(store.vram[layer, id] | store.ram[layer, id]) or store.file.stage(layer * layout.experts + id)
        return [
            torch.from_numpy(matrix.floats(bytes_at(slot + int(extent["place"]), matrix.nbytes)))
            for matrix, extent in zip(layout.matrices[layer], layout.extents[layer, id], strict=True)
        ]

    def last(self, x: torch.Tensor) -> torch.Tensor:
        return x[-1:]
