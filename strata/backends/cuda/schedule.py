"""The order of a pass's kernels. It is one chain, which branches in each MoE layer:

    main   ─┬─ dispatch ─┬───────────────────┬─ their gate, up ─┬─ their down ─┬─ combine ─ … ─ dispatch
    link    │            ├─ gather gate, up ─┴─ gather down ────┴──────────────│─ gather for the next layer
    aside   └─ predict ──┴─ ring ─ foresee ─ experts in VRAM ─ shared ─ collect┘

The link keeps PCIe busy from one layer into the next, where only the experts in VRAM and `foresee` wait for it.
With nothing to gather, the experts in VRAM are on the main branch, and with no host, the shared expert starts first.
No kernel waits for another branch, so it is no fault if the GPU runs them in turn.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Self

from strata.backends.cuda.arrangement import Fork
from strata.backends.cuda.compiler import Kernel
from strata.backends.cuda.early import can_start_early
from strata.backends.cuda.experts import ExpertLaunches
from strata.backends.cuda.launches import Launch
from strata.backends.cuda.memory import StreamQueue
from strata.backends.cuda.ring import Mark
from strata.backends.cuda.streaming import StreamedPass

Work = Callable[[], None]

_FIRST_GRAPH, _GRAPH_GROWTH = 2, 2  # in forks


class _Branch:
    def __init__(self, queue: StreamQueue) -> None:
        self.queue, self.mark = queue, queue.mark
        self._early = False  # whether a kernel that follows a kernel starts early
        self._follows_kernel = False
        self._busy = False  # with work that the main branch has not waited for

    def begin(self, early: bool) -> None:
        self._early, self._follows_kernel = early, False

    def add(self, work: list[Work], *after: Mark) -> Self:
        for mark in after if work else ():
            self._wait(mark)
        with self.queue.stream:
            for item in work:
                if isinstance(item, Kernel) and self._early and self._follows_kernel:
                    item.start_early()
                else:
                    item()
                self._busy, self._follows_kernel = True, isinstance(item, Kernel)
        return self

    def pending(self) -> list[Mark]:
        return [self.mark()] if self._busy else []

    def join(self, other: Self) -> None:
        for mark in other.pending():
            self._wait(mark)
        other._busy = False

    def _wait(self, mark: Mark) -> None:
        self.queue.wait(mark)
        self._follows_kernel = False


Item = Work | Fork[Work]


class Schedule:
    def __init__(self, kernels: StreamQueue) -> None:
        self._branches = self._main, _, self._link = [*map(_Branch, (kernels, StreamQueue(), StreamQueue()))]

    def run(self, items: Iterable[Item], early: bool = False) -> None:
        for branch in self._branches:
            branch.begin(early)
        for item in items:
            if isinstance(item, Fork):
                self._fork(item)
            else:
                self._main.add([item])
        self._main.join(self._link)

    def as_graphs(self, items: list[Item]) -> Work:
        """Launching takes time for each node. So the first graph is small, and each runs while the next is launched."""
        stream, graphs = self._main.queue.stream, []
        for piece in _growing_pieces(items):
            stream.begin_capture()
            self.run(piece, can_start_early())
            graphs.append(stream.end_capture())
            graphs[-1].upload(stream)

        def launch() -> None:
            for graph in graphs:
                graph.launch(stream)

        return launch

    def _fork(self, fork: Fork[Work]) -> None:
        (main, aside, link), routed = self._branches, fork.routed
        started, copied = main.mark(), link.pending()
        dispatched = main.add(routed.dispatch).mark()
        half_gathered = link.add(routed.gather[:1], dispatched).mark()
        main.add([] if routed.gather else routed.resident, *copied)  # a graph's first child follows soonest

        aside.add(fork.predict if routed.ring else fork.predict + fork.shared, started)
        aside.add(routed.ring, dispatched)
        foreseen = [aside.add(routed.foresee, dispatched, *copied).mark()] if routed.foresee else []
        gathered = link.add(routed.gather[1:], *foreseen).mark()
        link.add(routed.gather_ahead, *([] if routed.gather else foreseen))
        main.add(routed.gathered[:1], half_gathered).add(routed.gathered[1:], gathered)
        aside.add(routed.resident if routed.gather else [], *copied)
        aside.add(fork.shared + routed.collect if routed.ring else [])
        main.join(aside)


def compiled(arranged: Iterable[Launch | Fork[Launch]], streamed: StreamedPass | None) -> Iterator[Item]:
    for item in arranged:
        if isinstance(item, Launch):
            yield Kernel(item)
        elif streamed and item.step.layer >= 0:
            yield streamed.layer(item.step, item.split)
            yield from map(Kernel, item.shared)
        else:
            routed = ExpertLaunches(*map(_kernels, item.routed))
            yield Fork(item.step, item.split, routed, _kernels(item.predict), _kernels(item.shared))


def _kernels(launches: list[Launch]) -> list[Work]:
    return list(map(Kernel, launches))


def _growing_pieces(items: list[Item]) -> Iterator[list[Item]]:
    """Each ends before a fork, by when the link has little left to do."""
    forks, start, count = [at for at, item in enumerate(items) if isinstance(item, Fork)], 0, _FIRST_GRAPH
    while len(forks) > count:
        yield items[start : forks[count]]
        start, forks, count = forks[count], forks[count:], count * _GRAPH_GROWTH
    yield items[start:]
