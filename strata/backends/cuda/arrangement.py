"""Turns a pass's steps into a chain of launches, with a fork for each MoE layer. branches.py orders the forks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Generic, NamedTuple

from strata.backends.cuda.experts import Each, ExpertLaunches, expert_launches
from strata.backends.cuda.fusion import fused_launches
from strata.backends.cuda.launches import Launch, launches_of
from strata.backends.cuda.structs import MoeArgs
from strata.backends.steps import Combine, Experts, Route, Step


class Fork(NamedTuple, Generic[Each]):
    step: Experts
    moe: MoeArgs
    routed: ExpertLaunches[Each]
    predict: list[Each]  # These apply the next layer's router, for lookahead.
    shared: list[Each]


def arrange(
    steps: Sequence[Step], args_of: Callable[[Experts], MoeArgs], decode: bool, multiprocessors: int
) -> Iterator[Launch | Fork[Launch]]:
    """Steps are fused only in a `decode` pass, since only there do neighbouring steps share no buffer."""

    def launches(run: Sequence[Step]) -> list[Launch]:
        if decode:
            return list(fused_launches(run, multiprocessors))
        return [launch for step in run for launch in launches_of(step, multiprocessors)]

    rest = iter(steps)
    run: list[Step] = []
    for step in rest:
        if not isinstance(step, Experts):
            run.append(step)
            continue
        moe, predict = args_of(step), [run.pop(-2), run.pop()] if step.ahead.scores else []  # A Matmul and a Route.
        route = last if decode and step.tokens == 1 and run and isinstance(last := run[-1], Route) else None
        yield from launches(run[:-1] if route else run)
        run = []
        while not isinstance(later := next(rest), Combine):
            run.append(later)
        routed = expert_launches(step, moe, route)
        yield Fork(step, moe, routed, launches(predict), launches(run))
        run = [later]
    yield from launches(run)


def every_launch(arranged: Iterable[Launch | Fork[Launch]]) -> Iterator[Launch]:
    for item in arranged:
        yield from chain(*item.routed, item.predict, item.shared) if isinstance(item, Fork) else [item]
