"""The `reference` backend: plain float32 torch. Slow, obvious, and the oracle for every kernel."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import silu

from strata.backends.memory import bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program, RowIds
from strata.backends.shapes import KV_GROUP, MAX_WINDOW, KvOptions, Rope, StateShape
from strata.backends.steering import Steering
from strata.pack.rows import RowTable
from strata.pack.tensor import Tensor


class State(NamedTuple):
    shape: Any  # the StateShape of the op that it belongs to
    by_position: dict[int, torch.Tensor]
    int8: bool  # if it is a KV cache


class Routing(NamedTuple):
    layer: int
    ids: torch.Tensor  # [tokens, used]
    weights: torch.Tensor


class ReferenceBackend:
    def __init__(self, store: ExpertStore, threads: int, kv: KvOptions) -> None:
        self._store, self._kv, self._skip_rank = store, kv, 0
        self._matrices: dict[Tensor, torch.Tensor] = {}
        self._kept: list[dict[int, torch.Tensor]] = []  # of every state and shelf
        torch.set_num_threads(threads)

    def matrix(self, tensor: Tensor) -> torch.Tensor:
        if tensor not in self._matrices:
            self._matrices[tensor] = torch.from_numpy(tensor.floats())
        return self._matrices[tensor]

    def vector(self, values: NDArray[np.float32]) -> torch.Tensor:
        return torch.tensor(values)

    def state(self, shape: StateShape, positions: int) -> State:
        self._kept.append({})
        return State(shape, self._kept[-1], self._kv.dtype == "int8")

    def shelf(self, rows: int, width: int) -> dict[int, torch.Tensor]:
        self._kept.append({})
        return self._kept[-1]

    def checkpoint(self) -> list[dict[int, torch.Tensor]]:
        return [dict(kept) for kept in self._kept]

    def restore(self, checkpoint: list[dict[int, torch.Tensor]]) -> None:
        for kept, copy in zip(self._kept, checkpoint, strict=True):
            kept.update(copy)

    def steer(self, steering: Steering) -> None:
        """Lookahead changes no result, so there is none."""
        self._skip_rank = steering.skip_rank

    def record(self, forward: Forward, width: int, steered: bool = False) -> Program:
        def run(tokens: Sequence[int], position: int) -> Output:
            ops = _ReferenceOps(self._store, tokens, position, self._skip_rank if steered else 0)
            return Output(forward(ops).numpy(), ops.routed)

        return run

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """Torch frees its own memory."""


class _ReferenceOps:
    def __init__(self, store: ExpertStore, tokens: Sequence[int], position: int, skip_rank: int) -> None:
        self._skip_rank = skip_rank
        self._store, self._tokens, self._start = store, torch.tensor(tokens), position
        self._positions = torch.arange(position, position + len(tokens))
        self.routed = np.zeros((store.layout.layers, len(tokens), store.layout.used), np.int32)

    def embed(self, table: torch.Tensor, scale: float) -> torch.Tensor:
        return table[self._tokens] * scale

    def lookup(self, table: RowTable, count: int, row_ids: RowIds) -> torch.Tensor:
        ids = row_ids(self._tokens.tolist(), self._start)
        return torch.from_numpy(table.tensor.rows(0, ids.size).floats(table.read(ids))).reshape(len(ids), -1)

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float, size: int | None = None) -> torch.Tensor:
        slices = x.reshape(-1, size or x.shape[1])
        normed = slices * torch.rsqrt(slices.square().mean(-1, keepdim=True) + eps)
        return (normed.reshape(-1, weight.numel()) * weight).reshape(x.shape)

    def add(self, x: torch.Tensor, update: torch.Tensor, scale: float) -> torch.Tensor:
        return x + scale * update

    def activate(self, x: torch.Tensor, function: str, factor: torch.Tensor | None = None) -> torch.Tensor:
        return (silu(x) if function == "silu" else x.sigmoid()) * (1 if factor is None else factor)

    def matmul(self, x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
        return [x @ weight.T for weight in weights]

    def repeat(self, x: torch.Tensor, streams: int) -> torch.Tensor:
        return x.repeat(1, streams)

    def spread(
        self, update: torch.Tensor, logits: torch.Tensor, gain: float = 1.0, base: torch.Tensor | None = None
    ) -> torch.Tensor:
        return (gain * logits.sigmoid()[:, :, None] * update[:, None]).flatten(1) + (0 if base is None else base)

    def merge(self, x: torch.Tensor, logits: torch.Tensor, streams: int) -> torch.Tensor:
        return (logits.sigmoid() * x).reshape(len(x), streams, -1).sum(1)

    def affinity(self, a: torch.Tensor, b: torch.Tensor, streams: int) -> torch.Tensor:
        g = (a * b).reshape(len(a), streams, -1).sum(-1) / math.sqrt(a.shape[1] // streams)
        return g.sign() * g.abs().clamp(min=1e-6).sqrt()

    def convolve(self, x: torch.Tensor, weights: torch.Tensor, state: State) -> torch.Tensor:
        reach = (state.shape.taps - 1) * state.shape.dilation
        padded = torch.cat([x.new_zeros(reach, x.shape[1]), self._history(x, state)])
        taps = [padded[self._positions + tap * state.shape.dilation] for tap in range(state.shape.taps)]
        return silu((torch.stack(taps, 1) * weights).sum(1))

    def deltanet(
        self,
        qkv: torch.Tensor,
        beta: torch.Tensor,
        alpha: torch.Tensor,
        rates: torch.Tensor,
        bias: torch.Tensor,
        state: State,
    ) -> torch.Tensor:
        shape, heads = state.shape, qkv.reshape(len(qkv), -1, state.shape.size)
        q, k, v = torch.split(heads, [shape.key_heads, shape.key_heads, shape.value_heads], 1)
        key_head = torch.arange(shape.value_heads) % shape.key_heads
        q, k = (x[:, key_head] * torch.rsqrt(x[:, key_head].square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        decays = torch.exp(rates * torch.nn.functional.softplus(alpha + bias))

        memory = (
            state.by_position[self._start] if self._start else torch.zeros(shape.value_heads, shape.size, shape.size)
        )
        state.by_position.clear()
        state.by_position[self._start], outputs = memory, []
        for t in range(len(qkv)):
            memory = memory * decays[t, :, None, None]
            change = beta[t, :, None].sigmoid() * (v[t] - torch.einsum("hkv,hk->hv", memory, k[t]))
            memory = memory + k[t, :, :, None] * change[:, None, :]
            outputs.append(torch.einsum("hkv,hk->hv", memory, q[t]).flatten() / math.sqrt(shape.size))
            if len(qkv) - t <= MAX_WINDOW:  # the next pass may start here
                state.by_position[self._start + t + 1] = memory
        return torch.stack(outputs)

    def select(self, q: torch.Tensor, k: torch.Tensor, key_norm: torch.Tensor, state: State) -> torch.Tensor:
        """[tokens, positions], true where a token may attend."""
        shape, history = state.shape, self._history(k, state)
        starts = torch.arange(len(history) // shape.block_size) * shape.block_size
        means = history[: len(starts) * shape.block_size].reshape(-1, shape.block_size, shape.size).mean(1)
        keys = _rotate(self.norm(means, key_norm, shape.eps)[:, None], starts, shape.rope)[:, 0]
        scores = (_rotate(q.reshape(len(q), -1, shape.size), self._positions, shape.rope) @ keys.T).relu().sum(1)

        allowed = torch.ones(len(q), len(history), dtype=torch.bool)
        for t, position in enumerate(self._positions.tolist()):
            ranking = scores[t, : (position + 1) // shape.block_size].sort(descending=True, stable=True).indices
            allowed[t, starts[ranking[shape.budget :], None] + torch.arange(shape.block_size)] = False
        return allowed

    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: State, selection: torch.Tensor | None = None
    ) -> torch.Tensor:
        shape = cache.shape
        q, k, v = (x.reshape(len(x), -1, shape.head_size) for x in (q, k, v))
        cells = torch.stack([_rotate(k, self._positions, shape.rope), v], 1)
        history = self._history(_through_int8(cells) if cache.int8 else cells, cache)
        keys, values = history.repeat_interleave(shape.heads // shape.kv_heads, 2).unbind(1)
        scores = torch.einsum("thd,phd->htp", _rotate(q, self._positions, shape.rope), keys) * shape.scale
        allowed = torch.arange(len(history)) <= self._positions[:, None]
        scores = scores.masked_fill(~(allowed if selection is None else allowed & selection), -torch.inf)
        return torch.einsum("htp,phd->thd", scores.softmax(-1), values).flatten(1)

    def _history(self, x: torch.Tensor, state: State) -> torch.Tensor:
        """Notes this pass's rows, and returns those of every position so far."""
        state.by_position.update(enumerate(x, self._start))
        return torch.stack([state.by_position[position] for position in range(self._start + len(x))])

    def route(self, logits: torch.Tensor, layer: int) -> Routing:
        routing = self._best(logits, layer)
        self.routed[layer] = routing.ids.numpy()
        return routing

    def experts(
        self, x: torch.Tensor, routing: Routing, shared: Callable[[], torch.Tensor] | None = None
    ) -> torch.Tensor:
        leading = routing.ids[:, : self._skip_rank or None]
        routed = sorted(set(routing.ids.flatten().tolist()))
        ids = [id for id in routed if id in leading or self._store.vram[routing.layer, id]]
        return _mix(x, routing, ((id, self._expert(routing.layer, id)) for id in ids), shared)

    def resident_experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        stacks: Sequence[torch.Tensor],
        shared: Callable[[], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        experts = zip(*(stack.chunk(logits.shape[1]) for stack in stacks), strict=True)
        return _mix(x, self._best(logits, -1), enumerate(experts), shared)

    def _best(self, logits: torch.Tensor, layer: int) -> Routing:
        best, ids = (x[:, : self._store.layout.used] for x in logits.sort(dim=-1, descending=True, stable=True))
        return Routing(layer, ids, best.softmax(-1))

    def _expert(self, layer: int, id: int) -> list[torch.Tensor]:
        store, layout = self._store, self._store.layout
        slot = int(store.vram[layer, id] | store.ram[layer, id])
        places = layout.extents["place"][layer, id].tolist()
        parts = [slot + place for place in places] if slot else store.file.stage(layer * layout.experts + id)
        return [
            torch.from_numpy(matrix.floats(bytes_at(address, matrix.nbytes).copy()))
            for matrix, address in zip(layout.matrices[layer], parts, strict=True)
        ]

    def reshape(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return x.reshape(-1, width)

    def keep(self, x: torch.Tensor, shelf: dict[int, torch.Tensor]) -> None:
        shelf.update(enumerate(x))

    def recall(self, shelf: dict[int, torch.Tensor]) -> torch.Tensor:
        return torch.stack([shelf[row] for row in range(len(self._tokens))])

    def last(self, x: torch.Tensor) -> torch.Tensor:
        return x[-1:]


def _mix(
    x: torch.Tensor,
    routing: Routing,
    experts: Iterable[tuple[int, Sequence[torch.Tensor]]],
    shared: Callable[[], torch.Tensor] | None,
) -> torch.Tensor:
    y = shared().clone() if shared else torch.zeros_like(x)
    for id, (gate, up, down) in experts:
        tokens, ranks = torch.where(routing.ids == id)
        hidden = silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)
        y[tokens] += routing.weights[tokens, ranks, None] * (hidden @ down.T)
    return y


def _through_int8(heads: torch.Tensor) -> torch.Tensor:
    """Keys or values, as an int8 cache gives them back."""
    groups = []
    for x in torch.split(heads, KV_GROUP, -1):
        scale = (x.abs().amax(-1, keepdim=True) / 127).half().float()
        groups.append(((x / scale).nan_to_num().round().clamp(-127, 127) * scale).half().float())
    return torch.cat(groups, -1)


def _rotate(heads: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    """`heads` is [positions, heads, size]."""
    pair = torch.arange(rope.dimensions // 2)
    first, second = (2 * pair, 2 * pair + 1) if rope.neighbours else (pair, pair + len(pair))
    angles, rotated = positions[:, None, None] * torch.from_numpy(rope.frequencies()), heads.clone()
    rotated[..., first] = heads[..., first] * angles.cos() - heads[..., second] * angles.sin()
    rotated[..., second] = heads[..., first] * angles.sin() + heads[..., second] * angles.cos()
    return rotated
