"""The op protocol for native backends: each call takes buffers for its outputs and appends steps."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends import steps
from strata.backends.ops import RowIds
from strata.backends.shapes import ATTENTION_SPLITS, MAX_WINDOW, PROMPT_TOKENS
from strata.backends.steps import MATMUL_FANOUT, Matrix
from strata.backends.workspace import Buffer, Workspace
from strata.pack.experts import ExpertLayout
from strata.pack.rows import RowTable

_SCORED_TOKENS = 256  # at a time, since each has a score for every block of the context


class Vector(NamedTuple):
    address: int
    size: int


class State(NamedTuple):
    shape: Any  # the StateShape of the op that it belongs to
    positions: int
    buffers: dict[str, int]
    rope: steps.Rope
    cache: steps.KvCache


class Routing(NamedTuple):
    layer: int
    ids: int
    weights: Buffer
    logits: Buffer  # held for the VRAM cache


class Selection(NamedTuple):
    step: steps.Selection
    blocks: Buffer  # held, so that nothing overwrites it before attention has read it


class Feed(NamedTuple):
    """Bytes that the host makes from the tokens and the position, and writes before a step of each pass."""

    step: int
    address: int
    nbytes: int
    content: Callable[[Sequence[int], int], NDArray[np.uint8]]


class Shelf(NamedTuple):
    address: int
    rows: int
    width: int


class Steer(NamedTuple):
    """A Steering, loaded."""

    skip_rank: int = 0
    routers: Sequence[Matrix] = ()
    on_host_thread: bool = False
    predicted: int = 0  # host memory for [layers, tokens, used] ids
    foresight: int = 0


def _address(buffer: Buffer | None) -> int:
    return buffer.address if buffer else 0


class Recorder:
    def __init__(
        self, activations: Workspace, feeds: Workspace, layout: ExpertLayout, tokens: int, steer: Steer, apart: bool
    ) -> None:
        """With `apart`, no two buffers share a block until a Combine lies between them. Steps may then overlap."""
        self._steer, self._recycle = steer, activations.recycle
        self.steps: list[steps.Step] = []
        self.feeds: list[Feed] = []
        self._take, self._take_feed = partial(activations.take, recycle=not apart), feeds.take
        self._layout, self._tokens = layout, tokens
        self._recycle()
        self._fed: list[Buffer] = []
        self.routed = self._take(layout.layers * tokens, layout.used)
        self._position = self._feed(4 * (1 + tokens), lambda ids, at: np.array([at, *ids], np.int32).view(np.uint8))
        self._ids = self._position + 4

    def _feed(self, nbytes: int, content: Callable[[Sequence[int], int], NDArray[np.uint8]]) -> int:
        self._fed.append(self._take_feed(1, -(-nbytes // 4)))
        self.feeds.append(Feed(len(self.steps), self._fed[-1].address, nbytes, content))
        return self._fed[-1].address

    def embed(self, table: Matrix, scale: float) -> Buffer:
        y = self._take(self._tokens, table.cols)
        self.steps.append(steps.Embed(table, self._ids, y.address, y.rows, float(scale)))
        return y

    def lookup(self, table: RowTable, count: int, row_ids: RowIds) -> Buffer:
        rows = table.tensor.rows(0, self._tokens * count)
        packed = self._feed(rows.nbytes, lambda tokens, position: table.read(row_ids(tokens, position)))
        y = self._take(self._tokens, count * rows.shape[1])
        self.steps.append(steps.Embed(Matrix.of(rows, packed), 0, y.address, rows.shape[0], 1.0))
        return y

    def norm(self, x: Buffer, weight: Vector, eps: float, size: int | None = None) -> Buffer:
        size = size or x.width
        assert x.width % weight.size == weight.size % size == 0
        y, rows = self._take(x.rows, x.width), x.rows * x.width // size
        self.steps.append(steps.Norm(x.address, weight.address, y.address, rows, size, weight.size // size, float(eps)))
        return y

    def add(self, x: Buffer, update: Buffer, scale: float) -> Buffer:
        assert (x.rows, x.width) == (update.rows, update.width)
        y = self._take(x.rows, x.width)
        self.steps.append(steps.Add(x.address, update.address, y.address, x.rows * x.width, float(scale)))
        return y

    def activate(self, x: Buffer, function: Literal["sigmoid", "silu"], factor: Buffer | None = None) -> Buffer:
        assert not factor or factor.nbytes == x.nbytes
        y = self._take(x.rows, x.width)
        self.steps.append(steps.Activate(x.address, _address(factor), y.address, x.rows * x.width, function == "silu"))
        return y

    def matmul(self, x: Buffer, *weights: Matrix) -> list[Buffer]:
        assert len(weights) <= MATMUL_FANOUT and all(matrix.cols == x.width for matrix in weights)
        outputs = [self._take(x.rows, matrix.rows) for matrix in weights]
        products = sorted(zip(weights, map(_address, outputs), strict=True), key=lambda product: product[0].format)
        for _, same_format in itertools.groupby(products, key=lambda product: product[0].format):
            self.steps.append(steps.Matmul.of(list(same_format), x.address, x.rows))
        return outputs

    def repeat(self, x: Buffer, streams: int) -> Buffer:
        y = self._take(x.rows, streams * x.width)
        self.steps.append(steps.Spread(0, x.address, 0, y.address, x.rows, streams, x.width, 1.0))
        return y

    def spread(self, update: Buffer, logits: Buffer, gain: float = 1.0, base: Buffer | None = None) -> Buffer:
        y = self._take(update.rows, logits.width * update.width)
        assert not base or base.nbytes == y.nbytes
        addresses = _address(base), update.address, logits.address, y.address
        self.steps.append(steps.Spread(*addresses, y.rows, logits.width, update.width, float(gain)))
        return y

    def merge(self, x: Buffer, logits: Buffer, streams: int) -> Buffer:
        assert x.nbytes == logits.nbytes
        y = self._take(x.rows, x.width // streams)
        self.steps.append(steps.Merge(x.address, logits.address, y.address, y.rows, streams, y.width))
        return y

    def affinity(self, a: Buffer, b: Buffer, streams: int) -> Buffer:
        assert a.nbytes == b.nbytes
        y = self._take(a.rows, streams)
        self.steps.append(steps.Affinity(a.address, b.address, y.address, a.rows * streams, a.width // streams))
        return y

    def convolve(self, x: Buffer, weights: Vector, state: State) -> Buffer:
        shape, y = state.shape, self._take(x.rows, x.width)
        assert x.width == shape.channels and weights.size == shape.taps * shape.channels
        addresses = x.address, weights.address, self._position, state.buffers["history"], y.address
        self.steps.append(steps.Convolve(*addresses, x.rows, x.width, shape.taps, shape.dilation, shape.ring))
        return y

    def deltanet(self, qkv: Buffer, beta: Buffer, alpha: Buffer, rates: Vector, bias: Vector, state: State) -> Buffer:
        shape = state.shape
        assert qkv.width == shape.channels and beta.width == alpha.width == rates.size == bias.size == shape.value_heads
        y = self._take(qkv.rows, shape.value_heads * shape.size)
        inputs = qkv.address, beta.address, alpha.address, rates.address, bias.address, self._position
        kept = state.buffers["state"], state.buffers["pending"], state.buffers["settled"]
        self.steps.append(
            steps.DeltaNet(*inputs, *kept, y.address, y.rows, shape.key_heads, shape.value_heads, shape.size)
        )
        return y

    def select(self, q: Buffer, k: Buffer, key_norm: Vector, state: State) -> Selection:
        shape, max_blocks = state.shape, state.shape.max_blocks(state.positions)
        assert q.width == shape.heads * shape.size and k.width == key_norm.size == shape.size
        rotated_q, scores = self._take(q.rows, q.width), self._take(min(q.rows, _SCORED_TOKENS), max_blocks)
        blocks = self._take(q.rows, shape.budget + 1)
        selection = steps.Selection(blocks.address, shape.block_size, shape.budget)
        inputs = q.address, k.address, key_norm.address, state.rope, self._position
        written = state.buffers["recent"], state.buffers["block_keys"], rotated_q.address, scores.address, selection
        sizes = q.rows, shape.heads, shape.size, shape.ring, max_blocks, scores.rows
        self.steps.append(steps.Select(*inputs, *written, *sizes, float(shape.eps)))
        return Selection(selection, blocks)

    def attention(self, q: Buffer, k: Buffer, v: Buffer, cache: State, selection: Selection | None = None) -> Buffer:
        shape, kv = cache.shape, cache.cache
        assert not selection or selection.step.block_size == kv.page_size
        assert q.width == shape.heads * shape.head_size and k.width == v.width == shape.kv_heads * shape.head_size
        rotated_q, y = self._take(q.rows, q.width), self._take(q.rows, q.width)
        staging = partials = None
        if q.rows < PROMPT_TOKENS:
            rows = MAX_WINDOW if q.rows <= MAX_WINDOW else PROMPT_TOKENS  # two sizes, so that blocks are used again
            partials = self._take(rows * shape.heads * ATTENTION_SPLITS, shape.head_size + 2)
        elif kv.slots:  # so many tokens select most pages, and each page many times
            staging = self._take(shape.kv_heads * kv.page_count, kv.page_bytes // 4)
        inputs = q.address, k.address, v.address, cache.rope, selection.step if selection else steps.Selection()
        written = kv, _address(staging), _address(partials), rotated_q.address, y.address
        sizes = q.rows, shape.heads, shape.kv_heads, shape.head_size
        self.steps.append(steps.Attention(*inputs, self._position, *written, *sizes, float(shape.scale)))
        return y

    def route(self, logits: Buffer, layer: int) -> Routing:
        assert (logits.rows, logits.width) == (self._tokens, self._layout.experts)
        ids = self._of_layer(self.routed.address, layer)
        return Routing(layer, ids, self._route(logits, ids), logits)

    def experts(self, x: Buffer, routing: Routing, shared: Callable[[], Buffer] | None = None) -> Buffer:
        parts, steer = tuple(map(Matrix.of, self._layout.matrices[routing.layer])), self._steer
        steered = steer.skip_rank, self._look_ahead(x, routing.layer + 1), steer.foresight
        return self._experts(x, parts, self._layout.experts, routing, shared, steered)

    def resident_experts(
        self, x: Buffer, logits: Buffer, stacks: Sequence[Matrix], shared: Callable[[], Buffer] | None = None
    ) -> Buffer:
        parts = tuple(stack._replace(rows=stack.rows // logits.width) for stack in stacks)
        ids = self._take(x.rows, self._layout.used)
        routing = Routing(-1, ids.address, self._route(logits, ids.address), logits)
        return self._experts(x, parts, logits.width, routing, shared)

    def reshape(self, x: Buffer, width: int) -> Buffer:
        assert x.rows * x.width % width == 0
        return replace(x, rows=x.rows * x.width // width, width=width)

    def keep(self, x: Buffer, shelf: Shelf) -> None:
        assert x.rows <= shelf.rows and x.width == shelf.width
        self.steps.append(steps.Spread(0, x.address, 0, shelf.address, x.rows, 1, x.width, 1.0))

    def recall(self, shelf: Shelf) -> Buffer:
        assert self._tokens <= shelf.rows
        return Buffer(shelf.address, self._tokens, shelf.width)

    def last(self, x: Buffer) -> Buffer:
        return replace(x, address=x.address + 4 * (x.rows - 1) * x.width, rows=1)

    def _of_layer(self, ids: int, layer: int) -> int:
        return ids + 4 * layer * self._tokens * self._layout.used

    def _route(self, logits: Buffer, ids: int) -> Buffer:
        weights = self._take(logits.rows, self._layout.used)
        self.steps.append(steps.Route(logits.address, ids, weights.address, logits.rows, logits.width, weights.width))
        return weights

    def _look_ahead(self, x: Buffer, layer: int) -> steps.Ahead:
        """Applies a later layer's router to this layer's input, or leaves that to the host thread."""
        if layer >= len(self._steer.routers):
            return steps.Ahead()
        router, ids = self._steer.routers[layer], self._of_layer(self._steer.predicted, layer)
        if self._steer.on_host_thread:
            return steps.Ahead(ids, router)
        self._route(self.matmul(x, router)[0], ids)
        return steps.Ahead(ids)

    def _experts(
        self,
        x: Buffer,
        parts: tuple[Matrix, ...],
        experts: int,
        routing: Routing,
        shared: Callable[[], Buffer] | None,
        steered: tuple[int, steps.Ahead, int] = (0, steps.Ahead(), 0),
    ) -> Buffer:
        assert x.width == parts[0].cols
        used = self._layout.used
        outputs = self._take(x.rows * used, x.width)
        self.steps.append(
            steps.Experts(
                parts, x.address, routing.ids, outputs.address, x.rows, experts, used, routing.layer, *steered
            )
        )
        addend, y = shared() if shared else None, self._take(x.rows, x.width)
        addresses = outputs.address, routing.weights.address, _address(addend), y.address
        self.steps.append(steps.Combine(*addresses, x.rows, used, x.width))
        self._recycle()
        return y
