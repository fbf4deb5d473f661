"""Lets a prompt go on from where it parts from the sequence before it.

KV cells are kept by position, so those of a shared prefix are simply still there. Recurrent state cannot rewind: it
comes back from a checkpoint. All checkpoints lie along the one sequence whose cells exist.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from strata.backends.ops import Backend, Checkpoint

MAX_CHECKPOINTS = 6
_TAIL = 8  # tokens at a prompt's end, which a chat template may write otherwise once the answer follows them
_LEAST_TURN, _LEAST_STRIDE = 16, 128  # tokens that are worth a checkpoint


class _Saved(NamedTuple):
    state: Checkpoint
    at_landmark: bool


class NoCache:
    """Every prompt starts afresh."""

    def resume(self, prompt: Sequence[int], position: int, keeps: bool) -> tuple[int, list[int]]:
        """With the state at `position`: sets it back to where `prompt` can go on, and returns that position.

        Also returns the landmarks, where a chunk should end. Unless it `keeps`, nothing of this request is noted.
        """
        return 0, []

    def forget(self, position: int) -> None:
        """Everything from there on."""

    def extend(self, tokens: Sequence[int], position: int) -> None:
        """The tokens have been committed there."""

    def after_chunk(self, position: int) -> None:
        pass


class PrefixCache(NoCache):
    """For a model whose state is all KV cells."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._keeps = True

    def resume(self, prompt: Sequence[int], position: int, keeps: bool) -> tuple[int, list[int]]:
        self._keeps = keeps
        return self._shared(prompt), []

    def forget(self, position: int) -> None:
        del self._tokens[position:]

    def extend(self, tokens: Sequence[int], position: int) -> None:
        if self._keeps and position == len(self._tokens):
            self._tokens += tokens

    def _shared(self, prompt: Sequence[int]) -> int:
        """The last token always runs, since its logits are needed."""
        most = min(len(self._tokens), len(prompt) - 1)
        differences = np.flatnonzero(np.not_equal(self._tokens[:most], prompt[:most]))
        return int(differences[0]) if differences.size else most


class CheckpointCache(PrefixCache):
    """Saves the state at a prompt's landmarks, where the next is likely to part from it, and at the ends of chunks."""

    def __init__(self, backend: Backend, end_ids: Collection[int]) -> None:
        super().__init__()
        self._backend, self._end_ids = backend, end_ids
        self._saved: dict[int, _Saved] = {}  # by position, rising
        self._landmarks: list[int] = []

    def resume(self, prompt: Sequence[int], position: int, keeps: bool) -> tuple[int, list[int]]:
        shared, _ = super().resume(prompt, position, keeps)
        start = position
        if position != shared:
            start = max((at for at in self._saved if at <= shared), default=0)
            if start:
                self._backend.restore(self._saved[start].state)
        self._landmarks = [at for at in self._landmarks_of(prompt, shared) if at > start] if keeps else []
        if start in self._saved:
            self._saved[start] = self._saved[start]._replace(at_landmark=True)
        return start, self._landmarks

    def forget(self, position: int) -> None:
        if position < len(self._tokens):
            self._saved = {at: saved for at, saved in self._saved.items() if at <= position}
        super().forget(position)

    def after_chunk(self, position: int) -> None:
        at_landmark = position in self._landmarks
        worth_it = at_landmark or max(self._saved, default=0) + _LEAST_STRIDE <= position < self._last_landmark
        if worth_it and position == len(self._tokens):
            if len(self._saved) == MAX_CHECKPOINTS:
                del self._saved[self._least_useful()]
            self._saved[position] = _Saved(self._backend.checkpoint(), at_landmark)

    @property
    def _last_landmark(self) -> int:
        return max(self._landmarks, default=0)

    def _landmarks_of(self, prompt: Sequence[int], shared: int) -> list[int]:
        """The end of the first turn, as of a system prompt; where it parted from the last prompt; nearly its end."""
        first_turn = next((at for at, token in enumerate(prompt, 1) if token in self._end_ids), 0)
        tail = len(prompt) - min(_TAIL, (len(prompt) + 1) // 2)
        return sorted({tail, *(at for at in (first_turn, shared) if _LEAST_TURN <= at < tail)})

    def _least_useful(self) -> int:
        """Ends of chunks go before landmarks, and the first landmark last. Of equals, the one that saves least."""
        first = next((at for at, saved in self._saved.items() if saved.at_landmark), None)
        worth = {
            at: (self._saved[at].at_landmark, at == first, at - before) for before, at in pairwise([0, *self._saved])
        }
        return min(worth, key=worth.__getitem__)
