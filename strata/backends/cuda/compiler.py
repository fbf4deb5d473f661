"""Compiles kernels with NVRTC, through CuPy and its cache on disk."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from strata.backends.cuda.launches import Launch
from strata.backends.cuda.modules import OPTIONS, Module
from strata.backends.steps import packed


@functools.cache
def _compiled(module: Module) -> Any:
    return cupy.RawModule(code=module.source(), options=OPTIONS)


@functools.cache
def kernel(module: Module, name: str) -> Any:
    return _compiled(module).get_function(name)


def prepare(launch: Launch) -> Callable[[], None]:
    """Compiles now, so that calling the result does nothing but launch on the current stream."""
    # CuPy passes an array of one structured element by value.
    structs = [np.frombuffer(data, [("words", np.int64, (len(data) // 8,))]) for data in map(packed, launch.arguments)]
    return functools.partial(kernel(launch.module, launch.kernel), launch.grid, (launch.threads,), tuple(structs))
