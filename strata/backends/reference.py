"""The `reference` backend, in plain float32 torch. It is slow and obvious, and the oracle for every kernel."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import silu, softplus

from strata.backends.forms import SILU, SOFTMAX, SWIGLU, Biased, ExpertForm, Formula, RouterRule, StreamRule
from strata.backends.limits import KV_BLOCK, KV_SPAN, MAX_WINDOW, STREAMS
from strata.backends.memory import bytes_at
from strata.backends.ops import (
    ONE_SLOT,
    Compressed,
    DecodeOptions,
    ExpertStore,
    Forward,
    Output,
    Program,
    RowIds,
    Segment,
    SlotOptions,
)
from strata.backends.reference_math import (
    Routing,
    choose,
    evaluate,
    mix,
    rotate,
    rotate_end,
    softmax_weights,
    stream_weights,
    through_int8,
)
from strata.backends.shapes import (
    AttentionShape,
    CompressorShape,
    ConvolutionShape,
    DeltaNetShape,
    IndexerShape,
    KvOptions,
    LatentShape,
    SavedShape,
    StateShape,
)
from strata.backends.structs import Served
from strata.pack.rows import RowTable
from strata.pack.tensor import Tensor

State = dict[StateShape, dict[int, torch.Tensor]]  # It has a tensor for each shape and position.


class ReferenceStates:
    checkpoint_bytes = span_bytes = borrowed_blocks = 0  # Its copies share their tensors.

    def __init__(self, shapes: Sequence[StateShape], positions: int, kv: KvOptions, slots: int) -> None:
        self.slots, self.blocks, self.int8 = slots, -(-positions // KV_BLOCK), kv.dtype == "int8"
        self.pool: State = {shape: {} for shape in shapes if isinstance(shape, AttentionShape) and not shape.window}
        self.own: list[State] = [{shape: {} for shape in shapes if shape not in self.pool} for _ in range(slots)]
        self._tables = [list(range(self.blocks)) for _ in range(slots)]

    def pool_position(self, slot: int, position: int) -> int:
        return self._tables[slot][position // KV_BLOCK] * KV_BLOCK + position % KV_BLOCK

    def assign_blocks(self, slot: int, blocks: Sequence[int], first: int = 0) -> None:
        self._tables[slot][first : first + len(blocks)] = blocks

    def copy_block(self, target: int, source: int) -> None:
        for rows in self.pool.values():
            rows |= {at + (target - source) * KV_BLOCK: row for at, row in rows.items() if at // KV_BLOCK == source}

    def prepare_checkpoint(self) -> None:
        """Does nothing, since a checkpoint copies no tensor."""

    def checkpoint(self, slot: int) -> State:
        return {shape: dict(rows) for shape, rows in self.own[slot].items()}

    def restore(self, slot: int, checkpoint: State) -> None:
        self.own[slot] = {shape: dict(rows) for shape, rows in checkpoint.items()}

    def read_span(self, slot: int, index: int, end: int) -> State:
        places = {at: self.pool_position(slot, at) for at in range(index * KV_SPAN, min((index + 1) * KV_SPAN, end))}
        return {shape: {at: rows[place] for at, place in places.items()} for shape, rows in self.pool.items()}

    def write_span(self, slot: int, index: int, end: int, cells: State) -> None:
        for shape, rows in cells.items():
            self.pool[shape] |= {self.pool_position(slot, at): row for at, row in rows.items() if at < end}

    def turn_to(self, slot: int, rows: range = range(0)) -> None:
        """Does nothing, since each sequence runs apart, and saves to its own slot."""


class ReferenceBackend:
    def __init__(self, store: ExpertStore, threads: int) -> None:
        self._store, self._skip_rank, self.on_host = store, 0, self
        self._matrices: dict[Tensor, torch.Tensor] = {}
        torch.set_num_threads(threads)

    def matrix(self, tensor: Tensor) -> torch.Tensor:
        if tensor not in self._matrices:
            self._matrices[tensor] = torch.from_numpy(tensor.floats())
        return self._matrices[tensor]

    def vector(self, values: NDArray[np.float32], for_experts: bool = False) -> torch.Tensor:
        return torch.tensor(values)

    def states(
        self, shapes: Sequence[StateShape], positions: int, kv: KvOptions, slots: SlotOptions = ONE_SLOT
    ) -> ReferenceStates:
        return ReferenceStates(shapes, positions, kv, slots.count)

    def set_decode_options(self, options: DecodeOptions) -> None:
        """Lookahead changes no result, so there is none."""
        self._skip_rank = options.skip_rank

    def record(
        self, forward: Forward, states: ReferenceStates, rows: int, decode: bool = False, sequences: int = 1
    ) -> Program:
        def run(*segments: Segment) -> Output:
            each = [_ReferenceOps(self._store, states, segment, self._skip_rank * decode) for segment in segments]
            values = torch.cat(list(map(forward, each))).numpy()
            routed, served = np.concatenate([ops.routing for ops in each], axis=2)
            return Output(values, routed, served)

        return run

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """Torch frees its own memory."""


class _ReferenceOps:
    def __init__(self, store: ExpertStore, states: ReferenceStates, segment: Segment, skip_rank: int) -> None:
        self._store, self._segment, self._skip_rank = store, segment, skip_rank
        self._states, self._state, self._int8 = states, states.own[segment.slot], states.int8
        self._tokens, self._start = torch.tensor(segment.tokens), segment.position
        self._positions = self._start + torch.arange(len(segment.tokens))
        self._selections: dict[IndexerShape, torch.Tensor] = {}
        self.routing = np.zeros((2, store.layout.layers, len(segment.tokens), store.layout.top_k), np.int32)

    def embed(self, table: torch.Tensor, scale: float) -> torch.Tensor:
        return table[self._tokens] * scale

    def lookup(self, table: RowTable, count: int, row_ids: RowIds) -> torch.Tensor:
        ids = row_ids(self._segment)
        return torch.from_numpy(table.tensor.rows(0, ids.size).floats(table.read(ids))).reshape(len(ids), -1)

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float, size: int | None = None) -> torch.Tensor:
        slices = x.reshape(-1, size or x.shape[1])
        normed = slices * torch.rsqrt(slices.square().mean(-1, keepdim=True) + eps)
        return (normed.reshape(-1, weight.numel()) * weight).reshape(x.shape)

    def add(self, x: torch.Tensor, update: torch.Tensor, scale: float) -> torch.Tensor:
        return x + scale * update

    def activate(self, x: torch.Tensor, formula: Formula, factor: torch.Tensor | None = None) -> torch.Tensor:
        return evaluate(formula, x, torch.ones_like(x) if factor is None else factor)

    def matmul(self, x: torch.Tensor, *weights: torch.Tensor | Biased) -> list[torch.Tensor]:
        return [x @ each.matrix.T + each.bias if isinstance(each, Biased) else x @ each.T for each in weights]

    def grouped_matmul(self, x: torch.Tensor, stack: torch.Tensor, groups: int) -> torch.Tensor:
        return torch.cat([part @ own.T for part, own in zip(x.chunk(groups, 1), stack.chunk(groups), strict=True)], 1)

    def concat(self, *parts: torch.Tensor, slices: int = 1) -> torch.Tensor:
        return torch.cat([part.reshape(len(part), slices, -1) for part in parts], -1).flatten(1)

    def repeat(self, x: torch.Tensor, streams: int) -> torch.Tensor:
        return x.repeat(1, streams)

    def gated_broadcast(
        self, update: torch.Tensor, logits: torch.Tensor, gain: float = 1.0, base: torch.Tensor | None = None
    ) -> torch.Tensor:
        return (gain * logits.sigmoid()[:, :, None] * update[:, None]).flatten(1) + (0 if base is None else base)

    def gated_sum(self, x: torch.Tensor, logits: torch.Tensor, streams: int) -> torch.Tensor:
        return (logits.sigmoid() * x).reshape(len(x), streams, -1).sum(1)

    def stream_dot(self, a: torch.Tensor, b: torch.Tensor, streams: int) -> torch.Tensor:
        g = (a * b).reshape(len(a), streams, -1).sum(-1) / math.sqrt(a.shape[1] // streams)
        return g.sign() * g.abs().clamp(min=1e-6).sqrt()

    def read_streams(
        self, x: torch.Tensor, logits: torch.Tensor | None = None, rule: StreamRule | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        streams = x.reshape(len(x), STREAMS, -1)
        if logits is None or rule is None:
            return streams.mean(1), None
        reading, writing = stream_weights(logits, rule)
        return (reading[..., None] * streams).sum(1), writing

    def write_streams(self, x: torch.Tensor, update: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sources = torch.cat([update, x], 1).reshape(len(x), 1 + STREAMS, -1)
        return torch.einsum("tij,tid->tjd", weights.reshape(len(x), -1, STREAMS), sources).flatten(1)

    def compress(
        self,
        x: torch.Tensor,
        gates: torch.Tensor,
        biases: torch.Tensor,
        state: CompressorShape,
        shift: torch.Tensor | None = None,
    ) -> torch.Tensor:
        gates = gates + biases.reshape(state.ratio, -1)[self._positions % state.ratio]
        history, y = self._history(torch.stack([x, gates], 1), state), x.new_zeros(len(x), state.size)
        for t, end in enumerate((self._positions + 1).tolist()):
            if end % state.ratio == 0:
                own = end - state.ratio
                before = history[max(own - state.ratio * state.overlaps, 0) : own, :, : state.size]
                values, logits = torch.cat([before, history[own:end, :, -state.size :]]).unbind(1)
                y[t] = (logits.softmax(0) * values).sum(0) + (0 if shift is None else shift)
        return y

    def convolve(self, x: torch.Tensor, weights: torch.Tensor, state: ConvolutionShape) -> torch.Tensor:
        reach = (state.taps - 1) * state.dilation
        padded = torch.cat([x.new_zeros(reach, x.shape[1]), self._history(x, state)])
        taps = [padded[self._positions + tap * state.dilation] for tap in range(state.taps)]
        return silu((torch.stack(taps, 1) * weights).sum(1))

    def deltanet(
        self,
        qkv: torch.Tensor,
        beta: torch.Tensor,
        alpha: torch.Tensor,
        rates: torch.Tensor,
        bias: torch.Tensor,
        state: DeltaNetShape,
    ) -> torch.Tensor:
        heads = qkv.reshape(len(qkv), -1, state.size)
        q, k, v = torch.split(heads, [state.key_heads, state.key_heads, state.value_heads], 1)
        head = torch.arange(state.value_heads)
        key_head = head * state.key_heads // state.value_heads if state.grouped else head % state.key_heads
        q, k = (x[:, key_head] * torch.rsqrt(x[:, key_head].square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        alpha, rates = (alpha + bias).reshape(len(qkv), state.value_heads, -1), rates[:, None]
        is_bounded = state.floor > -math.inf
        decays = (state.floor * (-rates * alpha).sigmoid() if is_bounded else rates * softplus(alpha)).exp()

        empty = torch.zeros(state.value_heads, state.size, state.size)
        memory = self._state[state][self._start] if self._start else empty
        self._state[state].clear()
        self._state[state][self._start], outputs = memory, []
        for t in range(len(qkv)):
            memory = memory * decays[t, :, :, None]
            change = beta[t, :, None].sigmoid() * (v[t] - torch.einsum("hkv,hk->hv", memory, k[t]))
            memory = memory + k[t, :, :, None] * change[:, None, :]
            outputs.append(torch.einsum("hkv,hk->hv", memory, q[t]).flatten() / math.sqrt(state.size))
            if len(qkv) - t <= MAX_WINDOW:  # The next pass may start here.
                self._state[state][self._start + t + 1] = memory
        return torch.stack(outputs)

    def select(self, q: torch.Tensor, k: torch.Tensor, key_norm: torch.Tensor, state: IndexerShape) -> torch.Tensor:
        """Returns a [tokens, positions] mask, which is true where a token may attend."""
        history = self._history(k, state)
        starts = torch.arange(len(history) // state.block_size) * state.block_size
        means = history[: len(starts) * state.block_size].reshape(-1, state.block_size, state.size).mean(1)
        keys = rotate(self.norm(means, key_norm, state.eps)[:, None], starts, state.rope)[:, 0]
        scores = (rotate(q.reshape(len(q), -1, state.size), self._positions, state.rope) @ keys.T).relu().sum(1)
        return self._best_blocks(scores, state)

    def select_pooled(
        self, q: torch.Tensor, weights: torch.Tensor, k: torch.Tensor, state: IndexerShape
    ) -> torch.Tensor:
        k = rotate_end(k[:, None], self._positions + 1 - state.block_size, state.rope)[:, 0]
        keys = self._history(k, state)[state.block_size - 1 :: state.block_size]
        matches = (rotate_end(q.reshape(len(q), -1, state.size), self._positions, state.rope) @ keys.T).relu()
        self._selections[state] = self._best_blocks((weights[..., None] * matches).sum(1), state)
        return self._selections[state]

    def selected(self, state: IndexerShape) -> torch.Tensor:
        return self._selections[state]

    def _best_blocks(self, scores: torch.Tensor, state: IndexerShape) -> torch.Tensor:
        allowed = torch.ones(len(scores), self._start + len(scores), dtype=torch.bool)
        for t, position in enumerate(self._positions.tolist()):
            ranking = scores[t, : (position + 1) // state.block_size].sort(descending=True, stable=True).indices
            allowed[t, ranking[state.budget :, None] * state.block_size + torch.arange(state.block_size)] = False
        return allowed

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: AttentionShape,
        selection: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        q, k, v = (x.reshape(len(x), -1, cache.head_size) for x in (q, k, v))
        cells = torch.stack([rotate(k, self._positions, cache.rope), v], 1)
        history = self._history(through_int8(cells) if self._int8 else cells, cache)
        keys, values = history.repeat_interleave(cache.heads // cache.kv_heads, 2).unbind(1)
        scores = torch.einsum("thd,phd->htp", rotate(q, self._positions, cache.rope), keys) * cache.scale
        weights = softmax_weights(scores, self._allowed(cache, selection), sinks)
        return torch.einsum("htp,phd->thd", weights, values).flatten(1)

    def latent_attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        cache: LatentShape,
        selection: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        compressed: Compressed | None = None,
    ) -> torch.Tensor:
        keys, allowed = [], []
        for rows, shape, selected in [Compressed(k, cache, selection), *([compressed] if compressed else [])]:
            cells = rotate_end(rows[:, None], self._positions + 1 - shape.ratio, cache.rope)[:, 0]
            last = slice(shape.ratio - 1, None, shape.ratio)  # A block's cell is that of its last position.
            keys.append(self._history(through_int8(cells) if self._int8 else cells, shape)[last])
            allowed.append(self._allowed(shape, selected)[:, last])
        q = rotate_end(q.reshape(len(q), cache.heads, -1), self._positions, cache.rope)
        scores = torch.einsum("thd,pd->htp", q, torch.cat(keys)) * cache.scale
        y = torch.einsum("htp,pd->thd", softmax_weights(scores, torch.cat(allowed, 1), sinks), torch.cat(keys))
        return rotate_end(y, -self._positions, cache.rope)[..., : cache.value_size].flatten(1)

    def _allowed(self, cache: AttentionShape, selection: torch.Tensor | None) -> torch.Tensor:
        """Returns a [tokens, positions] mask, which is true where a token attends."""
        ages = self._positions[:, None] - torch.arange(length := self._start + len(self._positions))
        allowed = (ages >= 0) & (ages < (cache.window or length))
        return allowed if selection is None else allowed & selection

    def _history(self, x: torch.Tensor, state: StateShape) -> torch.Tensor:
        """Notes this pass's rows, and returns those of every position so far."""
        states, places = self._states, list(range(self._start + len(x)))
        if state in states.pool:
            places = [states.pool_position(self._segment.slot, position) for position in places]
        rows = (states.pool if state in states.pool else self._state)[state]
        rows.update(zip(places[self._start :], x, strict=True))
        return torch.stack([rows[place] for place in places])

    def route(self, logits: torch.Tensor, layer: int, rule: RouterRule = SOFTMAX) -> Routing:
        routing = Routing(layer, *choose(logits, self._store.layout.top_k, rule, self._tokens))
        self.routing[0, layer] = routing.ids.numpy()
        return routing

    def experts(
        self,
        x: torch.Tensor,
        routing: Routing,
        shared: Callable[[], torch.Tensor] | None = None,
        form: ExpertForm = SWIGLU,
    ) -> torch.Tensor:
        routing = Routing(routing.layer, routing.ids[-len(x) :], routing.weights[-len(x) :])
        vram, ram, routed = self._store.vram[routing.layer], self._store.ram[routing.layer], routing.ids.numpy()
        in_vram, in_ram = vram[routed] != 0, ram[routed] != 0
        is_skipped = ~np.isin(routed, routed[:, : self._skip_rank or None])
        cases = [in_vram & in_ram, in_vram, is_skipped, in_ram]
        served = np.select(cases, [Served.CACHED, Served.LOCKED, Served.SKIPPED, Served.RAM], Served.FILE)
        self.routing[1, routing.layer, -len(x) :], ids = served, np.unique(routed[served != Served.SKIPPED]).tolist()
        return mix(x, routing, ((id, self._expert(routing.layer, id)) for id in ids), shared, form)

    def resident_experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        stacks: Sequence[torch.Tensor],
        shared: Callable[[], torch.Tensor] | None = None,
        rule: RouterRule = SOFTMAX,
        formula: Formula = SILU,
    ) -> torch.Tensor:
        experts = zip(*(stack.chunk(logits.shape[1]) for stack in stacks), strict=True)
        routing = Routing(0, *choose(logits, self._store.layout.top_k, rule, self._tokens))
        return mix(x, routing, enumerate(experts), shared, ExpertForm(formula))

    def _expert(self, layer: int, id: int) -> list[torch.Tensor]:
        store, layout = self._store, self._store.layout
        slot = int(store.vram[layer, id] or store.ram[layer, id])
        places = layout.extents["place"][layer, id].tolist()
        parts = [slot + place for place in places] if slot else store.file.stage(layer * layout.experts + id)
        return [
            torch.from_numpy(matrix.floats(bytes_at(address, matrix.nbytes).copy()))
            for matrix, address in zip(layout.matrices[layer], parts, strict=True)
        ]

    def reshape(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return x.reshape(-1, width)

    def save(self, x: torch.Tensor, saved: SavedShape) -> None:
        self._state[saved].update(enumerate(x))

    def load(self, saved: SavedShape) -> torch.Tensor:
        return torch.stack([self._state[saved][row] for row in range(len(self._tokens))])

    def last(self, x: torch.Tensor) -> torch.Tensor:
        return x[-1:]

    tail = last
