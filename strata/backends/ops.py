"""The op protocol: what a model may ask of a backend, and what a backend needs from the tiers.

Activations and weights are handles that only their backend looks into. An activation is [tokens, width] float32.
No op changes its inputs, other than its state, which it finds by its shape.

A sequence's pass starts at position 0, or where its last one ended. After a decode pass it may also start inside
that pass: the tokens from there on are rejected, and leave no trace in any state. With only attention and indexer
state, it may start up to MAX_WINDOW positions before the furthest end of any pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata.backends.forms import SILU, SOFTMAX, SWIGLU, ExpertForm, Formula, Router, RouterRule, StreamRule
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
from strata.backends.structs import Cache, CachePolicy
from strata.pack.experts import ExpertLayout
from strata.pack.rows import RowTable
from strata.pack.tensor import Tensor

# Raise this with any change to the bits of a backend's logits. Recorded answers compare only within one version.
ARITHMETIC = 4

Activation: TypeAlias = Any
Weight: TypeAlias = Any
Checkpoint: TypeAlias = Any
Cells: TypeAlias = Any
Routing: TypeAlias = Any
Selection: TypeAlias = Any


class Segment(NamedTuple):
    """One sequence's rows of a pass: its tokens from `position` on, with the state in `slot`."""

    tokens: Sequence[int]
    position: int
    slot: int = 0
    earlier: Sequence[int] = ()  # These are its tokens from position 0, at least up to `position`.


class Compressed(NamedTuple):
    """Further cells for latent attention. The row of `k` of a block's last token is that block's."""

    k: Activation
    cache: LatentShape
    selection: Selection = None


RowIds: TypeAlias = Callable[[Segment], NDArray[np.int64]]  # It gives [tokens, count] ids.


