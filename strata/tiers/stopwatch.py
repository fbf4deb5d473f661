"""Adds up the time spent in some calls."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started

    def timing(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        def timed(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            with self:
                return function(*arguments, **keywords)

        return timed
