"""The order of a pass's kernels. It is one chain, which branches in each MoE layer:

    ─┬─ dispatch ─┬─ gather ─┬─ gathered experts ────────────────────────────┬─ combine ─ … ─┬─ dispatch
     └─ predict ──┴─ ring ───│─ experts in VRAM ─ shared expert ─ collect ───┘               │
                └─ foresee ──┴─ gather for the next layer ───────────────────────────────────┘

With nothing to gather, the experts in VRAM take the first line, and the shared expert starts beside `dispatch`.
No kernel waits for another branch, so it is no fault if the GPU runs them in turn.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from strata.backends.cuda.arrangement import Fork
from strata.backends.cuda.compiler import Kernel
from strata.backends.cuda.early import can_start_early
from strata.backends.cuda.launches import Launch
from strata.backends.cuda.memory import StreamQueue
from strata.backends.cuda.ring import Mark
from strata.backends.cuda.streaming import StreamedPass

Work = Callable[[], None]

_FIRST_GRAPH, _GRAPH_GROWTH = 2, 2  # in forks


class _Branch:
    def __init__(self, queue: StreamQueue) -> None:
        self.queue = queue
        self.early = False  # whether kernels may start early
        self.busy = False  # with work that the main branch has not waited for
        self._follows_kernel = False

    def add(self, work: Iterable[Work]) -> None:
        with self.queue.stream:
            for item in work:
                if isinstance(item, Kernel) and item.launch.early and self.early and self._follows_kernel:
                    item.start_early()
                else:
                    item()
                self.busy, self._follows_kernel = True, isinstance(item, Kernel)

    def add_after(self, mark: Mark, work: list[Work]) -> None:
        if work:
            self.queue.wait(mark)
            self.restart()
            self.add(work)

    def join(self, other: "_Branch") -> None:
        if other.busy:
            other.busy = False
            self.queue.wait(other.queue.mark())
            self.restart()

    def restart(self) -> None:
        self._follows_kernel = False


class _Branching(NamedTuple):
    """A Fork's kernels, by the place in the picture above."""

    dispatch: list[Work]
    gather: list[Work]
    main: list[Work]
    beside_dispatch: list[Work]
    aside: list[Work]
    foresee: list[Work]
    gather_ahead: list[Work]


Item = Work | _Branching


class Schedule:
    def __init__(self, kernels: StreamQueue) -> None:
        self._branches = self._main, self._aside, self._ahead = [*map(_Branch, (kernels, StreamQueue(), StreamQueue()))]

    def run(self, items: Iterable[Item], early: bool = False) -> None:
        for branch in self._branches:
            branch.early = early
            branch.restart()
        for item in items:
            if isinstance(item, _Branching):
                self._fork(item)
            else:
                self._main.add([item])
        self._main.join(self._ahead)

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

    def _fork(self, work: _Branching) -> None:
        main, aside, ahead = self._branches
        started = main.queue.mark()
        aside.add_after(started, work.beside_dispatch)
        main.join(ahead)
        main.add(work.dispatch)
        dispatched = main.queue.mark()
        if work.foresee:
            ahead.queue.wait(aside.queue.mark())
            ahead.add_after(dispatched, work.foresee)
        main.add(work.gather)
        gathered = main.queue.mark()
        main.add(work.main)
        aside.add_after(dispatched, work.aside)
        ahead.add_after(gathered, work.gather_ahead)
        main.join(aside)


def compiled(arranged: Iterable[Launch | Fork], streamed: StreamedPass | None) -> Iterator[Item]:
    for item in arranged:
        if isinstance(item, Launch):
            yield Kernel(item)
        elif streamed and item.step.layer >= 0:
            yield streamed.layer(item.step, item.split)
            yield from map(Kernel, item.shared)
        else:
            yield _Branching(*(list[Work](map(Kernel, launches)) for launches in _by_place(item)))


def _by_place(fork: Fork) -> list[list[Launch]]:
    routed, beside, aside = fork.routed, fork.predict, fork.routed.ring
    if routed.gather:
        main, aside = routed.gathered, aside + routed.resident + fork.shared + routed.collect
    elif routed.ring:
        main, aside = routed.resident, aside + fork.shared + routed.collect
    else:
        main, beside = routed.resident, beside + fork.shared
    return [routed.dispatch, routed.gather, main, beside, aside, routed.foresee, routed.gather_ahead]


def _growing_pieces(items: list[Item]) -> Iterator[list[Item]]:
    """Each ends before a fork, where all branches meet anyway."""
    forks, start, count = [at for at, item in enumerate(items) if isinstance(item, _Branching)], 0, _FIRST_GRAPH
    while len(forks) > count:
        yield items[start : forks[count]]
        start, forks, count = forks[count], forks[count:], count * _GRAPH_GROWTH
    yield items[start:]
