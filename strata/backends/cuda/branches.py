"""The order of a pass's kernels. It is one chain, which branches in each MoE layer:

    main   ─┬─ dispatch ─┬─ shared ──────────┬─ their gate, up ─┬─ their down ─┬─ combine ─ … ─ dispatch
    link    │            ├─ gather gate, up ─┴─ gather down ────┴──────────────│─ gather for the next layer
    aside   └─ predict ──┴─ call_host ─ prefetch ─ experts in VRAM ─ collect ──┘

The link keeps PCIe busy from one layer into the next, where only the experts in VRAM and `prefetch` wait for it.
With nothing to gather, the experts in VRAM and the shared one change places.
No kernel waits for another branch, so it is no fault if the GPU runs them in turn.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol, Self, runtime_checkable

from strata.backends.cuda.arrangement import Fork
from strata.backends.cuda.ring import Mark, Queue

Work = Callable[[], None]
Item = Work | Fork[Work]


class LaunchQueue(Queue, Protocol):
    @property
    def stream(self) -> AbstractContextManager[object]:
        """Returns a context in which launches go to this queue."""


@runtime_checkable
class Early(Protocol):
    def start_early(self) -> None:
        """Launches it so that it may overlap the kernel before it, which must be the queue's last work."""


class _Branch:
    def __init__(self, queue: LaunchQueue) -> None:
        self._queue, self.mark = queue, queue.mark
        self._early = False  # If set, a kernel that follows a kernel starts early.
        self._follows_kernel = False
        self._busy = False  # It is set while there is work that the main branch has not waited for.

    def begin(self, early: bool) -> None:
        self._early, self._follows_kernel, self._busy = early, False, False

    def add(self, work: list[Work], *after: Mark) -> Self:
        for mark in after if work else ():
            self._wait(mark)
        with self._queue.stream:
            for item in work:
                if self._follows_kernel and isinstance(item, Early):
                    item.start_early()
                else:
                    item()
                self._busy, self._follows_kernel = True, self._early and isinstance(item, Early)
        return self

    def pending(self) -> list[Mark]:
        return [self.mark()] if self._busy else []

    def join(self, other: Self) -> None:
        for mark in other.pending():
            self._wait(mark)
        other._busy = False

    def _wait(self, mark: Mark) -> None:
        self._queue.wait(mark)
        self._follows_kernel = False


class Branches:
    def __init__(self, main: LaunchQueue, aside: LaunchQueue, link: LaunchQueue) -> None:
        self._branches = self._main, _, self._link = [*map(_Branch, (main, aside, link))]

    def run(self, items: Iterable[Item], early: bool = False) -> None:
        for branch in self._branches:
            branch.begin(early)
        for item in items:
            if isinstance(item, Fork):
                self._fork(item)
            else:
                self._main.add([item])
        self._main.join(self._link)

    def _fork(self, fork: Fork[Work]) -> None:
        (main, aside, link), routed = self._branches, fork.routed
        started, copied, gathers = main.mark(), link.pending(), bool(routed.gather_gate_up)
        dispatched = main.add(routed.dispatch).mark()
        half_gathered = link.add(routed.gather_gate_up, dispatched).mark()
        # A graph starts a node's first child soonest.
        if gathers:
            main.add(fork.shared)
        else:
            main.add(routed.resident, *copied)

        aside.add(fork.predict if routed.call_host else fork.predict + fork.shared, started)
        aside.add(routed.call_host, dispatched)
        prefetched = [aside.add(routed.prefetch, dispatched, *copied).mark()] if routed.prefetch else []
        gathered = link.add(routed.gather_down, *prefetched).mark()
        link.add(routed.gather_ahead, *([] if gathers else prefetched))
        main.add(routed.gathered_gate_up, half_gathered).add(routed.gathered_down, gathered)
        aside.add(routed.resident if gathers else [], *copied)
        aside.add((fork.shared if routed.call_host and not gathers else []) + routed.collect)
        main.join(aside)