class Ops(Protocol):
    """One pass over the tokens of a window or a prompt chunk."""

    def embed(self, table: Weight, scale: float) -> Activation:
        """Returns the pass's tokens as rows of `table`, times `scale`."""

    def lookup(self, table: RowTable, count: int, row_ids: RowIds) -> Activation:
        """Returns `count` joined rows for each token, from a table that stays in the file. The host reads them."""

    def norm(self, x: Activation, weight: Weight, eps: float, size: int | None = None) -> Activation:
        """Returns the RMS norm of each slice of `size` values, or of the whole row. A shorter `weight` repeats."""

    def add(self, x: Activation, update: Activation, scale: float) -> Activation:
        """Returns x + scale * update."""

    def activate(self, x: Activation, formula: Formula, factor: Activation = None) -> Activation:
        """Returns the formula of each value and its factor, which is 1 if there is none."""

    def matmul(self, x: Activation, *weights: Weight) -> list[Activation]:
        """Returns x times the transpose of each matrix, which may be `Biased`."""

    def grouped_matmul(self, x: Activation, stack: Weight, groups: int) -> Activation:
        """Multiplies each of a row's `groups` slices by a matrix of its own. `stack` has the rows of them all."""

    def concat(self, *parts: Activation, slices: int = 1) -> Activation:
        """Returns the parts side by side. With several `slices` in a row, each slice of the result has one of each."""

    def repeat(self, x: Activation, streams: int) -> Activation:
        """Returns rows of several streams, each a copy of x."""

    def gated_broadcast(
        self, update: Activation, logits: Activation, gain: float = 1.0, base: Activation = None
    ) -> Activation:
        """Returns a stream for each logit: base + gain * sigmoid(logit) * update."""

    def gated_sum(self, x: Activation, logits: Activation, streams: int) -> Activation:
        """Returns the sum of sigmoid(logits) * x over its streams."""

    def stream_dot(self, a: Activation, b: Activation, streams: int) -> Activation:
        """Returns for each stream the signed square root of dot(a, b) / sqrt(its width)."""

    def read_streams(
        self, x: Activation, logits: Activation = None, rule: StreamRule | None = None
    ) -> tuple[Activation, Activation]:
        """Returns the weighted sum of x's STREAMS streams, or without logits their mean.

        If the logits have all three parts, it also returns the weights for `write_streams`.
        """

    def write_streams(self, x: Activation, update: Activation, weights: Activation) -> Activation:
        """Returns streams that are each a weighted sum of x's streams and the update."""

    def compress(
        self, x: Activation, gates: Activation, biases: Weight, state: CompressorShape, shift: Weight = None
    ) -> Activation:
        """Returns for a block's last token the block's mean of x, plus `shift`, and for other tokens 0.

        Each channel is weighted by its softmax of the gates plus `biases`, which has a row for each place in a block.
        """

    def convolve(self, x: Activation, weights: Weight, state: ConvolutionShape) -> Activation:
        """Returns silu of a causal depthwise convolution. `weights` is [taps, channels]."""

    def deltanet(
        self, qkv: Activation, beta: Activation, alpha: Activation, rates: Weight, bias: Weight, state: DeltaNetShape
    ) -> Activation:
        """Applies the gated delta rule, with decay exp(rates * softplus(alpha + bias)) and step sigmoid(beta)."""

    def select(self, q: Activation, k: Activation, key_norm: Weight, state: IndexerShape) -> Selection:
        """Runs sparse attention's indexer. Returns the blocks of positions that each token attends to."""

    def select_pooled(self, q: Activation, weights: Activation, k: Activation, state: IndexerShape) -> Selection:
        """Is `select` with a weight for each head, and keys from `compress`. RoPE turns the end of a head."""

    def selected(self, state: IndexerShape) -> Selection:
        """Returns what `select_pooled` has returned for that indexer, earlier in the pass."""

    def attention(
        self,
        q: Activation,
        k: Activation,
        v: Activation,
        cache: AttentionShape,
        selection: Selection = None,
        sinks: Weight = None,
    ) -> Activation:
        """Applies RoPE, writes k and v to the cache at the pass's positions, and attends causally.

        A head's sink is one more logit in its softmax, which has no value.
        """

    def latent_attention(
        self,
        q: Activation,
        k: Activation,
        cache: LatentShape,
        selection: Selection = None,
        sinks: Weight = None,
        compressed: Compressed | None = None,
    ) -> Activation:
        """Is `attention` to one KV head, whose value is the start of its key. RoPE turns the end of a head.

        What it turned of the value is turned back in the output. Each complete block's `compressed` cell, turned to
        the block's start, joins the same softmax.
        """

    def route(self, logits: Activation, layer: int, rule: RouterRule = SOFTMAX) -> Routing:
        """Returns each token's experts and their weights, heaviest first. `layer` counts only those with experts."""

    def experts(
        self, x: Activation, routing: Routing, shared: Callable[[], Activation] | None = None, form: ExpertForm = SWIGLU
    ) -> Activation:
        """Returns the weighted sum of the routed experts' outputs, wherever those experts are, plus `shared()`.

        `x` may be the `tail` of the routed tokens. A GPU runs the ops of `shared` while it waits for the CPU.
        They may also return None, and keep their result for a later op.
        """

    def resident_experts(
        self,
        x: Activation,
        logits: Activation,
        stacks: Sequence[Weight],
        shared: Callable[[], Activation] | None = None,
        rule: RouterRule = SOFTMAX,
        formula: Formula = SILU,
    ) -> Activation:
        """Does `route` and `experts` outside the tiers. `stacks` is gate, up and down, each with all experts' rows."""

    def reshape(self, x: Activation, width: int) -> Activation:
        """Returns the same values in rows of another width."""

    def save(self, x: Activation, saved: SavedShape) -> None:
        """Stores the rows for a later pass."""

    def load(self, saved: SavedShape) -> Activation:
        """Returns the first saved rows, one for each token. They hold until the next `save` there."""

    def last(self, x: Activation) -> Activation:
        """Returns the last token's row."""

    def tail(self, x: Activation) -> Activation:
        """Returns the last token's row, or all rows if later ops would round that row differently alone."""


class Output(NamedTuple):
    """A pass's results, as views that are valid until the backend's next pass."""

    values: NDArray[np.float32]  # This is the activation that the forward function returned.
    routed: NDArray[np.int32]  # [layers, tokens, top_k] expert ids, best first.
    served: NDArray[np.int32]  # [layers, tokens, top_k] of Served. A prompt need not write all of it.
    predicted: NDArray[np.int32] | None = None  # These are lookahead's ids, or -1 in a layer without a prediction.
    # [tokens, 2, blocks], if the backend makes it. For each SUMMARY_BLOCK values it has the largest (NaN unless all
    # are finite) and the sum of exp(value - largest), so that the host need not read every logit.
    summary: NDArray[np.float32] | None = None


Forward: TypeAlias = Callable[[Ops], Activation]


class Program(Protocol):
    def __call__(self, *segments: Segment) -> Output: ...


