"""The `cpu` backend: the native pool replays a pass's op list in one call."""

from collections.abc import Sequence

from strata.backends.host import Host
from strata.backends.memory import Memory, bytes_at
from strata.backends.ops import ExpertStore, Forward, Output, Program
from strata.backends.recording import RecordingBackend
from strata.backends.shapes import KvOptions


class CpuBackend(RecordingBackend):
    def __init__(self, memory: Memory, store: ExpertStore, threads: int, simd: str, kv: KvOptions) -> None:
        super().__init__(memory, store.layout, kv)
        self._host = Host(threads, simd, store)

    def record(self, forward: Forward, width: int, steered: bool = False) -> Program:
        ops = self.op_list(forward, width, steered)
        calls = self._host.calls(ops.steps)
        feeds = [(bytes_at(feed.address, feed.nbytes), feed.content) for feed in ops.feeds]
        output = ops.view(ops.output, ops.routed)

        def run(tokens: Sequence[int], position: int) -> Output:
            if ops.predicted is not None:
                ops.predicted.fill(-1)
            for target, content in feeds:
                target[:] = content(tokens, position)
            self._host.replay(calls)
            return output

        return run

    def counters(self) -> dict[str, float]:
        return super().counters() | {name: ms for name, ms in self._host.timers().items() if name != "gpu_reach_ms"}

    def close(self) -> None:
        self._host.close()
