"""What the `cuda` backend needs beside the experts. This needs no CuPy."""

from strata.backends.cuda.experts import host_buffers, host_tokens, vram_buffers
from strata.backends.cuda.ring import RingShape
from strata.backends.cuda.slabs import Slabs, driver_bytes
from strata.backends.footprint import CountingMemory, DryRun
from strata.backends.recording import OpList
from strata.backends.steps import Experts
from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor

_PROGRAM_BYTES = 192 << 20  # Compiled kernels, graphs, and the buffers of the narrower passes take this much.


class _DriverMemory(CountingMemory):
    has_device = True

    def __init__(self) -> None:
        super().__init__()
        self._slabs = Slabs(self.allocate_vram)

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        return super().allocate_vram(driver_bytes(count))

    def place(self, tensor: Tensor) -> int:
        return self._slabs.take(tensor.nbytes)


class CudaDryRun(DryRun):
    overlaps = tensor_cores = True
    process_bytes = DryRun.process_bytes + (2 << 30)  # CuPy, NVRTC and the driver come on top.

    def __init__(self, layout: ExpertLayout) -> None:
        super().__init__(layout, _DriverMemory())

    @staticmethod
    def streaming_bytes(layout: ExpertLayout, chunk: int) -> tuple[int, int]:
        ring = RingShape.of(layout, chunk)
        return ring.vram_bytes, ring.ram_bytes

    def _count_own(self, passes: list[OpList]) -> None:
        memory, layout, widest = self.memory, self._layout, passes[-1]
        tables = 24 * layout.layers * layout.experts
        scratch = vram_buffers([step for step in widest.steps if isinstance(step, Experts)])
        for size in (layout.extents.nbytes, tables, *scratch.values()):
            memory.allocate_vram(size)
        memory.on_device["kernels and graphs"] = _PROGRAM_BYTES
        chunk = widest.routed_shape[1]
        doorbell, pool = host_buffers(layout, chunk), self._pool_bytes(host_tokens(layout, chunk))
        results = max(each.output.nbytes for each in passes) + widest.routing.nbytes
        feeds = sum(feed.nbytes for feed in widest.feeds)
        memory.allocate_mapped(sum(doorbell.values()) + results + feeds + tables + pool)
