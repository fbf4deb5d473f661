"""Compiles kernels with NVRTC, through CuPy and its cache on disk."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from strata.backends.cuda.launches import Launch
from strata.backends.cuda.modules import OPTIONS, Module
from strata.backends.steps import packed
from strata.errors import StrataError


@functools.cache
def _compiled(module: Module) -> Any:
    return cupy.RawModule(code=module.source(), options=OPTIONS)


@functools.cache
def kernel(module: Module, name: str) -> Any:
    try:
        return _compiled(module).get_function(name)
    except OSError as error:
        if error.errno is None:  # a library that did not load, which the probe explains
            raise
        raise StrataError(
            f"CuPy cannot keep its compiled kernels: {error}. Make room, or choose another folder with CUPY_CACHE_DIR."
        ) from error


@functools.lru_cache(16, typed=True)  # the launches of one step share their arguments
def _by_value(argument: object) -> NDArray[np.void]:
    """CuPy passes an array of one structured element by value."""
    data = packed(argument)
    return np.frombuffer(data, [("words", np.int64, (len(data) // 8,))])


def prepare(launch: Launch) -> Callable[[], None]:
    """Compiles now, so that calling the result does nothing but launch on the current stream."""
    arguments = tuple(map(_by_value, launch.arguments))
    return functools.partial(kernel(launch.module, launch.kernel), launch.grid, (launch.threads,), arguments)
