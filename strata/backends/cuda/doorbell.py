"""The host's side of a pass in which the CPU pool helps. kernels/cuda/handoff.cu has the GPU's."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from strata.backends import structs
from strata.backends.cuda.experts import HANDOFF, host_buffers
from strata.backends.cuda.launches import Launch
from strata.backends.cuda.memory import CudaMemory
from strata.backends.cuda.ring import Mark
from strata.backends.cuda.structs import MoeArgs
from strata.backends.host import Calls, Host
from strata.backends.memory import bytes_at
from strata.backends.steps import Experts
from strata.errors import StrataError
from strata.pack.experts import ExpertLayout
from strata.platform.structs import dtype_of

TIMEOUT_S = 60.0  # Each side waits this long for the other.
_FLAGS = dtype_of(structs.Doorbell)


class Doorbell:
    def __init__(self, memory: CudaMemory, layout: ExpertLayout, host: Host, chunk: int) -> None:
        self._memory, self._host = memory, host
        self._address = memory.allocate_mapped(_FLAGS.itemsize)
        self._flags = bytes_at(self._address, _FLAGS.itemsize).view(_FLAGS)
        self.finish = Launch(HANDOFF, "finish", (1,), 1, (self._address,))  # It follows a pass's last layer.
        sizes = host_buffers(layout, chunk)
        self._buffers: dict[str, Any] = {name: memory.allocate_mapped(size) for name, size in sizes.items()}
        # A launch may block until the GPU has had its answer. The caller answers, so its core stays awake.
        self._launcher = ThreadPoolExecutor(1, "launcher")

    def attached(self, moe: MoeArgs, call: int) -> MoeArgs:
        """Returns `moe` with the doorbell's fields set. `call` numbers the pass's MoE layers, from 1."""
        return moe._replace(bell=self._address, call=call, timeout_ns=int(TIMEOUT_S * 1e9), **self._buffers)

    def answering(self, start: Callable[[], None], steps: list[Experts]) -> Callable[[], None]:
        """Returns a function that runs the pass that `start` launches, and computes the host's part of `steps`."""
        x, ids, y = (self._buffers[name] for name in ("host_x", "host_ids", "host_y"))
        return partial(self._run, start, self._host.calls([s._replace(x=x, ids=ids, y=y, served=0) for s in steps]))

    def ring(self, call: int) -> None:
        """Calls the host in the GPU's stead, once its inputs are in place."""
        self._flags["called"] = call

    def close(self) -> None:
        self._launcher.shutdown()

    def _run(self, start: Callable[[], None], calls: Calls) -> None:
        self._flags.fill(0)
        launching = self._launcher.submit(self._launch, start)
        # The Windows driver, also under WSL2, holds launches back until someone waits for them. This wait sleeps.
        self._launcher.submit(lambda: launching.result().synchronize())
        try:
            self._host.answer(calls, self._address, TIMEOUT_S)
        finally:
            wait([launching])
            self._memory.stream.synchronize()
        launching.result()
        if self._flags["timed_out"][0]:
            raise StrataError(f"The CPU pool did not answer the GPU within {TIMEOUT_S:g} s.")

    def _launch(self, start: Callable[[], None]) -> Mark:
        try:
            start()
            return self._memory.kernels.mark()
        except BaseException:
            try:
                self._memory.stream.synchronize()  # What has been launched may still need the host's answers.
            finally:
                self._flags["finished"] = 1
            raise
