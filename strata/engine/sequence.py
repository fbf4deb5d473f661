"""A Sequence holds one conversation's tokens, and names the slot of its state."""

from dataclasses import dataclass, field

from strata.backends.ops import Segment


@dataclass
class Sequence:
    slot: int = 0  # Its state is in this slot of the StatePool.
    tokens: list[int] = field(default_factory=list)  # These are committed.
    pending: list[int] = field(default_factory=list)  # A pass has seen these, so the state is dirty until a commit.
    first_row: int = 0  # They began at this row of the pass.

    @property
    def position(self) -> int:
        return len(self.tokens)

    def segment(self, tokens: list[int], first_row: int = 0) -> Segment:
        """Returns the rows of a pass over those tokens, which become pending."""
        self.pending, self.first_row = tokens, first_row
        return Segment(tokens, self.position, self.slot, self.tokens)

    def rewind(self, position: int) -> None:
        del self.tokens[position:]
        self.pending = []
