"""The memory of the VRAM cache, which kernels/cuda/cache.cuh runs with no help from the host."""

from typing import NamedTuple

import numpy as np

from strata.backends.memory import Memory
from strata.pack.experts import ExpertSizes


class Cache(NamedTuple):
    """As Cache in kernels/cuda/split.cuh."""

    slots: int = 0
    tenants: int = 0
    heat: int = 0
    slot_count: int = 0
    slot_bytes: int = 0


def allocate_caches(memory: Memory, layout: ExpertSizes, slots: int) -> list[Cache]:
    """An empty one for each layer."""
    if not slots:
        return [Cache(slot_bytes=size) for size in layout.slot_bytes.tolist()]
    tenants, heat = np.full((layout.layers, slots), -1, np.int32), np.zeros(layout.shape, np.float32)
    starts = []
    for table in (tenants, heat):
        address = memory.allocate_vram(table.nbytes)
        memory.upload(address, table)
        starts.append(address + table[0].nbytes * np.arange(layout.layers))
    sizes = slots * layout.slot_bytes
    first_slots = memory.allocate_vram(int(sizes.sum())) + sizes.cumsum() - sizes
    by_layer = np.stack([first_slots, *starts, np.full(layout.layers, slots), layout.slot_bytes], axis=1)
    return [Cache(*fields) for fields in by_layer.tolist()]
