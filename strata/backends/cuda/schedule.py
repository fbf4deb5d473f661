"""The order of a pass's kernels. It is one chain, but for a second branch in each MoE layer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from strata.backends.cuda.compiler import kernel, prepare
from strata.backends.cuda.experts import ExpertLaunches, Split, expert_launches
from strata.backends.cuda.launches import Launch, launches_of
from strata.backends.cuda.memory import StreamQueue
from strata.backends.cuda.streaming import StreamedPass
from strata.backends.steps import Combine, Experts, Step

Work = Callable[[], None]


def enqueue(queue: StreamQueue, work: Iterable[Work]) -> None:
    with queue.stream:
        for item in work:
            item()


class Schedule:
    def __init__(self, kernels: StreamQueue) -> None:
        self._main, self._aside = kernels, StreamQueue()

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
        branches = (routed.gathered, routed.resident + shared) if routed.gathered else (routed.resident, shared)
        yield prepare(routed.dispatch)
        yield partial(self._side_by_side, *([*map(prepare, branch)] for branch in branches))
        yield from map(prepare, routed.last + launches_of(step))

    def _side_by_side(self, main: list[Work], aside: list[Work]) -> None:
        """No kernel waits for the other branch, so it is no fault if the GPU runs them in turn."""
        if aside:
            self._aside.wait(self._main.mark())
        enqueue(self._main, main)
        if aside:
            enqueue(self._aside, aside)
            self._main.wait(self._aside.mark())


def compile_together(steps: Sequence[Step]) -> None:
    """On a first run there are dozens of modules, and each takes NVRTC about a second."""
    launches: list[Launch] = []
    for step in steps:
        launches += expert_launches(step, Split()).resident if isinstance(step, Experts) else launches_of(step)
    names = {launch.module: launch.kernel for launch in launches}
    with ThreadPoolExecutor(thread_name_prefix="nvrtc") as pool:
        list(pool.map(kernel, names, names.values()))
