"""The memory behind Foresight: spare VRAM slots, and the table that native code keeps of them."""

import numpy as np

from strata.backends.memory import Memory, address_of
from strata.backends.steering import GuestRules
from strata.pack.experts import ExpertLayout

# As Guest in kernels/foresight.h.
_GUEST = np.dtype([(name, np.int64) for name in ("slot", "source", "bytes", "id", "last_window")])


def guest_bytes(layout: ExpertLayout, slots: int) -> int:
    """The first layer is never predicted."""
    return slots * int(layout.slot_bytes[1:].sum())


class GuestSlots:
    def __init__(self, memory: Memory, layout: ExpertLayout, rules: GuestRules) -> None:
        self._memory = memory
        guests = np.zeros((layout.layers, rules.slots), _GUEST)
        guests["bytes"][1:], guests["id"], guests["last_window"] = layout.slot_bytes[1:, None], -1, -rules.depth
        ends = memory.allocate_vram(guest_bytes(layout, rules.slots)) + guests["bytes"].cumsum().reshape(guests.shape)
        guests["slot"] = ends - guests["bytes"]
        table = memory.allocate_vram(guests.nbytes)
        memory.upload(table, guests)
        state = np.array([0, 0, 0, 0, rules.slots, rules.budget, rules.depth, table], np.int64)  # as Foresight there
        self.address = memory.allocate_vram(state.nbytes)
        memory.upload(self.address, state)

    def counters(self) -> dict[str, float]:
        counts = np.zeros(2, np.int64)
        self._memory.copy(address_of(counts), self.address, counts.nbytes)
        return {"foresight_copies": int(counts[0]), "foresight_hits": int(counts[1])}
