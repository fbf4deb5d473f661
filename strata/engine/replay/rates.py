"""What a machine takes for each part of a window: measured when a trace is recorded, and added up in a replay."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.tiers.residency import Tier
from strata.tiers.store import TieredStore

_BURST, _TRIALS = 8, 40


@dataclass(frozen=True)
class Rates:
    """In seconds. Those of bytes are per byte."""

    window: float  # all of a window that placement does not change
    compute: float  # of an expert's bytes outside VRAM, or of any expert's without a GPU
    copy: float
    submit: float  # the host's own work to start a read
    transfer: float  # with the disk's queue kept full
    latency: float  # that a lone read takes beyond its transfer

    def pass_s(self, computed: NDArray[np.float64], missed: NDArray[np.float64], ahead: NDArray[np.float64]) -> float:
        """From each layer's bytes: computed, read on demand, and read on a prediction a layer earlier."""
        work = self.compute * computed + self.submit * (missed + ahead)
        head_start = np.roll(work, 1) + self.window / len(work)
        backlog = np.maximum(0, self.latency + self.transfer * ahead - head_start) * (ahead > 0)
        landed = np.maximum(backlog, self.latency * (missed > 0)) + self.transfer * missed
        return self.window + float(np.maximum(work, landed).sum())


def measure_rates(store: TieredStore, totals: dict[str, float], decode_s: float, computed_bytes: float) -> Rates:
    """`totals` are the engine's counters over that much decoding. The disk is timed as a pass reads it."""
    layout, random = store.layout, np.random.default_rng(0)
    size = int(layout.slot_bytes[0])
    layers = np.flatnonzero(layout.slot_bytes == size)
    count = min(_BURST, int((store.spares.table["bytes"] == size).sum()))

    def burst(reads: int) -> tuple[float, float]:
        first = random.choice(layers) * layout.experts
        return store.file.time_reads(
            (first + random.choice(layout.experts, reads, replace=reads > layout.experts)).tolist()
        )

    lone_s, (submit_s, burst_s) = (
        np.mean([burst(1)[1] for _ in range(_TRIALS)]),
        np.mean([burst(count) for _ in range(_TRIALS)], 0),
    )
    transfer_s = min(max(burst_s - lone_s, 0) / max(count - 1, 1), lone_s)
    read_bytes = (totals["demand_reads"] + totals["prefetch_reads"]) * float(layout.slot_bytes.mean())
    host_s = totals.get("host_pool_ms", 0) / 1e3
    busy_s = host_s - totals.get("file_wait_ms", 0) / 1e3 - read_bytes * submit_s / count / size
    return Rates(
        window=max(decode_s - host_s - totals["tiering_ms"] / 1e3, 0) / max(totals["windows"], 1),
        compute=max(busy_s, totals.get("cpu_expert_ms", 0) / 1e3) / max(computed_bytes, 1),
        copy=_copy_s(store, size) / size,
        submit=float(submit_s) / count / size,
        transfer=float(transfer_s) / size,
        latency=float(lone_s - transfer_s),
    )


def _copy_s(store: TieredStore, size: int) -> float:
    """Out of the fastest tier that has such slots, into a spare one."""
    same_size = (store.layout.slot_bytes == size)[:, None]
    slots = [
        table[(store.tiers == tier) & same_size] for tier, table in [(Tier.VRAM, store.vram), (Tier.RAM, store.ram)]
    ]
    spares = store.spares.table["slot"][store.spares.table["bytes"] == size]
    seconds = []
    for source in next(each for each in [*slots, spares] if each.size)[:_TRIALS].tolist():
        start = time.perf_counter()
        store.copy(store.spares.lodgings[size][0], source, size)
        seconds.append(time.perf_counter() - start)
    return statistics.mean(seconds)
