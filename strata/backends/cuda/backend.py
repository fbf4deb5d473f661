"""The `cuda` backend: one CUDA graph per window width, and the CPU pool behind a doorbell."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property, partial

import numpy as np

from strata.backends.cuda.compiler import prepare
from strata.backends.cuda.experts import (
    HANDOFF,
    PAGEABLE,
    STAGING_SLOTS,
    TASK_BYTES,
    TASK_COUNTS,
    Split,
    expert_launches,
)
from strata.backends.cuda.launches import Launch, launches_of
from strata.backends.cuda.memory import CudaMemory
from strata.backends.host import Calls, Host
from strata.backends.memory import bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program
from strata.backends.recording import OpList, RecordingBackend
from strata.backends.shapes import MAX_WINDOW, KvOptions
from strata.backends.steps import Combine, Experts
from strata.backends.workspace import Workspace
from strata.errors import StrataError

TIMEOUT_S = 60.0  # of either side's wait for the other
_DOORBELL = np.dtype(  # as Doorbell in kernels/steps.h
    [("rung", "i4"), ("finished", "i4"), ("timed_out", "i4"), ("padding", "i4", (29,)), ("answered", "i4")]
)


class CudaBackend(RecordingBackend):
    def __init__(
        self, memory: CudaMemory, store: ExpertStore, threads: int, simd: str, pcie_share: float, kv: KvOptions
    ) -> None:
        super().__init__(memory, store.layout, kv)
        self._cuda, self._store, layout = memory, store, store.layout
        self._scratch, self._mapped = Workspace(memory.allocate_vram), Workspace(memory.allocate_mapped)
        self._pcie_share = pcie_share
        self._extents = memory.allocate_vram(layout.extents.nbytes)
        memory.upload(self._extents, layout.extents)
        self._tables, self._version = memory.allocate_vram(2 * store.vram.nbytes), -1
        self._bell_address = memory.allocate_mapped(_DOORBELL.itemsize)
        self._bell = bytes_at(self._bell_address, _DOORBELL.itemsize).view(_DOORBELL)
        self._host = Host(threads, simd, store)
        # A thread of its own, because a launch may block until the GPU has had its answer.
        self._answerer = ThreadPoolExecutor(1, "doorbell")

    @cached_property
    def _has_misses(self) -> bool:
        return not self._store.vram.all()

    @cached_property
    def _staging(self) -> tuple[int, int]:
        """Its address and its slots."""
        layout = self._store.layout
        slots = min(STAGING_SLOTS, layout.experts) if self._pcie_share and self._store.ram.any() else 0
        return self._cuda.allocate_vram(slots * int(layout.slot_bytes.max())), slots

    def record(self, forward: Forward, width: int, steered: bool = False) -> Program:
        ops = self.op_list(forward, width, steered)
        staged = [self._mapped.take(1, -(-feed.nbytes // 4)) for feed in ops.feeds]
        feeds = [(bytes_at(at.address, feed.nbytes), feed.content) for at, feed in zip(staged, ops.feeds, strict=True)]
        values, routed = self._mapped.take(*ops.output_shape), self._mapped.take(1, math.prod(ops.routed_shape))
        output = ops.view(values.address, routed.address)

        launches, host_steps = self._launches(ops, width)
        copy = self._cuda.copy_later
        work: list[Callable[[], None]] = [
            *(partial(copy, feed.address, at.address, feed.nbytes) for at, feed in zip(staged, ops.feeds, strict=True)),
            *map(prepare, launches),
            partial(copy, values.address, ops.output, values.nbytes),
            partial(copy, routed.address, ops.routed, routed.nbytes),
        ]
        start = self._as_graph(work) if width <= MAX_WINDOW else partial(self._enqueue, work)
        if host_steps:
            start = partial(self._with_host, start, self._host.calls(host_steps))

        def run(tokens: Sequence[int], position: int) -> Output:
            self._upload_tables()
            if ops.predicted is not None:
                ops.predicted.fill(-1)
            for target, content in feeds:
                target[:] = content(tokens, position)
            start()
            self._cuda.stream.synchronize()
            return output

        return run

    def counters(self) -> dict[str, float]:
        return super().counters() | self._host.timers()

    def close(self) -> None:
        self._answerer.shutdown()
        self._host.close()

    def _launches(self, ops: OpList, width: int) -> tuple[list[Launch], list[Experts]]:
        """The GPU's work, and the host's side of each hand-off in it. All layers share these buffers."""
        layout = self._store.layout
        entries = width * layout.used
        moes = [step for step in ops.steps if isinstance(step, Experts)]
        sizes = [(step.parts[0].rows, step.parts[0].cols, step.experts) for step in moes]
        inner, outer, experts = np.max([(1, 1, 1), *sizes], axis=0).tolist()
        needs_host = any(step.layer >= 0 and (self._has_misses or step.ahead.router.data) for step in moes)
        buffers = {
            "tasks": self._scratch.take(2 * experts, TASK_BYTES // 4),
            "task_counts": self._scratch.take(1, TASK_COUNTS),
            "entries": self._scratch.take(entries, 1),
            "on_host": self._scratch.take(entries, 1),
            "hidden": self._scratch.take(entries, inner),
        }
        if needs_host:
            buffers["host_x"] = self._mapped.take(width, outer)
            buffers["host_ids"] = self._mapped.take(entries, 1)
            buffers["host_y"] = self._mapped.take(entries, outer)
        split = Split(
            vram=self._tables,
            pinned=self._tables + self._store.vram.nbytes,
            extents=self._extents,
            staging=self._staging[0],
            staging_slots=self._staging[1],
            # With many tokens to an expert, the copy costs less than the CPU's arithmetic.
            pcie_share=float(self._pcie_share if width <= MAX_WINDOW else 1),
            bell=self._bell_address if needs_host else 0,
            timeout_ns=int(TIMEOUT_S * 1e9),
        )._replace(**{name: buffer.address for name, buffer in buffers.items()})

        launches: list[Launch] = []
        host_steps: list[Experts] = []
        for step in ops.steps:
            if isinstance(step, Experts):
                if needs_host and step.layer >= 0:
                    host_steps.append(step._replace(x=split.host_x, ids=split.host_ids, y=split.host_y, foresight=0))
                    own = split._replace(slot_bytes=int(layout.slot_bytes[step.layer]), ring=len(host_steps))
                else:
                    own = split._replace(staging_slots=0, bell=0)
                start, awaiting = expert_launches(step, own)
                launches += start
            else:
                launches += (awaiting if isinstance(step, Combine) else []) + launches_of(step)
        if needs_host:
            launches.append(Launch(HANDOFF, "finish", (1,), 1, (split.bell,)))
        return launches, host_steps

    def _enqueue(self, work: list[Callable[[], None]]) -> None:
        with self._cuda.stream:
            for item in work:
                item()

    def _as_graph(self, work: list[Callable[[], None]]) -> Callable[[], None]:
        stream = self._cuda.stream
        stream.begin_capture()
        self._enqueue(work)
        graph = stream.end_capture()
        graph.upload(stream)
        return partial(graph.launch, stream)

    def _with_host(self, start: Callable[[], None], calls: Calls) -> None:
        self._bell.fill(0)
        answering = self._answerer.submit(self._host.answer, calls, self._bell_address, TIMEOUT_S)
        try:
            start()
        except BaseException:
            self._bell["finished"] = 1
            raise
        finally:
            wait([answering])  # asleep, which leaves this core to the pool
            self._cuda.stream.synchronize()
        answering.result()
        if self._bell["timed_out"][0]:
            raise StrataError(f"The CPU pool did not answer the GPU within {TIMEOUT_S:g} s.")

    def _upload_tables(self) -> None:
        store = self._store
        if self._version != store.version:
            pinned = np.maximum(self._cuda.device_addresses(store.ram.view(np.int64)), (store.ram != 0) * PAGEABLE)
            self._cuda.upload(self._tables, np.stack([store.vram.view(np.int64), pinned]))
            self._version = store.version
