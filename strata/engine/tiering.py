"""Between windows: shows the placement policy what happened, has its swaps made, and counts."""

import numpy as np
from numpy.typing import NDArray

from strata.policies.placement import Attentive, Placement, Start
from strata.policies.routing import TailSkip
from strata.tiers.mover import Mover
from strata.tiers.residency import FILE, VRAM, Tier
from strata.tiers.stopwatch import Stopwatch
from strata.tiers.store import Store
from strata.tiers.trace import Recording


class Tiering:
    def __init__(
        self, store: Store, mover: Mover, placement: Placement, skip: TailSkip, ranking: NDArray[np.intp]
    ) -> None:
        self._store, self._mover, self._placement, self._skip = store, mover, placement, skip
        self._tiers = store.tiers.view()
        self._tiers.flags.writeable = False
        self._layer_starts = np.arange(0, self._tiers.size, store.layout.experts)[:, None, None]
        self._entries = np.zeros(len(Tier), np.int64)  # that each tier served
        self._counts = dict.fromkeys(("windows", "skipped", "lookahead_predictions", "misses", "foreseen"), 0)
        self._attentive = placement if isinstance(placement, Attentive) else None
        self._plan_is_owed = False
        self._turn = 0
        self.busy, self.waits = Stopwatch(), mover.waits  # the second is part of the first
        self.recording: Recording | None = None
        if self._attentive:
            self._attentive.begin(Start(store.tiers.copy(), ranking, store.layout.slot_bytes, store.layout.used))

    def begin_request(self) -> None:
        self.finish()
        if self.recording:
            self.recording.begin_request()

    def after_chunk(self, routed: NDArray[np.int32]) -> None:
        """Of a prompt. Which of its reads are still in spare slots depends on the backend, so none is used."""
        self._store.spares.forget()
        if self.recording:
            self.recording.add_chunk(routed)
        if self._attentive:
            self._attentive.observe_prompt(routed)

    def before_window(self) -> None:
        """The policy is asked again as soon as its last swaps have landed, so none of its rules can starve."""
        with self.busy:
            self._mover.advance()
            self._plan_is_owed = not self._mover.idle
            if not self._plan_is_owed:
                self._mover.start(self._placement.plan(self._tiers))
            if self._attentive:
                self._turn = self._store.spares.turn

    def after_window(self, routed: NDArray[np.int32], predicted: NDArray[np.int32] | None) -> None:
        with self.busy:
            self._count(routed + self._layer_starts, predicted)
            self._placement.observe(routed)
            # On a mapping, keeping takes a read. Window after window, those could put the next plan off for ever.
            may_keep = not (self._plan_is_owed and self._store.mapped)
            if self._attentive and may_keep and (read := self._store.spares.read_since(self._turn)).size:
                tiers = self._tiers if self._mover.idle else self._mover.settled_tiers()
                self._mover.start(self._attentive.keep(read[tiers.take(read) == FILE], tiers))
            if self.recording:
                self.recording.add_window(routed, predicted)

    def finish(self) -> None:
        """Waits for the moves in flight."""
        self._mover.finish()

    def counters(self) -> dict[str, float]:
        reads = self._store.read_counts()
        return {
            **self._counts,
            **{f"{tier.name.lower()}_entries": int(self._entries[tier]) for tier in Tier},
            **reads,
            **vars(self._mover.counts),
            "file_reads": reads["demand_reads"] + reads["prefetch_reads"] + self._mover.counts.promotion_reads,
            "tiering_ms": 1e3 * self.busy.seconds,
            "move_wait_ms": 1e3 * self.waits.seconds,
        }

    def _count(self, experts: NDArray[np.int64], predicted: NDArray[np.int32] | None) -> None:
        served = self._skip.served(experts, self._tiers)
        self._entries += np.bincount(self._tiers.take(served), minlength=len(self._entries))
        self._counts["windows"] += 1
        self._counts["skipped"] += experts.size - served.size
        if predicted is not None:
            self._score(experts, predicted)

    def _score(self, experts: NDArray[np.int64], predicted: NDArray[np.int32]) -> None:
        """Recall is over the entries outside VRAM, in the layers that got a prediction."""
        made = (predicted[:, 0, 0] >= 0).nonzero()[0]
        foreseen = np.zeros(self._tiers.size, bool)
        foreseen[(predicted + self._layer_starts).take(made, axis=0)] = True
        routed = experts.take(made, axis=0)
        missed = self._tiers.take(routed) != VRAM
        self._counts["lookahead_predictions"] += len(made) * predicted.shape[1]
        self._counts["misses"] += int(np.count_nonzero(missed))
        self._counts["foreseen"] += int(np.count_nonzero(missed & foreseen.take(routed)))
