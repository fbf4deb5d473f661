"""How the experts outside VRAM get computed in a pass. It depends on the settings and the width, never on a clock."""

from enum import Enum, auto

from strata.backends.shapes import MAX_WINDOW
from strata.pack.experts import ExpertLayout

MOST_SPLIT_TOKENS = 255
_STREAMING_SHARE = 0.5  # from here on, the CPU's help is worth less than the overlap of copies and kernels
_ENTRIES_TO_SEND_AHEAD = 20  # per expert, from which nearly all the hotter ones are routed


class Crossing(Enum):
    SPLIT = auto()  # between PCIe and the CPU pool, behind the doorbell
    ROUTED = auto()  # streamed, once a layer's routing is known
    AHEAD = auto()  # the same, but the likeliest cross while the GPU is still on its way to their layer


def crossing(layout: ExpertLayout, tokens: int, pcie_share: float) -> Crossing:
    cpu_helps = tokens <= MOST_SPLIT_TOKENS and share_at(layout, tokens, pcie_share) < _STREAMING_SHARE
    if tokens <= MAX_WINDOW or cpu_helps:
        return Crossing.SPLIT
    return Crossing.ROUTED if tokens * layout.used < _ENTRIES_TO_SEND_AHEAD * layout.experts else Crossing.AHEAD


def share_at(layout: ExpertLayout, tokens: int, pcie_share: float) -> float:
    """PCIe's share of a split. `pcie_share` is a window's: in a prompt, the CPU pays for each token of an expert."""
    if tokens <= MAX_WINDOW:
        return pcie_share
    routed = layout.experts * (1 - (1 - layout.used / layout.experts) ** tokens)
    weight = pcie_share * tokens * layout.used / routed
    return weight / (weight + 1 - pcie_share)
