"""The `cpu` backend: the native pool replays a pass's op list in one call."""

from collections.abc import Sequence

from strata.backends.host import Host
from strata.backends.memory import Memory, bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program
from strata.backends.recording import RecordingBackend


class CpuBackend(RecordingBackend):
    def __init__(self, memory: Memory, store: ExpertStore, threads: int, simd: str) -> None:
        super().__init__(memory, store.layout)
        self._store = store
        self._slots, self._version = store.vram | store.ram, store.version
        self._host = Host(threads, simd, store.file, self._slots)

    def record(self, forward: Forward, width: int) -> Program:
        ops = self.op_list(forward, width)
        calls = self._host.calls(ops.steps)
        feeds = [(bytes_at(feed.address, feed.nbytes), feed.content) for feed in ops.feeds]
        output = ops.view(ops.output, ops.routed)

        def run(tokens: Sequence[int], position: int) -> Output:
            if self._version != self._store.version:
                self._slots[:], self._version = self._store.vram | self._store.ram, self._store.version
            for target, content in feeds:
                target[:] = content(tokens, position)
            self._host.replay(calls)
            return output

        return run

    def timers(self) -> dict[str, float]:
        return {name: ms for name, ms in self._host.timers().items() if name != "gpu_reach"}

    def close(self) -> None:
        self._host.close()
