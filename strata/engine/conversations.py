"""Idle conversations wait in a bounded store in RAM. Those with a common start share the copies of its state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import KV_SPAN
from strata.backends.ops import Cells, StatePool
from strata.engine.checkpoints import Checkpoints, Saved, thinned
from strata.planner.budgets import PARKED_CHECKPOINTS, checkpoints_kept

_MAX_PARKED = 64  # Every request is compared with each.


class LostError(Exception):
    """A part of a conversation on disk is gone, or damaged."""


@dataclass(eq=False)
class Conversation:
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    spans: list[Cells] = field(default_factory=list)  # They are copies of the KV cells, from the start on.
    checkpoints: Checkpoints = field(default_factory=dict)
    anchors: Sequence[int] = ()
    settled: int = 0  # A prompt that repeats this many tokens is a later turn, and takes its place.
    last_used: int = 0

    def span(self, index: int) -> Cells:
        return self.spans[index]

    def read_checkpoint(self, position: int) -> Checkpoints:
        """Returns the one at that position, if it is on disk and so not among `checkpoints`."""
        return {}

    def shared_with(self, prompt: NDArray[np.int32]) -> int:
        length = min(len(self.tokens), len(prompt))
        differences = np.flatnonzero(self.tokens[:length] != prompt[:length])
        return int(differences[0]) if differences.size else length

    def is_continued_by(self, shared: int) -> bool:
        return shared >= min(self.settled, len(self.tokens))


class ConversationStore:
    def __init__(self, states: StatePool, budget: int) -> None:
        self._states, self._budget = states, budget
        self.parked: list[Conversation] = []

    def park(self, live: Conversation, slot: int, saves_end: bool, held: list[Cells], now: int) -> None:
        """Copies what is new in the slot, if that is worth the room. The `held` spans stay in use in any case."""
        most = checkpoints_kept(PARKED_CHECKPOINTS, self._states.checkpoint_bytes)
        checkpoints = thinned(live.checkpoints, most - saves_end, live.anchors)
        parked = Conversation(live.tokens, live.spans, checkpoints, live.anchors, live.settled, live.last_used)
        missing = range(len(live.spans), -(-len(live.tokens) // KV_SPAN))
        room = self._budget - len(missing) * self._states.span_bytes - saves_end * self._states.checkpoint_bytes
        # A long conversation outlasts the short requests, such as those for titles, that come between its turns.
        kept = sorted([*self.parked, parked], key=lambda each: len(each.tokens) / (now - each.last_used), reverse=True)
        kept = self._fitting(kept, held, room)
        if parked in kept:
            self.parked = [each for each in kept if each is not parked]
            live.spans += [self._states.read_span(slot, index, len(live.tokens)) for index in missing]
            if saves_end:
                checkpoints[len(live.tokens)] = Saved(self._states.checkpoint(slot), at_break=False)
            self.parked.append(parked)

    def size(self, conversations: list[Conversation], held: list[Cells]) -> int:
        spans = {id(span) for each in conversations for span in each.spans} | set(map(id, held))
        checkpoints = {id(saved.state) for each in conversations for saved in each.checkpoints.values()}
        return len(spans) * self._states.span_bytes + len(checkpoints) * self._states.checkpoint_bytes

    def _fitting(self, best_first: list[Conversation], held: list[Cells], room: int) -> list[Conversation]:
        kept = best_first[:_MAX_PARKED]
        while kept and self.size(kept, held) > room:
            kept.pop()
        return kept
