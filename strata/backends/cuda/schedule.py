"""The order of a pass's kernels. It is one chain, which branches in each MoE layer:

    dispatch ─┬─ gather ─┬─ gathered experts ──────────────────┬─ combine ─ … ─┬─ dispatch
              │          └─ Foresight's copies ────────────────│───────────────┘
              └─ experts in VRAM ─ shared expert ─ collect ────┘

No kernel waits for another branch, so it is no fault if the GPU runs them in turn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from strata.backends.cuda.compiler import kernel, prepare
from strata.backends.cuda.experts import ExpertLaunches, Split, expert_launches
from strata.backends.cuda.launches import Launch, launches_of
from strata.backends.cuda.memory import StreamQueue
from strata.backends.cuda.streaming import StreamedPass
from strata.backends.shapes import PROMPT_TOKENS
from strata.backends.steps import Combine, Experts, Matmul, Step

Work = Callable[[], None]

_FIRST_GRAPH, _GRAPH_GROWTH = 40, 2  # in items of work


class Schedule:
    def __init__(self, kernels: StreamQueue) -> None:
        self._main, self._aside, self._ahead = kernels, StreamQueue(), StreamQueue()
        self._open: set[StreamQueue] = set()

    def run(self, work: Iterable[Work]) -> None:
        _enqueue(self._main, work)
        self._join(self._ahead)

    def as_graphs(self, work: list[Work]) -> Work:
        """Launching takes time for each node. So the first graph is small, and each runs while the next is launched."""
        stream, graphs, count = self._main.stream, [], _FIRST_GRAPH
        while work:
            stream.begin_capture()
            self.run(work[:count])
            graphs.append(stream.end_capture())
            graphs[-1].upload(stream)
            work, count = work[count:], count * _GRAPH_GROWTH

        def launch() -> None:
            for graph in graphs:
                graph.launch(stream)

        return launch

    def work(
        self, steps: Sequence[Step], split_of: Callable[[Experts], Split], streamed: StreamedPass | None
    ) -> Iterator[Work]:
        rest = iter(steps)
        for step in rest:
            if not isinstance(step, Experts):
                yield from map(prepare, launches_of(step))
            elif streamed and step.layer >= 0:
                yield streamed.layer(step, split_of(step))
            else:
                yield from self._moe(expert_launches(step, split_of(step)), rest)

    def _moe(self, routed: ExpertLaunches, rest: Iterator[Step]) -> Iterator[Work]:
        """Takes the shared expert's steps from `rest`, and the one that combines all."""
        shared: list[Launch] = []
        while not isinstance(step := next(rest), Combine):
            shared += launches_of(step)
        if routed.gather:
            main, aside = routed.gathered, routed.resident + shared + routed.collect
        else:
            main, aside = routed.resident + routed.collect, shared
        parts = [routed.dispatch], aside, routed.gather, routed.ahead, main
        yield partial(self._branch, *([*map(prepare, part)] for part in parts))
        yield from map(prepare, launches_of(step))

    def _branch(
        self, first: list[Work], aside: list[Work], gather: list[Work], ahead: list[Work], main: list[Work]
    ) -> None:
        self._join(self._ahead)
        _enqueue(self._main, first)
        forked = self._main.mark()
        _enqueue(self._main, gather)
        gathered = self._main.mark()
        _enqueue(self._main, main)
        for queue, start, work in [(self._aside, forked, aside), (self._ahead, gathered, ahead)]:
            if work:
                queue.wait(start)
                _enqueue(queue, work)
                self._open.add(queue)
        self._join(self._aside)

    def _join(self, queue: StreamQueue) -> None:
        if queue in self._open:
            self._open.remove(queue)
            self._main.wait(queue.mark())


def _enqueue(queue: StreamQueue, work: Iterable[Work]) -> None:
    with queue.stream:
        for item in work:
            item()


def compile_together(steps: Sequence[Step]) -> None:
    """On a first run there are dozens of modules, and each takes NVRTC about a second."""
    launches: list[Launch] = []
    for step in steps:
        launches += expert_launches(step, Split()).resident if isinstance(step, Experts) else launches_of(step)
        if isinstance(step, Matmul) and step.tokens > PROMPT_TOKENS:  # a shorter chunk may have smaller tiles
            launches += launches_of(step._replace(tokens=PROMPT_TOKENS))
    names = {launch.module: launch.kernel for launch in launches}
    with ThreadPoolExecutor(thread_name_prefix="nvrtc") as pool:
        list(pool.map(kernel, names, names.values()))
