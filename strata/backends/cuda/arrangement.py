"""From a pass's steps to its launches: a chain, with a fork for each MoE layer. branches.py orders them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Generic, NamedTuple

from strata.backends.cuda.experts import Each, ExpertLaunches, Split, expert_launches
from strata.backends.cuda.fusion import fused_launches
from strata.backends.cuda.launches import Launch, launches_of
from strata.backends.steps import Combine, Experts, Route, Step


class Fork(NamedTuple, Generic[Each]):
    step: Experts
    split: Split
    routed: ExpertLaunches[Each]
    predict: list[Each]  # lookahead's
    shared: list[Each]


def arrange(
    steps: Sequence[Step], split_of: Callable[[Experts], Split], window: bool
) -> Iterator[Launch | Fork[Launch]]:
    """Only a `window` has its buffers apart, so that steps may be fused."""

    def launches(run: Sequence[Step]) -> list[Launch]:
        return list(fused_launches(run) if window else chain.from_iterable(map(launches_of, run)))

    routes, rest = dict[int, Route](), iter(steps)
    run: list[Step] = []
    for step in rest:
        if isinstance(step, Route):
            routes[step.ids] = step
        if not isinstance(step, Experts):
            run.append(step)
            continue
        route, ahead, split = routes[step.ids], routes.get(step.ahead.ids), split_of(step)
        predict = [run.pop(-2), run.pop()] if ahead else []  # its router's product, and its route
        dispatch_routes = window and step.tokens == 1 and bool(run) and run[-1] is route
        yield from launches(run[:-1] if dispatch_routes else run)
        run = []
        while not isinstance(later := next(rest), Combine):
            run.append(later)
        routed = expert_launches(step, split, route, dispatch_routes, ahead)
        yield Fork(step, split, routed, launches(predict), launches(run))
        run = [later]
    yield from launches(run)


def every_launch(arranged: Iterable[Launch | Fork[Launch]]) -> Iterator[Launch]:
    for item in arranged:
        yield from chain(*item.routed, item.predict, item.shared) if isinstance(item, Fork) else [item]
