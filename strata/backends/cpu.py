"""The `cpu` backend: the native pool replays a pass's op list in one call."""

import math
from collections.abc import Sequence

import numpy as np

from strata.backends.host import Host
from strata.backends.memory import Memory, bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program
from strata.backends.recorder import RecordingBackend


class CpuBackend(RecordingBackend):
    def __init__(self, memory: Memory, store: ExpertStore, threads: int, simd: str) -> None:
        super().__init__(memory, store)
        self._slots, self._version = store.vram | store.ram, store.version
        self._host = Host(threads, simd, store.file, self._slots)

    def record(self, forward: Forward, width: int) -> Program:
        ops = self._op_list(forward, width)
        calls = self._host.calls(ops.steps)
        inputs = bytes_at(ops.inputs, 4 * (1 + width)).view(np.int32)
        output = Output(
            bytes_at(ops.output, 4 * math.prod(ops.output_shape)).view(np.float32).reshape(ops.output_shape),
            bytes_at(ops.routed, 4 * math.prod(ops.routed_shape)).view(np.int32).reshape(ops.routed_shape),
        )

        def run(tokens: Sequence[int], position: int) -> Output:
            if self._version != self._store.version:
                self._slots[:], self._version = self._store.vram | self._store.ram, self._store.version
            inputs[:] = position, *tokens
            self._host.replay(calls)
            return output

        return run

    def timers(self) -> dict[str, float]:
        return {name: ms for name, ms in self._host.timers().items() if name != "gpu_reach"}

    def close(self) -> None:
        self._host.close()
