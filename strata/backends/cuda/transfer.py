"""How a prompt chunk's experts outside VRAM are shared between PCIe and the CPU pool. That changes no result."""

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import PROMPT_TOKENS

_FEW_PAIRS = 8  # Tensor cores gain little on an expert with at most this many tokens.
_MANY_PAIRS = 20  # With this many for each expert, nearly all are routed, and hardly any have few.
_FURTHER_TOKEN = 0.25  # An expert's further tokens cost the CPU about this share of its first.


def longest_shared(experts: int, top_k: int) -> int:
    """Returns the most tokens of a chunk in which the CPU helps."""
    return max(PROMPT_TOKENS - 1, _MANY_PAIRS * experts // max(top_k, 1))


def exact_pairs(tokens: int, experts: int, top_k: int) -> int:
    """Returns the most tokens that an expert may have to be computed as in decode, which the CPU can do too."""
    return tokens if tokens < PROMPT_TOKENS else _FEW_PAIRS if tokens <= longest_shared(experts, top_k) else 0


def for_the_cpu(counts: NDArray[np.intp], eligible: NDArray[np.bool_], pcie_share: float) -> NDArray[np.intp]:
    """Picks those with the fewest tokens among the routed experts, until the CPU would end later than the link."""
    order = np.flatnonzero(eligible)[::-1]  # The coldest go first, so those that cross are neighbours more often.
    order = order[np.argsort(counts[order], kind="stable")]
    cpu = np.cumsum(1 + _FURTHER_TOKEN * (counts[order] - 1)) * pcie_share
    link = (len(counts) - np.arange(len(order))) * (1 - pcie_share)
    return order[: np.count_nonzero(cpu <= link)]
