"""One layer's experts on the GPU.

It is one chain, because graph branches need not overlap and no kernel may wait on another stream.
"""

from typing import NamedTuple

from strata.backends.cuda.launches import THREADS, Launch, Tiling
from strata.backends.cuda.modules import Module
from strata.backends.steps import Experts

HANDOFF = Module("handoff.cu")
STAGING_SLOTS = 32  # the most experts of one layer that cross PCIe in one pass
TASK_BYTES, TASK_COUNTS, PAGEABLE = 40, 5, 1  # as in kernels/cuda/split.cuh
_IN_VRAM, _OVER_PCIE = 0, 1
_GATHER_BLOCKS, _COLLECT_BLOCKS = 128, 16


class Split(NamedTuple):
    """As Split in kernels/cuda/split.cuh."""

    vram: int = 0
    pinned: int = 0
    extents: int = 0
    tasks: int = 0
    task_counts: int = 0
    entries: int = 0
    on_host: int = 0
    hidden: int = 0
    staging: int = 0
    staging_slots: int = 0
    slot_bytes: int = 0
    pcie_share: float = 0.0
    bell: int = 0
    host_x: int = 0
    host_ids: int = 0
    host_y: int = 0
    ring: int = 0
    timeout_ns: int = 0


def expert_launches(step: Experts, split: Split) -> tuple[list[Launch], list[Launch]]:
    """The GPU's own work; and what follows the shared expert: copies ahead, and the wait for the host.

    Without a doorbell, every expert must be in VRAM.
    """
    gate, up, down = step.parts
    tiling = Tiling.of(step.tokens, *step.parts)
    module = tiling.module(
        "experts.cu", GATE_WEIGHTS=gate.format_name, UP_WEIGHTS=up.format_name, DOWN_WEIGHTS=down.format_name
    )
    entries = step.tokens * step.used
    most = min(step.experts, entries)
    # Enough blocks for an expert with twice the mean number of tokens to take one tile each.
    sharers = tiling.tiles(2 * entries // step.experts + 1) if tiling.tensor_cores else 1

    def compute(worker: int, tasks: int) -> list[Launch]:
        return [
            Launch(module, kernel, (tiling.bands(rows), tasks, sharers), tiling.threads, (step, split, worker))
            for kernel, rows in [("gate_and_up", gate.rows), ("down", down.rows)]
        ]

    chain = [Launch(HANDOFF, "dispatch", (1,), THREADS, (step, split)), *compute(_IN_VRAM, most)]
    if split.staging_slots:
        chain.append(Launch(HANDOFF, "gather", (_GATHER_BLOCKS,), THREADS, (step, split)))
        chain += compute(_OVER_PCIE, min(most, split.staging_slots))
    later = [("invite", 1), ("copy_guests", _GATHER_BLOCKS)] if step.foresight and step.ahead.ids else []
    later += [("collect", min(entries, _COLLECT_BLOCKS))] if split.bell else []
    return chain, [Launch(HANDOFF, kernel, (blocks,), THREADS, (step, split)) for kernel, blocks in later]
