"""A prompt chunk in which the GPU computes every expert, those outside VRAM as they come through the ring."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from strata.backends.cuda.compiler import Kernel
from strata.backends.cuda.experts import Split, line_up_launch, listed_launches
from strata.backends.cuda.memory import CudaMemory
from strata.backends.cuda.ring import Ring
from strata.backends.memory import address_of, bytes_at
from strata.backends.ops import ExpertStore
from strata.backends.steps import Experts
from strata.backends.workspace import Workspace

_LAYERS_AHEAD = 2  # more than the ring holds. Listing them all at once would keep the GPU waiting.


class StreamedPass:
    def __init__(
        self, store: ExpertStore, memory: CudaMemory, ring: Ring, mapped: Workspace, steps: list[Experts], ahead: bool
    ) -> None:
        """With `ahead`, every expert crosses. Otherwise each layer waits to see which of them are routed."""
        self._store, self._memory, self._ring, self._ahead = store, memory, ring, ahead
        self._unloaded: Iterator[int] = iter(())
        self._layers = [step.layer for step in steps]
        experts, entries = store.layout.experts, steps[0].tokens * steps[0].used
        places, ids = mapped.take(store.layout.layers, 4 * experts), mapped.take(1 if ahead else entries, 1)
        # As Place in kernels/cuda/line_up.cu.
        self._places = bytes_at(places.address, places.nbytes).view(np.int64).reshape(-1, experts, 2)
        self._ids = bytes_at(ids.address, ids.nbytes).view(np.int32)
        self._counts: dict[int, tuple[int, int]] = {}  # by layer: the experts in VRAM, and those in the ring

    def layer(self, step: Experts, split: Split) -> Callable[[], None]:
        """The work of one of the steps."""
        for launch in listed_launches(step, split, 0, 1):
            Kernel(launch)
        line_up = Kernel(line_up_launch(step, split, address_of(self._places[step.layer])))
        return partial(self._compute, step, split, line_up)

    def run(self, start: Callable[[], None]) -> None:
        try:
            self._unloaded = iter(self._layers if self._ahead else ())
            self._load_whole(_LAYERS_AHEAD)
            start()
        finally:
            self._ring.settle()

    def _load_whole(self, layers: int) -> None:
        for layer in islice(self._unloaded, layers):
            self._load(layer, np.ones(self._store.layout.experts, bool))

    def _load(self, layer: int, wanted: NDArray[np.bool_]) -> None:
        """Lists the experts in VRAM, then those that cross, as they lie in the file or in RAM, and then the others."""
        vram, ram = self._store.vram[layer].view(np.int64), self._store.ram[layer].view(np.int64)
        resident, crossing = np.flatnonzero(wanted & (vram != 0)), np.flatnonzero(wanted & (vram == 0))
        crossing = crossing[ram[crossing].argsort(kind="stable")]
        ids, slots = self._places[layer].T
        ids[:] = np.concatenate([resident, crossing, np.flatnonzero(~wanted)])
        slots[:] = vram[ids]
        pins = self._memory.pins_of(ram[crossing])
        slots[resident.size :][: crossing.size] = self._ring.load(layer * vram.size + crossing, pins)
        self._counts[layer] = resident.size, crossing.size

    def _compute(self, step: Experts, split: Split, line_up: Callable[[], None]) -> None:
        if not self._ahead:
            self._memory.kernels.copy(address_of(self._ids), step.ids, self._ids.nbytes)
            self._memory.stream.synchronize()
            self._load(step.layer, np.bincount(self._ids, minlength=step.experts) > 0)
        self._load_whole(1)
        line_up()
        first, crossing = self._counts[step.layer]
        for launch in listed_launches(step, split, 0, first) if first else ():
            Kernel(launch)()
        for count in self._ring.arrivals(crossing):
            for launch in listed_launches(step, split, first, count):
                Kernel(launch)()
            first += count
