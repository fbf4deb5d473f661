"""Pinning policies: how the RAM tier becomes memory that the GPU can reach."""

from dataclasses import dataclass
from typing import Literal, Protocol

PIN_GUARDS = ("bulk", "auto", "paced")  # STRATA_PIN_GUARD=0, 1, 2
RESERVE = 2 << 30  # of available RAM that pinning leaves to the system, which cannot reclaim a pinned page


class Pinning(Protocol):
    def after_piece(self, available: int, last: bool) -> Literal["pin", "wait", "stop"]:
        """Asked as RAM fills, piece by piece: pin what is not yet pinned, ask again, or leave the rest pageable."""


class Bulk:
    """All at once."""

    def after_piece(self, available: int, last: bool) -> Literal["pin", "wait"]:
        return "pin" if last else "wait"


@dataclass(frozen=True)
class Paced:
    """Piece by piece, for as long as the reserve is intact."""

    reserve: int = RESERVE

    def after_piece(self, available: int, last: bool) -> Literal["pin", "stop"]:
        return "pin" if available >= self.reserve else "stop"


PIN_MODES: dict[str, Pinning] = {"bulk": Bulk(), "paced": Paced()}


def automatic_pin_mode(needed: int, unused: int) -> str:
    """`unused` RAM holds not even cached pages. One large pin that must reclaim those may wake the OOM killer."""
    return "bulk" if unused >= needed + RESERVE else "paced"
