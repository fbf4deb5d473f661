"""Drafts tokens with a model's MTP head, and keeps the head's cells in step with the sequence.

Cell i takes the trunk's state at position i and the token at i + 1. So the sequence's last cell stays open until
the next token is known, and its state waits on a shelf of one row, which the backend's checkpoints include.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata.backends.ops import Activation, Backend, Forward, Ops, Program, Shelf, Storage
from strata.backends.shapes import MAX_WINDOW
from strata.models.mtp import MtpHead
from strata.tiers.stopwatch import Stopwatch

_NEGLIGIBLE = 16.0  # logits further below the best are left out of the softmax, which spares most of its exponentials


class HeadPasses:
    """The head's weights, cache and shelves on a backend, and the forward functions over them."""

    def __init__(self, head: MtpHead, storage: Storage, positions: int, chunk: int) -> None:
        self._head = head.load(storage, positions)
        self._trunk = storage.shelf(max(min(chunk, positions), MAX_WINDOW), head.state_width)
        self._open, self._chain = (storage.shelf(1, head.state_width) for _ in range(2))
        self.first_draft: Forward = partial(self._draft, self._open)
        self.next_draft: Forward = partial(self._draft, self._chain)

    def keep(self, ops: Ops, hidden: Activation) -> None:
        ops.keep(self._head.layer.state_of(ops, hidden), self._trunk)

    def fill(self, ops: Ops) -> Activation:
        """The cells of the trunk's last pass. The last of them becomes the open one."""
        states = ops.recall(self._trunk)
        self._head.layer.fill(ops, states)
        ops.keep(ops.last(states), self._open)
        return ops.last(states)

    def close(self, ops: Ops) -> Activation:
        """The open cell, without a draft."""
        state = ops.recall(self._open)
        self._head.layer.fill(ops, state)
        return state

    def _draft(self, shelf: Shelf, ops: Ops) -> Activation:
        state, x = self._head.layer(ops, ops.recall(shelf))
        ops.keep(state, self._chain)
        [logits] = ops.matmul(x, self._head.output)
        return logits


class MtpDrafter:
    """`commit` and each draft are passes of the backend, so they end the life of the trunk's `Output`."""

    def __init__(self, head: MtpHead, backend: Backend, positions: int, chunk: int) -> None:
        self._backend, self._positions, self._token_ids = backend, positions, head.token_ids
        self.in_passes = Stopwatch()
        self._passes = passes = HeadPasses(head, backend, positions, chunk)
        widths = sorted({*range(1, MAX_WINDOW + 1), min(chunk, positions)})
        self._fills = {width: self._record(passes.fill, width) for width in widths}
        self._close, self._first_draft, self._next_draft = (
            self._record(forward, 1) for forward in (passes.close, passes.first_draft, passes.next_draft)
        )
        self._closed_with: tuple[int, int] | None = None  # the token and position, if a draft has closed the open cell

    def keep(self, ops: Ops, hidden: Activation) -> None:
        """For every pass of the trunk, with all rows of `Network.trunk`."""
        self._passes.keep(ops, hidden)

    def commit(self, tokens: Sequence[int], position: int) -> None:
        """After every pass of the trunk: the tokens that stay of it, and the position of the first."""
        if not tokens:
            return
        if position and self._closed_with != (tokens[0], position):
            self._close(tokens[:1], position - 1)
        self._closed_with = None
        # A prompt's last chunk has any width. As the trunk's, its program then needs no new kernel or memory.
        fill = self._fills.get(len(tokens)) or self._record(self._passes.fill, len(tokens))
        fill([*tokens[1:], tokens[-1]], position)  # any token will do for the open cell

    def drafts(self, token: int, position: int) -> Iterator[tuple[int, float]]:
        """The likeliest tokens after `token`, which follows the `position` committed ones, and each one's probability.

        Each costs a pass when it is asked for. There are at most as many as fit a window, and the context.
        """
        for draft, logits in self.scored_drafts(token, position):
            best = logits.max()
            total = float(np.exp(logits.compress(logits > best - _NEGLIGIBLE) - best).sum())
            yield draft, 1 / total if total else 0.0  # logits that are not finite leave no total

    def scored_drafts(self, token: int, position: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """The same drafts, with the logits that each was chosen from."""
        for depth in range(min(MAX_WINDOW, self._positions - position) - 1):
            [logits] = (self._next_draft if depth else self._first_draft)([token], position - 1 + depth).values
            if not depth:
                self._closed_with = token, position
            row = int(logits.argmax())
            token = row if self._token_ids is None else int(self._token_ids[row])
            yield token, logits

    def _record(self, forward: Forward, width: int) -> Program:
        return self.in_passes.timing(self._backend.record(forward, width))
