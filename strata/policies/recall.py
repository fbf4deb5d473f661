"""Foresees a drafted window's experts. A token that recurs mostly goes to the same ones as last time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ENTRIES = 4093  # Tokens with the same remainder share an entry, which bounds the memory.


class Recall:
    def __init__(self, layers: int, ranks: int) -> None:
        """It keeps each token's first `ranks` experts of a layer."""
        self._tokens, self._routed = np.full(_ENTRIES, -1), np.zeros((layers, _ENTRIES, ranks), np.int16)

    def observe(self, tokens: Sequence[int], routed: NDArray[np.int32]) -> None:
        """Takes a pass's tokens, and their [layers, tokens, top_k] experts."""
        latest = {token % _ENTRIES: row for row, token in enumerate(tokens)}
        entries, rows = list(latest), list(latest.values())
        self._tokens[entries] = [tokens[row] for row in rows]
        self._routed[:, entries] = routed[:, rows, : self._routed.shape[2]]

    def routed(self, tokens: Sequence[int]) -> NDArray[np.int16]:
        """Returns the [layers, tokens, ranks] experts of those tokens that it remembers."""
        return self._routed[:, [token % _ENTRIES for token in tokens if self._tokens[token % _ENTRIES] == token]]
