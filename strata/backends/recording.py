"""What the `cpu` and `cuda` backends share: weights and state in raw memory, and passes as op lists."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.backends import steps
from strata.backends.foresight import GuestSlots
from strata.backends.kv_cache import allocate_cache
from strata.backends.memory import Memory, address_of, bytes_at
from strata.backends.ops import Forward, Output
from strata.backends.recorder import Feed, Recorder, Shelf, State, Steer, Vector
from strata.backends.shapes import MAX_WINDOW, AttentionShape, IndexerShape, KvOptions, StateShape
from strata.backends.steering import Steering
from strata.backends.workspace import Buffer, Workspace
from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor

_BY_POSITION = ("block_keys",)  # state buffers that a checkpoint leaves out, as it does the KV cache


@dataclass(frozen=True)
class OpList:
    """The steps read all that varies from memory, so the list serves every pass of its width."""

    feeds: list[Feed]
    steps: list[steps.Step]
    output: int
    output_shape: tuple[int, int]
    routed: int
    routed_shape: tuple[int, int, int]
    predicted: NDArray[np.int32] | None  # in host memory. Fill it with -1 before a pass.

    def view(self, output: int, routed: int) -> Output:
        """The results, given the host addresses where they will be."""
        return Output(
            bytes_at(output, 4 * math.prod(self.output_shape)).view(np.float32).reshape(self.output_shape),
            _ids_at(routed, self.routed_shape),
            self.predicted,
        )


class RecordingBackend:
    def __init__(self, memory: Memory, layout: ExpertLayout, kv: KvOptions, overlaps: bool = False) -> None:
        """`overlaps` says that a window's steps may be fused, or run side by side."""
        self._memory, self._layout, self._kv, self._overlaps = memory, layout, kv, overlaps
        self._matrices: dict[Tensor, steps.Matrix] = {}
        self._recurrent: list[tuple[int, int]] = []  # (address, bytes) of all that a checkpoint holds
        self._steer, self._host_routers = Steer(), list[NDArray[np.uint8]]()
        self._guests: GuestSlots | None = None
        # A feed may be written before the first step, so it can share no block with an activation.
        self._activations, self._feeds = Workspace(memory.allocate_vram), Workspace(memory.allocate_vram)

    def matrix(self, tensor: Tensor) -> steps.Matrix:
        if tensor not in self._matrices:
            self._matrices[tensor] = steps.Matrix.of(tensor, self._memory.place(tensor))
        return self._matrices[tensor]

    def vector(self, values: NDArray[np.float32]) -> Vector:
        address = self._memory.allocate_vram(values.nbytes)
        self._memory.upload(address, np.ascontiguousarray(values))
        return Vector(address, values.size)

    def state(self, shape: StateShape, positions: int) -> State:
        rope = steps.Rope()
        if isinstance(shape, AttentionShape | IndexerShape):
            rope = steps.Rope(*self.vector(shape.rope.frequencies()), shape.rope.neighbours)
        if isinstance(shape, AttentionShape):
            return State(shape, positions, {}, rope, allocate_cache(self._memory, shape, positions, self._kv))
        sizes = shape.buffers(positions)
        buffers = {name: self._memory.allocate_vram(size, sparse=True) for name, size in sizes.items()}
        self._recurrent += [(buffers[name], size) for name, size in sizes.items() if name not in _BY_POSITION]
        return State(shape, positions, buffers, rope, steps.KvCache())

    def shelf(self, rows: int, width: int) -> Shelf:
        shelf = Shelf(self._memory.allocate_vram(4 * rows * width), rows, width)
        self._recurrent.append((shelf.address, 4 * width))
        return shelf

    def checkpoint(self) -> list[NDArray[np.uint8]]:
        copies = [np.empty(size, np.uint8) for _, size in self._recurrent]
        for copy, (address, size) in zip(copies, self._recurrent, strict=True):
            self._memory.copy(address_of(copy), address, size)
        return copies

    def restore(self, checkpoint: list[NDArray[np.uint8]]) -> None:
        for copy, (address, _) in zip(checkpoint, self._recurrent, strict=True):
            self._memory.upload(address, copy)

    def steer(self, steering: Steering) -> None:
        if steering.on_host_thread:
            self._host_routers = [router.read() for router in steering.routers]
            routers = list(map(steps.Matrix.of, steering.routers, map(address_of, self._host_routers)))
        else:
            routers = list(map(self.matrix, steering.routers))
        predicted = self._memory.allocate_mapped(4 * len(routers) * MAX_WINDOW * self._layout.used) if routers else 0
        self._guests = GuestSlots(self._memory, self._layout, steering.guests) if steering.guests else None
        foresight = self._guests.address if self._guests else 0
        self._steer = Steer(steering.skip_rank, routers, steering.on_host_thread, predicted, foresight)

    def counters(self) -> dict[str, float]:
        return self._guests.counters() if self._guests else {}

    def op_list(self, forward: Forward, width: int, steered: bool = False) -> OpList:
        assert not steered or width <= MAX_WINDOW
        steer = self._steer if steered else Steer()
        apart = self._overlaps and width <= MAX_WINDOW
        recorder = Recorder(self._activations, self._feeds, self._layout, width, steer, apart)
        output: Buffer = forward(recorder)
        routed_shape = (self._layout.layers, width, self._layout.used)
        return OpList(
            recorder.feeds,
            recorder.steps,
            output.address,
            (output.rows, output.width),
            recorder.routed.address,
            routed_shape,
            _ids_at(steer.predicted, routed_shape) if steer.predicted else None,
        )


def _ids_at(address: int, shape: tuple[int, int, int]) -> NDArray[np.int32]:
    return bytes_at(address, 4 * math.prod(shape)).view(np.int32).reshape(shape)
