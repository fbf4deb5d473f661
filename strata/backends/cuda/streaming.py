"""A prompt chunk's experts. The GPU computes those outside VRAM as they come through the ring, and the CPU helps."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from strata.backends.cuda.compiler import Kernel
from strata.backends.cuda.doorbell import Doorbell
from strata.backends.cuda.experts import collect_launches, group_launch, listed_launches
from strata.backends.cuda.memory import CudaMemory
from strata.backends.cuda.ring import Ring, RingShape
from strata.backends.cuda.structs import MoeArgs, Place
from strata.backends.cuda.transfer import exact_pairs, for_the_cpu
from strata.backends.memory import address_of, bytes_at
from strata.backends.ops import ExpertStore
from strata.backends.steps import Experts
from strata.backends.workspace import Workspace
from strata.platform.structs import dtype_of

# The link fills about so much of the ring while a chunk's dense layers run, and more the longer that is.
_AHEAD_SEGMENTS, _TOKENS_PER_SEGMENT = 2, 320
_PAIRS_PER_GUESS = 16  # Fewer make a guess a waste.


class StreamedPass:
    def __init__(
        self,
        store: ExpertStore,
        memory: CudaMemory,
        ring: Ring,
        bell: Doorbell,
        mapped: Workspace,
        steps: list[Experts],
    ) -> None:
        self._store, self._memory, self._ring, self._bell = store, memory, ring, bell
        self._steps = {step.layer: step for step in steps}
        self._first, self._next = steps[0].layer, dict(pairwise(step.layer for step in steps))
        shape, id_bytes = store.layout.shape, 4 * steps[0].tokens * steps[0].top_k
        place_bytes = store.vram.size * dtype_of(Place).itemsize
        # A layer's places list the experts in VRAM, then those that are streamed, and then the others.
        self._places = bytes_at(mapped.take(place_bytes), place_bytes).view(dtype_of(Place)).reshape(shape)
        self._ids = bytes_at(mapped.take(id_bytes), id_bytes).view(np.int32)
        self._resident = self._listed = 0  # Both count places of the layer that comes next.

    def layer(self, step: Experts, moe: MoeArgs) -> Callable[[], None]:
        """Compiles a step's kernels, and returns the function that runs it."""
        for launch in listed_launches(step, moe, 0, 1):
            Kernel(launch)
        group = Kernel(group_launch(step, moe, address_of(self._places[step.layer])))
        return partial(self._compute, step, moe, group)

    def run(self, start: Callable[[], None]) -> None:
        try:
            self._open(self._first)
            start()
        finally:
            self._ring.settle()

    def _open(self, layer: int) -> None:
        vram, ids, slots = self._store.vram[layer], self._places["id"][layer], self._places["slot"][layer]
        ids[:] = likeliest_first(vram, self._store.ram[layer])
        slots[:] = vram[ids]
        self._resident = self._listed = int(np.count_nonzero(vram))
        self._send(layer, self._guesses(self._steps[layer], ids[self._resident :]))

    def _guesses(self, step: Experts, outside: NDArray[np.int64]) -> int:
        """Returns how many of the likeliest experts to send while the dense layers run, before any is routed."""
        shape, size = RingShape.of(self._store.layout, step.tokens), int(self._store.layout.slot_bytes[step.layer])
        if not exact_pairs(step.tokens, step.experts, step.top_k):
            return shape.slots(size)
        likely = int(step.tokens * step.top_k * step.policy.pcie_share / _PAIRS_PER_GUESS)
        in_ram = int(np.count_nonzero(self._store.ram[step.layer, outside]))
        segments = min(_AHEAD_SEGMENTS + step.tokens // _TOKENS_PER_SEGMENT, shape.segments)
        return min(shape._replace(segments=segments).slots(size), likely, in_ram)

    def _send(self, layer: int, most: int) -> None:
        """Starts copying up to `most` of the layer's experts that are not listed yet."""
        ids, slots = (self._places[field][layer, self._listed : self._listed + most] for field in Place._fields)
        pins = self._memory.pins_of(self._store.ram[layer, ids].view(np.int64))
        slots[:] = self._ring.load(layer * self._store.layout.experts + ids, pins)
        self._listed += len(ids)

    def _send_routed(self, step: Experts, moe: MoeArgs) -> None:
        """Waits for the layer's routing, and shares out the experts that are not listed yet."""
        pairs = self._ids[: step.tokens * step.top_k]  # The last layer may have fewer tokens than the first.
        self._memory.kernels.copy(address_of(pairs), step.ids, pairs.nbytes)
        if moe.bell:
            self._memory.kernels.copy(moe.host_x, step.x, 4 * step.tokens * step.parts[0].cols)
        self._memory.stream.synchronize()
        ids, counts = self._places["id"][step.layer, self._listed :], np.bincount(pairs, minlength=step.experts)
        crosses = counts[ids] > 0
        if moe.bell:
            crosses &= ~self._call_host(step, moe, pairs, ids[crosses], counts)[ids]
        ids[:] = np.concatenate([ids[crosses], ids[~crosses]])
        self._send(step.layer, int(crosses.sum()))

    def _call_host(
        self, step: Experts, moe: MoeArgs, pairs: NDArray[np.int32], routed: NDArray[np.int64], counts: NDArray[np.intp]
    ) -> NDArray[np.bool_]:
        """Returns which experts the CPU takes. It is called even for none, so that its wait does not time out."""
        is_exact = counts[routed] <= exact_pairs(step.tokens, step.experts, step.top_k)
        eligible = is_exact & (self._store.ram[step.layer, routed] > 0)
        on_cpu = np.zeros(step.experts, bool)
        on_cpu[routed[for_the_cpu(counts[routed], eligible, step.policy.pcie_share)]] = True
        bytes_at(moe.host_ids, pairs.nbytes).view(np.int32)[:] = np.where(on_cpu[pairs], pairs, -1)
        self._bell.ring(moe.call)
        return on_cpu

    def _compute(self, step: Experts, moe: MoeArgs, group: Callable[[], None]) -> None:
        if waits := self._listed < step.experts:
            self._send_routed(step, moe)
        group()
        first, streamed = self._resident, self._listed - self._resident
        for launch in listed_launches(step, moe, 0, first) if first else ():
            Kernel(launch)()
        if step.layer in self._next:
            self._open(self._next[step.layer])
        for count in self._ring.arrivals(streamed):
            for launch in listed_launches(step, moe, first, count):
                Kernel(launch)()
            first += count
        if waits and moe.bell:
            [collect] = map(Kernel, collect_launches(step, moe))
            self._bell.await_answer()
            collect()


def likeliest_first(vram: NDArray[np.uint64], ram: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Orders a layer's experts by tier and address. RAM is filled from hot to cold, and neighbours share a copy."""
    return np.lexsort((ram, ram == 0, vram == 0))
