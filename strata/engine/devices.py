"""Puts a device's memory, tiers and backend together. CuPy and torch load only for the device that uses them."""

from contextlib import ExitStack, closing

import numpy as np
from numpy.typing import NDArray

from strata.backends.cpu import CpuBackend
from strata.backends.memory import Memory
from strata.backends.ops import Backend
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.tiers.store import TieredStore


def open_device(
    layout: ExpertLayout, settings: Settings, start: NDArray[np.uint8], resources: ExitStack
) -> tuple[Memory, TieredStore, Backend]:
    """Fills the tiers as `start` says. `resources` closes all three."""

    def fill(memory: Memory) -> TieredStore:
        resources.callback(memory.close)
        return resources.enter_context(closing(TieredStore(layout, start, memory, settings.simd)))

    memory: Memory
    backend: Backend
    if settings.device == "cuda":
        from strata.backends.cuda.backend import CudaBackend
        from strata.backends.cuda.memory import CudaMemory

        store = fill(memory := CudaMemory())
        backend = CudaBackend(memory, store, settings.threads, settings.simd, settings.pcie_share)
    elif settings.device == "cpu":
        store = fill(memory := Memory())
        backend = CpuBackend(memory, store, settings.threads, settings.simd)
    else:
        try:
            from strata.backends.reference import ReferenceBackend
        except ImportError as error:
            raise StrataError(
                f"device=reference needs torch ({error}). Install it with `pip install torch`."
            ) from error
        store = fill(memory := Memory())
        backend = ReferenceBackend(store, settings.threads)
    resources.callback(backend.close)
    return memory, store, backend
