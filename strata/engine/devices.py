"""Puts a device's memory, tiers and backend together. CuPy and torch load only for the device that uses them."""

from contextlib import ExitStack, closing

from strata.backends.cpu import CpuBackend
from strata.backends.memory import Memory
from strata.backends.ops import Backend
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.tiers.store import TieredStore


def open_device(layout: ExpertLayout, settings: Settings, resources: ExitStack) -> tuple[TieredStore, Backend]:
    """The tiers are still to be filled, before anything is recorded. `resources` closes all."""

    def open_store(memory: Memory) -> TieredStore:
        resources.callback(memory.close)
        store = TieredStore(layout, memory, settings.simd, settings.file_io == "mmap", settings.lodgings)
        return resources.enter_context(closing(store))

    backend: Backend
    if settings.device == "cuda":
        from strata.backends.cuda.backend import CudaBackend, CudaOptions
        from strata.backends.cuda.memory import CudaMemory

        store = open_store(memory := CudaMemory())
        options = CudaOptions(
            settings.threads, settings.simd, settings.pcie_share, settings.cache_slots(layout), settings.chunk
        )
        backend = CudaBackend(memory, store, options, settings.kv)
    elif settings.device == "cpu":
        store = open_store(Memory())
        backend = CpuBackend(store.memory, store, settings.threads, settings.simd, settings.kv)
    else:
        try:
            from strata.backends.reference import ReferenceBackend
        except ImportError as error:
            raise StrataError(
                f"device=reference needs torch ({error}). Install it with `pip install torch`."
            ) from error
        store = open_store(Memory())
        backend = ReferenceBackend(store, settings.threads, settings.kv)
    resources.callback(backend.close)
    return store, backend
