"""What the engine needs from a model family."""

from typing import Protocol

from strata.backends.ops import Activation, Backend, Ops
from strata.pack.experts import ExpertLayout


class Network(Protocol):
    """A model's dense weights and state, on one backend."""

    def trunk(self, ops: Ops) -> Activation:
        """From the pass's tokens to their last hidden states."""

    def head(self, ops: Ops, x: Activation) -> Activation:
        """From hidden states to logits."""


class Model(Protocol):
    vocabulary: int
    experts: ExpertLayout

    def kv_bytes(self, positions: int) -> int: ...

    def work_bytes(self, tokens: int) -> int:
        """An upper bound on the work buffers of passes of up to `tokens` tokens."""

    def load(self, backend: Backend, positions: int) -> Network: ...
