"""Real VRAM and pinned RAM, in exact sizes: CuPy's pools round up, the pinned one to a power of two."""

import logging

import cupy
from cupy.cuda import runtime

from strata.backends.memory import Memory
from strata.errors import StrataError
from strata.pack.tensor import Tensor

_log = logging.getLogger(__name__)
_REGISTER_MAPPED = 2


class CudaMemory(Memory):
    def __init__(self) -> None:
        super().__init__()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.pinned_shift: int | None = None  # from a host address of the RAM arena to the GPU's; None if pageable
        self._vram: list[int] = []
        self._mapped: list[int] = []
        self._registered: list[int] = []

    def allocate_ram(self, count: int) -> int:
        assert not self._registered, "RAM is one arena"
        address = super().allocate_ram(count)
        try:
            runtime.hostRegister(address, count, _REGISTER_MAPPED)
        except runtime.CUDARuntimeError as error:
            _log.warning(
                f"Pinning {count >> 20:,} MiB of host memory failed ({error}), and none is pinned. "
                "The RAM tier is pageable, so the CPU computes all of its experts."
            )
            return address
        self._registered.append(address)
        self.pinned_bytes += count
        self.pinned_shift = runtime.pointerGetAttributes(address).devicePointer - address
        return address

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        try:
            self._vram.append(runtime.malloc(max(count, 1)))
        except runtime.CUDARuntimeError as error:
            raise StrataError(
                f"Cannot allocate {count >> 20:,} MiB of VRAM with {runtime.memGetInfo()[0] >> 20:,} MiB free "
                f"({error}). Lower memory.vram, kv.max_context or prefill.chunk."
            ) from error
        return self._vram[-1]

    def allocate_mapped(self, count: int) -> int:
        """A little host memory that the GPU reaches at the same address."""
        self._mapped.append(runtime.hostAlloc(count, runtime.hostAllocMapped))
        return self._mapped[-1]

    def copy_later(self, target: int, source: int, count: int) -> None:
        runtime.memcpyAsync(target, source, count, runtime.memcpyDefault, self.stream.ptr)

    def copy(self, target: int, source: int, count: int) -> None:
        self.copy_later(target, source, count)
        self.stream.synchronize()

    def place(self, tensor: Tensor) -> int:
        address = self.allocate_vram(tensor.nbytes)
        self.upload(address, tensor.read())
        return address

    def close(self) -> None:
        for release, addresses in [
            (runtime.free, self._vram),
            (runtime.freeHost, self._mapped),
            (runtime.hostUnregister, self._registered),
        ]:
            while addresses:
                release(addresses.pop())
        super().close()
