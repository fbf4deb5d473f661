"""A slot holds one conversation on the device: while a request runs in it, and after that until the room is needed."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from strata.engine.checkpoints import breaks_of, guess_anchors
from strata.engine.conversations import Conversation
from strata.engine.request import Request
from strata.engine.sequence import Sequence


@dataclass(eq=False)
class Slot:
    sequence: Sequence
    live: Conversation = field(default_factory=Conversation)
    is_busy: bool = False
    reusable: int | None = None  # Only this many of the sequence's tokens may be reused, if not all.
    breaks: list[int] = field(default_factory=list)  # A chunk of the prompt must end at each of these positions.
    prompt: Conversation = field(default_factory=Conversation)  # It has the tokens that others may wait for.

    @property
    def index(self) -> int:
        return self.sequence.slot

    @property
    def is_current(self) -> bool:
        """Tells whether the recurrent state is that after the conversation's last token."""
        return not self.sequence.pending and len(self.live.tokens) == self.sequence.position

    def update(self) -> Conversation:
        """Returns the conversation with the sequence's tokens. Decoding does not keep them up to date."""
        self.live.tokens = np.array(self.sequence.tokens[: self.reusable], np.int32)
        return self.live

    def follow(self, request: Request, keeps: bool, shared: int, rewinds: bool, end_ids: Collection[int]) -> None:
        """Notes what is to be kept of a request that starts here, and has `shared` tokens of a remembered one."""
        live, start = self.live, self.sequence.position
        self.is_busy, self.reusable = True, None if keeps else start
        self.prompt = Conversation(np.array(request.prompt if keeps else (), np.int32))
        live.anchors = request.anchors or guess_anchors(request.prompt, end_ids)
        live.settled = max(request.anchors, default=len(request.prompt) - 1)
        self.breaks = breaks_of(live.anchors, start, shared) if keeps and not rewinds else []
        if start in live.checkpoints:
            live.checkpoints[start] = live.checkpoints[start]._replace(at_break=True)
