"""What a machine takes for each part of a window: measured when a trace is recorded, and added up in a replay."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strata.backends.pool_rate import pool_work
from strata.engine.settings import Settings
from strata.tiers.residency import Tier
from strata.tiers.store import TieredStore

_BURST, _TRIALS = 4, 100
_WORK = 12  # bytes computed beside each byte read, so that both take about as long
Bytes = list[float]


@dataclass(frozen=True)
class Rates:
    """In seconds. Those of bytes are per byte."""

    window: float  # all of a window that placement does not change
    compute: float  # of an expert's bytes outside VRAM, or of any expert's without a GPU
    copy: float
    submit: float  # the host's own work to start a read
    transfer: float  # with the disk's queue kept full
    latency: float  # that a lone read takes beyond its transfer
    drag: float  # the share of a transfer by which it slows computing down
    together: float  # 1 if queued reads all land with the last, as on some virtual disks; 0 if one after another

    def pass_s(self, resident: Bytes, from_file: Bytes, missed: Bytes, ahead: Bytes) -> float:
        """From each layer's bytes: computed from memory and from the file; read on demand, and a layer earlier."""
        now = disk_free = predicted_land = 0.0
        for held, late, demand, following in zip(resident, from_file, missed, [*ahead[1:], 0], strict=True):
            ready = predicted_land if late > demand else now
            if demand or following:
                now += self.submit * (demand + following)
                own = max(now + self.latency, disk_free) + self.transfer * demand
                disk_free = predicted_land = own + self.transfer * following
                ready = max(ready, own + self.together * (disk_free - own)) if demand else ready
            after = self.compute * late * self.together
            work = self.compute * (held + late) - after + self.drag * self.transfer * (demand + following)
            now = max(now + work, ready) + after + self.window / len(resident)
        return now


def measure_rates(
    store: TieredStore, settings: Settings, totals: dict[str, float], decode_s: float, computed_bytes: float
) -> Rates:
    """`totals` are the engine's counters over that much decoding."""
    size = int(store.layout.slot_bytes[0])
    disk = _time_disk(store, settings, size)
    read_s = (
        (totals["demand_reads"] + totals["prefetch_reads"]) * size * (disk["submit"] + disk["drag"] * disk["transfer"])
    )
    host_s = totals["host_pool_ms"] / 1e3
    return Rates(
        window=max(decode_s - host_s - totals["tiering_ms"] / 1e3, 0) / max(totals["windows"], 1),
        compute=max(host_s - totals["file_wait_ms"] / 1e3 - read_s, 0) / max(computed_bytes, 1),
        copy=_copy_s(store, size) / size,
        **disk,
    )


def _time_disk(store: TieredStore, settings: Settings, size: int) -> dict[str, float]:
    """Reads as a layer does, beside a pool that is awake."""
    layout, random = store.layout, np.random.default_rng(0)
    firsts = np.flatnonzero(layout.slot_bytes == size) * layout.experts
    burst = min(_BURST, int((store.spares.table["bytes"] == size).sum()))

    def read(count: int, meanwhile: Callable[[], object] = lambda: None) -> tuple[float, float, float]:
        experts = random.choice(firsts) + random.permutation(layout.experts)[:count]
        return store.file.time_reads(experts.tolist(), meanwhile)

    with pool_work(settings.threads, settings.simd, _WORK * burst * size) as work_s:
        trials = [(work_s(), read(1)[2], *read(burst), read(burst, work_s)[2]) for _ in range(_TRIALS)]
    work, lone, submit, first, whole, both = np.median(trials, axis=0).tolist()
    transfer = min(max(whole - lone, 0) / max(burst - 1, 1), lone)
    return {
        "submit": submit / burst / size,
        "transfer": transfer / size,
        "latency": lone - transfer,
        "drag": float(np.clip((both - max(work + submit, whole)) / whole, 0, 1)),
        "together": float(np.clip((first - lone) / max(whole - lone, 1e-9), 0, 1)),
    }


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
    return statistics.median(seconds)
