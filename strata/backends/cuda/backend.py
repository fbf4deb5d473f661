"""The `cuda` backend: CUDA graphs for each window width, and the CPU pool behind a doorbell."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from strata.backends.cuda.arrangement import Fork, arrange, every_launch
from strata.backends.cuda.branches import Item, Work
from strata.backends.cuda.cache import Cache, allocate_caches
from strata.backends.cuda.compiler import Kernel, compile_together
from strata.backends.cuda.crossing import Crossing, crossing, share_at
from strata.backends.cuda.doorbell import Doorbell
from strata.backends.cuda.experts import Split, vram_buffers
from strata.backends.cuda.feeder import Feeder
from strata.backends.cuda.launches import ROWS, Launch, launches_of
from strata.backends.cuda.memory import CudaMemory, StreamQueue
from strata.backends.cuda.repacking import is_repacked
from strata.backends.cuda.ring import Ring
from strata.backends.cuda.schedule import Schedule, compiled
from strata.backends.cuda.streaming import StreamedPass
from strata.backends.cuda.tables import SlotTables
from strata.backends.cuda.tiling import WARP, blocks
from strata.backends.host import Host
from strata.backends.memory import address_of, bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program
from strata.backends.recording import RecordingBackend
from strata.backends.shapes import MAX_WINDOW, PROMPT_TOKENS, SUMMARY_BLOCK, KvOptions
from strata.backends.steering import Steering
from strata.backends.steps import Experts, Matmul, Matrix, Step
from strata.backends.workspace import Workspace
from strata.pack.tensor import Tensor

_SERVED = ("pcie_entries", "cache_entries", "cache_preloads")  # as Served in kernels/cuda/split.cuh


class CudaOptions(NamedTuple):
    threads: int
    simd: str
    pcie_share: float
    cache_slots: int  # of each layer
    chunk: int


class CudaBackend(RecordingBackend):
    def __init__(self, memory: CudaMemory, store: ExpertStore, options: CudaOptions, kv: KvOptions) -> None:
        super().__init__(memory, store.layout, kv, overlaps=True)
        self._cuda, self._store, layout = memory, store, store.layout
        self._scratch, self._mapped = Workspace(memory.allocate_vram), Workspace(memory.allocate_mapped)
        self._pcie_share, self._chunk, slots = options.pcie_share, options.chunk, options.cache_slots
        self._extents = memory.allocate_vram(layout.extents.nbytes)
        memory.upload(self._extents, layout.extents)
        self._tables = SlotTables(memory, store)
        self._served = memory.allocate_vram(8 * len(_SERVED))
        memory.upload(self._served, np.zeros(len(_SERVED), np.int64))
        self._caches = [*allocate_caches(memory, layout, slots), Cache()]
        self._preloads = 0
        self._schedule = Schedule(memory.kernels)
        self._host = Host(options.threads, options.simd, store)
        self._doorbell = Doorbell(memory, layout, self._host)
        self._ring: Ring | None = None  # a split pass gathers into its memory too
        self._widest = 0  # of the passes so far. It has compiled all that a narrower chunk needs.

    def matrix(self, tensor: Tensor) -> Matrix:
        matrix = super().matrix(tensor)
        return matrix._replace(format=-matrix.format) if is_repacked(tensor) else matrix

    def steer(self, steering: Steering) -> None:
        super().steer(steering)
        self._preloads = steering.preloads

    def record(self, forward: Forward, width: int, steered: bool = False) -> Program:
        if not self._ring and not self._store.vram.all():
            self._ring = Ring(self._store, self._cuda, StreamQueue(), self._cuda.kernels, self._chunk)
        ops = self.op_list(forward, width, steered)
        self._cuda.await_placed()
        staging = [self._mapped.take(1, -(-feed.nbytes // 4)) for feed in ops.feeds]
        feeder = Feeder(ops.feeds, staging, self._cuda.kernels)
        values, routed = self._mapped.take(*ops.output_shape), self._mapped.take(1, math.prod(ops.routed_shape))
        output, copy = ops.view(values.address, routed.address), self._cuda.kernels.copy

        last: list[Work] = [partial(copy, values.address, ops.output, values.nbytes)]
        if any(isinstance(step, Experts) and step.layer >= 0 for step in ops.steps):
            last.append(partial(copy, routed.address, ops.routed, routed.nbytes))
        if steered:
            grid = blocks(values.width, SUMMARY_BLOCK), values.rows
            summary = self._mapped.take(values.rows, 2 * grid[0])
            last.insert(0, Kernel(Launch(ROWS, "summarise", grid, WARP, (ops.output, values.width, summary.address))))
            floats = bytes_at(summary.address, summary.nbytes).view(np.float32)
            output = output._replace(summary=floats.reshape(values.rows, 2, -1))
        start = self._starter(ops.steps, width, feeder, last)

        def run(tokens: Sequence[int], position: int) -> Output:
            self._tables.update()
            if ops.predicted is not None:
                ops.predicted.fill(-1)
            feeder.inputs = tokens, position
            try:
                start()
            finally:
                self._cuda.stream.synchronize()
            return output

        return run

    def counters(self) -> dict[str, float]:
        served = np.zeros(len(_SERVED), np.int64)
        self._cuda.copy(address_of(served), self._served, served.nbytes)
        streamed = {"streamed_experts": self._ring.carried if self._ring else 0}
        return super().counters() | self._host.timers() | dict(zip(_SERVED, served.tolist(), strict=True)) | streamed

    def close(self) -> None:
        if self._ring:
            self._ring.close()
        self._doorbell.close()
        self._host.close()

    def _starter(self, steps: list[Step], width: int, feeder: Feeder, last: list[Work]) -> Work:
        """What sets a pass going, and sees to the experts outside VRAM."""
        moes = [step for step in steps if isinstance(step, Experts)]
        tiered = [step for step in moes if step.layer >= 0]
        buffers = {name: self._scratch.take(*shape) for name, shape in vram_buffers(moes).items()}
        addresses: dict[str, Any] = {name: buffer.address for name, buffer in buffers.items()}
        split = Split(self._tables.vram, self._tables.pinned, self._extents, **addresses)

        way, streamed = crossing(self._store.layout, width, self._pcie_share), None
        if tiered and self._ring and way is not Crossing.SPLIT:
            streamed = StreamedPass(self._store, self._cuda, self._ring, self._mapped, tiered, way is Crossing.AHEAD)
        with_host = not streamed and any(self._ring or step.ahead.router.data for step in tiered)
        splits = {step.layer: self._with_misses(split, step, ring) for ring, step in enumerate(tiered, 1) if with_host}
        if with_host:
            last = [Kernel(self._doorbell.finish), *last]

        def arranged(first: int, end: int) -> Iterator[Launch | Fork[Launch]]:
            return arrange(steps[first:end], lambda step: splits.get(step.layer, split), width <= MAX_WINDOW)

        def items(first: int, end: int) -> Iterator[Item]:
            return chain(feeder.copies(first), compiled(arranged(first, end), streamed), last * (end == len(steps)))

        def stage(first: int, end: int) -> Work:
            if width <= MAX_WINDOW:
                return self._schedule.as_graphs(list(items(first, end)))
            if width < self._widest:  # it prepares each launch while the GPU is at the earlier ones
                return lambda: self._schedule.run(items(first, end))
            return partial(self._schedule.run, list(items(first, end)))

        if width <= MAX_WINDOW or width >= self._widest:
            self._widest = max(width, self._widest)
            compile_together(chain(every_launch(arranged(0, len(steps))), _narrower(steps)))
        start = feeder.in_stages(stage, len(steps))
        if streamed:
            return partial(streamed.run, start)
        return self._doorbell.answering(start, tiered) if with_host else start

    def _with_misses(self, split: Split, step: Experts, ring: int) -> Split:
        cache, next_cache = self._caches[step.layer : step.layer + 2]
        if self._ring and self._pcie_share:
            slots = self._ring.shape.vram_bytes // cache.slot_bytes
            split = split._replace(staging=self._ring.address, staging_slots=slots)
        return self._doorbell.wired(split, ring)._replace(
            pcie_share=float(share_at(self._store.layout, step.tokens, self._pcie_share)),
            cache=cache,
            next_cache=next_cache,
            preloads=self._preloads if next_cache.slot_count else 0,
            served=self._served,
        )


def _narrower(steps: list[Step]) -> Iterator[Launch]:
    """What a shorter chunk may need too: the same products with smaller tiles."""
    for step in steps:
        if isinstance(step, Matmul) and step.tokens > PROMPT_TOKENS:
            yield from launches_of(step._replace(tokens=PROMPT_TOKENS))
