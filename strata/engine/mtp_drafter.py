"""Drafts tokens with a model's MTP head, and keeps the head's cells in step with each sequence."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import MAX_WINDOW
from strata.backends.ops import Backend, Forward, Output, Segment, StatePool
from strata.engine.logits import Logits, best_of, rows_of
from strata.models.weights import HeadWeights
from strata.tiers.stopwatch import Stopwatch


class MtpDrafter:
    """`commit` and each draft are passes of the backend, so they overwrite the trunk's `Output`."""

    def __init__(self, head: HeadWeights, backend: Backend, states: StatePool, positions: int, chunk: int) -> None:
        self._head, self._backend, self._states, self._positions = head, backend, states, positions
        self.in_passes = Stopwatch()
        self._fills = {rows: self._record(head.fill, rows) for rows in sorted({*range(1, MAX_WINDOW + 1), chunk})}
        self._close, self._first_draft, self._next_draft = (
            self._record(forward, 1) for forward in (head.close_cell, head.first_draft, head.next_draft)
        )
        # A draft has closed each of these slots' last cell, with that token and position.
        self._closed_with: dict[int, tuple[int, int]] = {}

    def commit(self, tokens: Sequence[int], position: int, slot: int = 0, first_row: int = 0) -> None:
        """Takes a sequence's tokens that stay of the trunk's last pass, and the position and row of the first."""
        if not tokens:
            return
        self._states.turn_to(slot, range(first_row, first_row + len(tokens)))
        if self._closed_with.pop(slot, None) != (tokens[0], position) and position:
            self._close(Segment(tokens[:1], position - 1, slot))
        # A prompt's last chunk may have any width, but its program needs no new kernel or memory.
        fill = self._fills.get(len(tokens)) or self._record(self._head.fill, len(tokens))
        fill(Segment([*tokens[1:], tokens[-1]], position, slot))  # Any token will do for the open cell.

    def drafts(self, token: int, position: int, slot: int = 0) -> Iterator[tuple[int, float]]:
        """Yields the likeliest tokens after `token`, which is to go at `position`, each with its probability.

        Each costs a pass when it is asked for. There are at most as many as fit a window, and the context.
        """
        for draft, logits in self.scored_drafts(token, position, slot):
            best = best_of(logits)
            yield draft, 0.0 if best is None else 1 / Logits(logits, best).total_weight()

    def scored_drafts(self, token: int, position: int, slot: int = 0) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yields the same drafts, with the logits that each was chosen from."""
        self._states.turn_to(slot)
        for depth in range(min(MAX_WINDOW, self._positions - position) - 1):
            output = (self._next_draft if depth else self._first_draft)(Segment([token], position - 1 + depth, slot))
            [logits] = rows_of(output)
            if not depth:
                self._closed_with[slot] = token, position
            row = best_of(logits) or 0  # Any draft will do if the logits are not finite.
            token = row if self._head.token_ids is None else int(self._head.token_ids[row])
            yield token, logits

    def _record(self, forward: Forward, rows: int) -> Callable[[Segment], Output]:
        program = self._backend.record(forward, self._states, rows, decode=rows <= MAX_WINDOW)

        def run(segment: Segment) -> Output:
            with self.in_passes:
                return program(segment)

        return run
