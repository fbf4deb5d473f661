"""The op protocol: what a model may ask of a backend, and what a backend needs from the tiers.

Activations, weights and caches are handles that only their backend looks into. An activation is
[tokens, width] float32. No op changes its inputs, except that `attention` writes its cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor

Activation: TypeAlias = Any
Weight: TypeAlias = Any
Cache: TypeAlias = Any
Routing: TypeAlias = Any

MAX_WINDOW = 8  # tokens in a decode window; a wider pass is a prompt chunk

# The geometry that the kernels take, as in kernels/steps.h.
ROW_MULTIPLE, HEAD_MULTIPLE, MAX_HEAD_SIZE, MAX_EXPERTS, MAX_USED = 16, 8, 256, 1024, 32


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope_base: float

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position for each pair of neighbours."""
        return (self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)).astype(np.float32)

    def cache_bytes(self, positions: int) -> int:
        """Of one layer's keys and values, in fp16."""
        return 2 * 2 * self.kv_heads * self.head_size * positions


class Ops(Protocol):
    """One pass over the tokens of a window or a prompt chunk."""

    def embed(self, table: Weight, scale: float) -> Activation:
        """The pass's tokens as rows of `table`, times `scale`."""

    def norm(self, x: Activation, weight: Weight, eps: float) -> Activation:
        """RMS norm."""

    def add(self, x: Activation, update: Activation, scale: float) -> Activation:
        """x + scale * update."""

    def matmul(self, x: Activation, *weights: Weight) -> list[Activation]:
        """x times the transpose of each matrix."""

    def attention(self, q: Activation, k: Activation, v: Activation, cache: Cache) -> Activation:
        """Applies RoPE, writes k and v to the cache at the pass's positions, and attends causally."""

    def route(self, logits: Activation, layer: int) -> Routing:
        """Each token's best experts, and the softmax over their logits."""

    def experts(self, x: Activation, routing: Routing) -> Activation:
        """The weighted sum of the routed experts' outputs, wherever those experts are."""

    def last(self, x: Activation) -> Activation:
        """The last token's row."""


class Output(NamedTuple):
    """Views that hold until the backend's next pass."""

    values: NDArray[np.float32]  # the activation that the forward function returned
    routed: NDArray[np.int32]  # [layers, tokens, used] expert ids, best first


Forward: TypeAlias = Callable[[Ops], Activation]
Program: TypeAlias = Callable[[Sequence[int], int], Output]  # (tokens, position of the first)


class Backend(Protocol):
    def matrix(self, tensor: Tensor) -> Weight:
        """Loads a dense matrix in its stored format."""

    def vector(self, values: NDArray[np.float32]) -> Weight: ...

    def kv_cache(self, shape: AttentionShape, positions: int) -> Cache: ...

    def record(self, forward: Forward, width: int) -> Program:
        """`forward` for passes of `width` tokens, at any position and with any placement."""

    def timers(self) -> dict[str, float]:
        """Milliseconds so far, by what they were spent on."""

    def close(self) -> None: ...


class ExpertReader(Protocol):
    handle: int  # the FileTier of kernels/cpu/file_tier.h

    def stage(self, expert: int) -> int:
        """Reads an expert into a spare slot, and returns the slot's address."""

    def check(self, status: int) -> None:
        """Raises if `status`, from native code that reads through `handle`, is an errno."""


class ExpertStore(Protocol):
    """The tiers, as a backend sees them. They change only between passes."""

    layout: ExpertLayout
    vram: NDArray[np.uint64]  # [layers, experts] slot addresses; 0 where the expert is not in that tier
    ram: NDArray[np.uint64]
    version: int  # rises with every change to those two

    @property
    def file(self) -> ExpertReader: ...