class DecodeOptions(NamedTuple):
    """What the policies ask of decode passes."""

    skip_rank: int = 0  # Tail skip drops an expert outside VRAM that no token ranks better than this. 0 is off.
    routers: Sequence[Router] = ()  # If lookahead is on, each takes the input of the layer's experts before its own.
    on_host_thread: bool = False  # Lookahead predicts there, with routers in the host's storage.


class Storage(Protocol):
    def matrix(self, tensor: Tensor) -> Weight:
        """Loads a dense matrix in its stored format, once."""

    def vector(self, values: NDArray[np.float32], for_experts: bool = False) -> Weight:
        """Loads a small tensor. One `for_experts` must be at hand wherever an expert is computed."""


@dataclass(frozen=True)
class SlotOptions:
    count: int = 1
    borrows: bool = False  # If set, the slots past the first keep their state in blocks of the KV pool.


ONE_SLOT = SlotOptions()


class StatePool(Protocol):
    """The state of several sequences, each in a slot. At first, every slot's table lists all blocks in order."""

    slots: int
    blocks: int  # All slots share this many blocks of KV_BLOCK positions.
    borrowed_blocks: int  # Slot 1 overwrites this many of the last blocks, slot 2 as many before them, and so on.
    checkpoint_bytes: int
    span_bytes: int

    def assign_blocks(self, slot: int, blocks: Sequence[int], first: int = 0) -> None:
        """Writes these blocks to the slot's table, from its entry `first` on."""

    def copy_block(self, target: int, source: int) -> None: ...

    def prepare_checkpoint(self) -> None:
        """Starts to make room for the next checkpoint, which is then quicker."""

    def checkpoint(self, slot: int) -> Checkpoint:
        """Copies all state that is not kept by position, with the first row of each saved activation that is kept."""

    def restore(self, slot: int, checkpoint: Checkpoint) -> None:
        """The next pass may then start wherever it could have, if no cell before that has been overwritten."""

    def read_span(self, slot: int, index: int, end: int) -> Cells:
        """Copies the state that is kept by position, for the KV_SPAN positions from `index * KV_SPAN` on.

        It leaves out the blocks from position `end` on, which the slot need not have. So does `write_span`.
        """

    def write_span(self, slot: int, index: int, end: int, cells: Cells) -> None: ...

    def turn_to(self, slot: int, rows: range = range(0)) -> None:
        """Lets passes load what was saved for that slot, which had these `rows` of the last pass.

        Its rows take the place of the first ones, so a pass's sequences must have their turns in order.
        """


class Backend(Storage, Protocol):
    @property
    def on_host(self) -> Storage: ...

    def states(
        self, shapes: Sequence[StateShape], positions: int, kv: KvOptions, slots: SlotOptions = ONE_SLOT
    ) -> StatePool:
        """One sequence may have that many `positions`, and so may all together."""

    def set_decode_options(self, options: DecodeOptions) -> None:
        """Call it once, after the fill and before any pass is recorded."""

    def record(self, forward: Forward, states: Any, rows: int, decode: bool = False, sequences: int = 1) -> Program:
        """Returns `forward` for passes of that many rows, at any positions and with any placement."""

    def counters(self) -> dict[str, float]:
        """Returns running totals. Those named `*_ms` are milliseconds."""

    def close(self) -> None: ...


class ExpertReader(Protocol):
    handle: int  # It points to the FileTier of kernels/cpu/file_tier.h.

    def read(self, expert: int, slot: int) -> None:
        """Reads an expert into a slot of the caller's, on any thread. The read is not counted."""

    def stage(self, expert: int) -> list[int]:
        """Reads an expert as a pass does. Returns the addresses of its gate, up and down."""

    def check(self, status: int) -> None:
        """Raises if `status`, from native code that reads through `handle`, is an errno."""


class ExpertStore(Protocol):
    """The tiers, as a backend sees them. The host changes them only between passes, and a pass only the cache."""

    layout: ExpertLayout
    vram: NDArray[np.uint64]  # [layers, experts] slot addresses, with 0 where the expert has no slot there.
    ram: NDArray[np.uint64]
    version: int  # It rises whenever the host changes those two.
    caches: list[Cache]  # Each layer has one.
    cache_policy: CachePolicy
    cache_memory: range  # All their slots are at these addresses.

    @property
    def file(self) -> ExpertReader: ...

    def vacate(self, end: int) -> None:
        """Empties the caches' slots that begin before that address."""
