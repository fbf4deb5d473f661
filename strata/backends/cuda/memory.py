"""Allocates VRAM and pinned RAM in exact sizes. CuPy's pools round up, the pinned one to a power of two."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import itemgetter

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.backends.cuda.repacking import bytes_for_gpu
from strata.backends.cuda.ring import Mark
from strata.backends.cuda.slabs import Slabs
from strata.backends.memory import Memory, Rows
from strata.errors import StrataError
from strata.pack.tensor import Tensor

_REGISTER_MAPPED, _LOADERS = 2, 4


class StreamQueue:
    """A CUDA stream that implements ring.py's Queue."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def copy(self, target: int, source: int, count: int) -> None:
        runtime.memcpyAsync(target, source, count, runtime.memcpyDefault, self.stream.ptr)

    def mark(self) -> Mark:
        mark: Mark = self.stream.record(cupy.cuda.Event(block=True, disable_timing=True))
        return mark

    def wait(self, mark: Mark) -> None:
        self.stream.wait_event(mark)


class CudaMemory(Memory):
    has_device, key_lanes = True, 4

    def __init__(self) -> None:
        super().__init__()
        self.kernels = StreamQueue()  # Every pass runs on it.
        self.stream = self.kernels.stream
        self.multiprocessors: int = runtime.getDeviceProperties(0)["multiProcessorCount"]
        self._pins: list[tuple[int, int, int]] = []  # (host address, bytes, the GPU's address)
        self._vram: list[int] = []
        self._slabs = Slabs(self.allocate_vram)
        self._mapped: list[int] = []
        self._registered: list[int] = []
        self._loaders, self._loading = ThreadPoolExecutor(_LOADERS, "dense-loader"), list[Future[None]]()

    def pin(self, address: int, count: int) -> bool:
        try:
            runtime.hostRegister(address, count, _REGISTER_MAPPED)
        except runtime.CUDARuntimeError:
            return False
        self._registered.append(address)
        self._pins = sorted([*self._pins, (address, count, runtime.pointerGetAttributes(address).devicePointer)])
        self.pinned_bytes += count
        return True

    def device_addresses(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the GPU's address for each of these host addresses, or 0 if it is not pinned."""
        starts, _, mapped = np.array([(0, 0, 0), *self._pins]).T
        pins = self.pins_of(slots)
        return np.where(pins, mapped[pins] + slots - starts[pins], 0)

    def pins_of(self, slots: NDArray[np.int64]) -> NDArray[np.intp]:
        """Returns the number of the pinned range that holds each address, from 1, or 0 if none does."""
        starts, counts, _ = np.array([(0, 0, 0), *self._pins]).T
        pins = np.searchsorted(starts, slots, side="right") - 1
        return np.where(slots - starts[pins] < counts[pins], pins, 0)

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        try:
            self._vram.append(runtime.malloc(max(count, 1)))
        except runtime.CUDARuntimeError as error:
            raise StrataError(
                f"Cannot allocate {count >> 20:,} MiB of VRAM with {self.free_vram() >> 20:,} MiB free "
                f"({error}). Lower memory.vram, kv.max_context or prefill.chunk."
            ) from error
        return self._vram[-1]

    def free_vram(self) -> int:
        return int(runtime.memGetInfo()[0])

    def allocate_mapped(self, count: int) -> int:
        try:
            self._mapped.append(runtime.hostAlloc(max(count, 1), runtime.hostAllocMapped))
        except runtime.CUDARuntimeError as error:
            raise StrataError(
                f"Cannot pin {count >> 20:,} MiB of host memory for buffers ({error}). "
                "Lower memory.ram, kv.max_context or prefill.chunk."
            ) from error
        self.pinned_bytes += count
        return self._mapped[-1]

    def copy(self, target: int, source: int, count: int) -> None:
        self.copy_all([(target, source, count)])

    def copy_all(self, copies: Iterable[tuple[int, int, int]]) -> None:
        own = cupy.cuda.Stream.ptds  # Each thread has its own stream, so that a move overlaps a pass.
        for copy in copies:
            runtime.memcpyAsync(*copy, runtime.memcpyDefault, own.ptr)
        own.synchronize()

    def copy_apart(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """The driver moves pageable RAM with the calling thread, and one is far slower than the link."""
        by_size = sorted(copies, key=itemgetter(2))
        shares = [self._loaders.submit(self.copy_all, by_size[first::_LOADERS]) for first in range(_LOADERS)]
        wait(shares)
        for share in shares:
            share.result()

    def copy_rows(self, copies: Iterable[tuple[Rows, Rows]]) -> None:
        own = cupy.cuda.Stream.ptds
        for target, source in copies:
            runtime.memcpy2DAsync(target.address, target.pitch, *source, runtime.memcpyDefault, own.ptr)
        own.synchronize()

    def place(self, tensor: Tensor) -> int:
        """Starts the upload, repacking the tensor if it can. The bytes are there after `await_placed`."""
        address = self._slabs.take(tensor.nbytes)
        self._loading.append(self._loaders.submit(lambda: self.upload(address, bytes_for_gpu(tensor))))
        return address

    def await_placed(self) -> None:
        while self._loading:
            self._loading.pop().result()

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)
        for release, addresses in [
            (runtime.free, self._vram),
            (runtime.freeHost, self._mapped),
            (runtime.hostUnregister, self._registered),
        ]:
            while addresses:
                release(addresses.pop())
        super().close()
