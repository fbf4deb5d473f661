"""A Job is a request inside the scheduler: its tokens so far, its place, and its share of the counters."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import PROMPT_TOKENS
from strata.engine.request import Done, Event, Progress, Request, Tokens
from strata.engine.scores import Score, score
from strata.engine.shares import Share
from strata.engine.slot import Slot


class Client(NamedTuple):
    emit: Callable[[Event | BaseException], None]  # It gets the events, up to a Done or an error.
    is_cancelled: Callable[[], bool]


class Job:
    slot: Slot  # It has one while it runs.

    def __init__(self, request: Request, client: Client, number: int) -> None:
        self.request, self.number = request, number
        self.emit, self.is_cancelled = client
        self.tokens = list(request.prompt)  # The answer is appended. No pass has seen its last token.
        self.left, self.has_stopped = request.max_tokens, False
        self.is_reading = True  # A job that was parked reads what the prompt cache has not kept, like a prompt.
        self.passed_over = 0  # Other prompts have had this many tokens read since its last chunk.
        self.prompt_share, self.decode_share = Share(), Share()
        self.progress: Progress | None = None  # This is the last one, without its scores.
        self._scores: list[Score] = []  # They are of the tokens that no event has reported yet.
        self._since = 0.0

    @property
    def share(self) -> Share:
        return self.prompt_share if self.left == self.request.max_tokens else self.decode_share

    @property
    def is_complete(self) -> bool:
        return self.has_stopped or not self.left

    def reusable(self) -> list[int]:
        """The last token always runs, since its logits are needed. So does each that has a score to give."""
        reported = self.progress.position if self.progress else 0
        owes_scores = self.request.scores_prompt and reported < len(self.request.prompt)
        return self.tokens[: reported if owes_scores else -1]

    def start(self, slot: Slot, parted: int | None, started: float) -> None:
        self.slot, self.is_reading = slot, True
        if not self.progress:
            self._since, self.progress = started, Progress(slot.sequence.position, slot.sequence.position, 0.0, parted)
            self.emit(self.progress)

    def next_chunk(self, width: int, scored_width: int) -> tuple[list[int], bool]:
        """Returns the tokens to read next, and whether they are to be scored."""
        assert self.progress
        position, prompt, reported = self.slot.sequence.position, len(self.request.prompt), self.progress.position
        is_scored = self.request.scores_prompt and reported <= position < prompt
        if is_scored:
            width = scored_width
        elif position >= prompt:  # A GPU then rounds the answer's cells as its windows did.
            width = min(width, PROMPT_TOKENS - 1)
        ends = *self.slot.breaks, reported, prompt, len(self.tokens), position + width
        return self.tokens[position : min(end for end in ends if end > position)], is_scored

    def report_progress(self, scores: list[Score]) -> None:
        assert self.progress
        if self.progress.position < (position := min(self.slot.sequence.position, len(self.request.prompt))):
            self.progress = self.progress._replace(position=position, seconds=time.perf_counter() - self._since)
            self.emit(self.progress._replace(scores=scores))

    def pick(self, logits: NDArray[np.float32]) -> int:
        request = self.request
        self.tokens.append(token := request.sampler.pick(logits, request.seed, len(self.tokens)))
        if request.top_scores is not None:
            self._scores.append(score(logits, token, request.top_scores))
        self.has_stopped = token in request.end_ids
        return token

    def report_tokens(self, tokens: list[int], file_reads: float) -> None:
        now, scores, self._scores = time.perf_counter(), self._scores, []
        self.emit(Tokens(tokens, now - self._since, file_reads, scores))
        self._since, self.left = now, self.left - len(tokens)

    def report_end(self, zeros: dict[str, float]) -> None:
        """`zeros` has every counter."""
        if not self.progress:
            self.emit(Progress(0, 0, 0.0))
        counts = zeros | self.prompt_share.counts, zeros | self.decode_share.counts
        self.emit(Done("stop" if self.has_stopped else "cancel" if self.left else "length", *counts))
