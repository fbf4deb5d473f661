"""What the `cpu` and `cuda` backends share: weights and state in raw memory, and passes as op lists."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.backends import steps
from strata.backends.memory import Memory, bytes_at
from strata.backends.ops import Forward, Output
from strata.backends.recorder import Feed, Recorder, State, Vector
from strata.backends.shapes import AttentionShape, IndexerShape, StateShape
from strata.backends.workspace import Buffer, Workspace
from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor


@dataclass(frozen=True)
class OpList:
    """The steps read all that varies from memory, so the list serves every pass of its width."""

    feeds: list[Feed]
    steps: list[steps.Step]
    output: int
    output_shape: tuple[int, int]
    routed: int
    routed_shape: tuple[int, int, int]

    def view(self, output: int, routed: int) -> Output:
        """The results, given the host addresses where they will be."""
        return Output(
            bytes_at(output, 4 * math.prod(self.output_shape)).view(np.float32).reshape(self.output_shape),
            bytes_at(routed, 4 * math.prod(self.routed_shape)).view(np.int32).reshape(self.routed_shape),
        )


class RecordingBackend:
    def __init__(self, memory: Memory, layout: ExpertLayout) -> None:
        self._memory, self._layout = memory, layout
        # A feed is written before the first step, so it can share no block with an activation.
        self._activations, self._feeds = Workspace(memory.allocate_vram), Workspace(memory.allocate_vram)

    def matrix(self, tensor: Tensor) -> steps.Matrix:
        return steps.Matrix.of(tensor, self._memory.place(tensor))

    def vector(self, values: NDArray[np.float32]) -> Vector:
        address = self._memory.allocate_vram(values.nbytes)
        self._memory.upload(address, np.ascontiguousarray(values))
        return Vector(address, values.size)

    def state(self, shape: StateShape, positions: int) -> State:
        buffers = {
            name: self._memory.allocate_vram(size, sparse=True) for name, size in shape.buffers(positions).items()
        }
        rope = steps.Rope()
        if isinstance(shape, AttentionShape | IndexerShape):
            rope = steps.Rope(*self.vector(shape.rope.frequencies()), shape.rope.neighbours)
        return State(shape, positions, buffers, rope)

    def op_list(self, forward: Forward, width: int) -> OpList:
        recorder = Recorder(self._activations, self._feeds, self._layout, width)
        output: Buffer = forward(recorder)
        routed_shape = (self._layout.layers, width, self._layout.used)
        return OpList(
            recorder.feeds,
            recorder.steps,
            output.address,
            (output.rows, output.width),
            recorder.routed.address,
            routed_shape,
        )
