"""Counts the routed entries of decode windows: which tier served them, and how many lookahead foresaw."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import address_of
from strata.tiers.native import fields, library
from strata.tiers.store import Store

_COUNTS = "windows vram_entries ram_entries file_entries skipped lookahead_predictions misses foreseen"


class _Fields(ctypes.Structure):  # as Tally in kernels/tiers/tally.c
    _fields_ = fields("tiers marks", "layers experts used skip_rank", _COUNTS)


class Tally:
    def __init__(self, store: Store, skip_rank: int) -> None:
        self._arrays = store.tiers, np.zeros(store.layout.experts, np.uint8)
        self._fields = _Fields(*map(address_of, self._arrays), *store.tiers.shape, store.layout.used, skip_rank)
        self._add, self._address, self._layers = library().tally_add, ctypes.addressof(self._fields), len(store.tiers)
        self._sole_tier = None if skip_rank else store.sole_tier
        self._plain_windows = self._plain_entries = 0  # that it served, which takes no look at the ids

    def add(self, routed: NDArray[np.int32], predicted: NDArray[np.int32] | None) -> None:
        """Both are as in a backend's `Output`."""
        if predicted is None and self._sole_tier is not None:
            self._plain_windows += 1
            self._plain_entries += routed.size
            return
        ids, guesses = routed.tobytes(), None if predicted is None else predicted.tobytes()
        are_experts = self._add(self._address, ids, guesses, len(ids) // (4 * self._layers))
        assert are_experts

    def counters(self) -> dict[str, int]:
        counts = {name: getattr(self._fields, name) for name in _COUNTS.split()}
        if self._sole_tier is not None:
            counts["windows"] += self._plain_windows
            counts[f"{self._sole_tier.name.lower()}_entries"] += self._plain_entries
        return counts
