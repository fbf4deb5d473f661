"""Settles what is automatic, and adds up what each kind of memory has to hold before anything loads."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from strata.backends.foresight import guest_bytes
from strata.backends.native import supported_simd
from strata.backends.steps import Matrix
from strata.engine.chunk_size import plan_cpu_prefill, plan_gpu_prefill
from strata.engine.footprint import Footprint, footprint
from strata.engine.ledger import Ledger, mib
from strata.engine.machine import Gpu, Machine
from strata.engine.settings import Settings, Wishes
from strata.errors import StrataError
from strata.models.model import Model
from strata.models.mtp import MtpHead
from strata.pack.experts import ExpertLayout, ExpertSizes
from strata.policies.pinning import automatic_pin_mode
from strata.tiers.budget import Budget, start_tiers, tier_bytes
from strata.tiers.residency import Tier
from strata.tiers.spares import spare_bytes

_log = logging.getLogger(__name__)

_RAM_HEADROOM = 4 << 30  # that an automatic budget leaves, or a quarter of what is available if that is less


@dataclass(frozen=True)
class Plan:
    settings: Settings
    layout: ExpertSizes
    ranking: NDArray[np.intp]
    beside: dict[Tier, dict[str, int]]  # the bytes of all but experts, by part

    @property
    def tiers(self) -> NDArray[np.uint8]:
        return start_tiers(self.layout, self.ranking, self.settings.placed_vram, self.settings.ram)

    def __str__(self) -> str:
        lines, tiers = [f"Plan for {self.settings.device}:"], self.tiers
        for tier, name in zip(Tier, ("VRAM", "RAM", "file"), strict=True):
            experts = f"{(tiers == tier).sum():>7,} experts {mib(tier_bytes(self.layout, tiers, tier)):>11}"
            beside = ", ".join(f"{part} {mib(size)}" for part, size in self.beside.get(tier, {}).items() if size)
            lines.append(f"  {name:<4}{experts}" + f"  + {beside}" * bool(beside))
        if slots := self.settings.cache_slots(self.layout):
            cache_bytes = slots * int(self.layout.slot_bytes.sum())
            lines.insert(2, f"  cache{slots * self.layout.layers:>6,} slots   {mib(cache_bytes):>11}  of VRAM too")
        return "\n".join(lines)


def refuse_impossible(wishes: Wishes, machine: Machine) -> None:
    """What this machine cannot do with any model."""
    gpu = _choose_gpu(wishes.device, machine)
    _choose_simd(wishes.simd)
    for key, wish, card in [("memory.vram", wishes.vram, gpu), ("memory.ram", wishes.ram, None)]:
        name, total = ("VRAM", card.total_bytes) if card else ("RAM", machine.total_ram)
        if wish and wish.unit == "bytes" and wish.amount > total:
            raise StrataError(
                f"{key} is an impossible budget: it asks for {mib(wish.amount)}, "
                f"and this machine has {mib(total)} of {name}."
            )


def resolve(
    wishes: Wishes,
    model: Model,
    ranking: NDArray[np.intp],
    machine: Machine,
    head: MtpHead | None = None,
    host_routers: bool = False,
) -> Plan:
    """Decides whatever is automatic, and refuses what does not fit. Only an automatic budget shrinks.

    `head` is the MTP head, if one drafts. `host_routers` says that lookahead may run on a host thread.
    """
    refuse_impossible(wishes, machine)
    gpu = _choose_gpu(wishes.device, machine)
    if not gpu and wishes.device is None:
        _log.info(f"device=auto chose the CPU: {machine.gpu}.")
    threads, simd, layout = wishes.threads or machine.cores, _choose_simd(wishes.simd), model.experts
    vram, ram = _ledgers(wishes, model, machine, gpu, host_routers)

    @cache
    def needs(chunk: int) -> Footprint:
        return footprint(model, wishes, chunk, head, cuda=bool(gpu))

    if gpu:
        chunk = plan_gpu_prefill(wishes, layout, ranking, vram, ram, lambda chunk: needs(chunk).device.total())
    else:
        chunk = plan_cpu_prefill(wishes, layout, ranking, ram, lambda chunk: sum(map(Counter.total, needs(chunk))))
    vram.parts.update(needs(chunk).device)
    ram.parts.update(needs(chunk).host)
    beside = {Tier.RAM: dict(ram.parts)} | ({Tier.VRAM: dict(vram.parts)} if gpu else {})

    vram_budget = wishes.vram or Budget(vram.room() if gpu else 0, "bytes")
    in_vram = start_tiers(layout, ranking, vram_budget, Budget(0, "slots"))
    vram.charge("memory.vram", tier_bytes(layout, in_vram, Tier.VRAM))
    device, ram_budget = wishes.device or ("cuda" if gpu else "cpu"), wishes.ram or Budget(ram.room(), "bytes")
    settings = Settings(device, threads, simd, vram_budget, ram_budget, chunk=chunk, **wishes.given())
    settings = _without_idle_cache(settings, wishes, layout, complete=bool((in_vram == Tier.VRAM).all()))
    tiers = start_tiers(layout, ranking, settings.placed_vram, ram_budget)
    ram.charge("memory.ram", ram_bytes := tier_bytes(layout, tiers, Tier.RAM))

    for key, wish, held in [("vram", wishes.vram, in_vram == Tier.VRAM), ("ram", wishes.ram, tiers == Tier.RAM)]:
        if wish and wish.amount and not held.any():
            why = "VRAM holds them all" if (tiers == Tier.VRAM).all() else "it is smaller than one expert"
            _log.warning(f"memory.{key} holds no expert: {why}.")

    settings = replace(
        settings,
        pcie_share=_choose_pcie_share(wishes, settings, layout, machine, gpu if ram_bytes else None),
        pin_mode=(wishes.pin_mode or _choose_pin_mode(ram_bytes, layout, machine)) if gpu else "none",
        skip_rank=skip_rank(wishes.skip, layout.used),
    )
    return Plan(settings, layout, ranking, beside)


def _ledgers(wishes: Wishes, model: Model, machine: Machine, gpu: Gpu | None, routers: bool) -> tuple[Ledger, Ledger]:
    """VRAM's and RAM's, which are one without a GPU. They have what does not depend on the chunk."""
    ram = Ledger("RAM", machine.available_ram, min(_RAM_HEADROOM, machine.available_ram // 4))
    ram.parts["spare slots"] = spare_bytes(model.experts, wishes.lodgings)
    ram.parts["routers"] = routers * sum(router.nbytes for router in model.routers)
    vram = Ledger("VRAM", gpu.free_bytes) if gpu else ram
    vram.parts["Foresight"] = guest_bytes(model.experts, wishes.guest_slots)
    if gpu:
        vram.parts["memory.vram_reserve"] = wishes.vram_reserve
    elif wishes.vram_reserve != Wishes.vram_reserve:
        _log.warning("memory.vram_reserve has no effect: it needs the cuda device.")
    return vram, ram


def _without_idle_cache(settings: Settings, wishes: Wishes, layout: ExpertSizes, complete: bool) -> Settings:
    obstacles = {
        "it needs the cuda device": settings.device != "cuda",
        "VRAM holds every expert": complete,
        "it is smaller than an expert for each layer": not settings.cache_slots(layout),
        "it keeps copies of experts in RAM, and memory.ram is 0": not settings.ram.amount,
        "it fills over PCIe, and memory.pcie_share is 0": wishes.pcie_share == 0,
    }
    if settings.vram_cache and (why := next((why for why, holds in obstacles.items() if holds), None)):
        _log.warning(f"memory.vram_cache has no effect: {why}.")
        return replace(settings, vram_cache=0.0)
    return settings


def _choose_pcie_share(
    wishes: Wishes, settings: Settings, layout: ExpertLayout, machine: Machine, fetcher: Gpu | None
) -> float:
    """By default, the one at which the link and the CPU pool finish together."""
    if not fetcher:
        if wishes.pcie_share is not None:
            _log.warning("memory.pcie_share has no effect: it needs the cuda device and experts in RAM.")
        return 0.0
    if wishes.pcie_share is not None:
        return wishes.pcie_share
    [(usual, _)] = Counter(tuple(map(Matrix.of, parts)) for parts in layout.matrices).most_common(1)
    pool = machine.pool_rate(settings.threads, settings.simd, usual)
    return round(fetcher.pcie_bytes_per_s / (fetcher.pcie_bytes_per_s + pool), 2)


def _choose_pin_mode(needed: int, layout: ExpertLayout, machine: Machine) -> str:
    """If RAM is short, the model's own cached pages may be what is in the way."""
    if automatic_pin_mode(needed, machine.unused_ram()) == "bulk":
        return "bulk"
    return automatic_pin_mode(needed, machine.unused_ram(dropping=layout.paths))


def skip_rank(wish: Budget, used: int) -> int:
    rank = int(wish.amount)
    if wish.unit == "%":
        rank = min(max(1, round(used * wish.amount / 100)), used - 1) if 0 < wish.amount < 100 else 0
    if wish.amount and not 0 < rank < used:
        _log.warning(f"STRATA_ROUTE_TAIL_SKIP has no effect: this model uses {used} experts, so give 1 to {used - 1}.")
        return 0
    return rank


def _choose_gpu(device: str | None, machine: Machine) -> Gpu | None:
    if device not in (None, "cuda"):
        return None
    if isinstance(machine.gpu, Gpu):
        return machine.gpu
    if device == "cuda":
        raise StrataError(f"device=cuda has no GPU to use: {machine.gpu}. Or set device=cpu.")
    return None


def _choose_simd(simd: str | None) -> str:
    if simd not in (None, *supported_simd()):
        raise StrataError(f"simd={simd} does not run on this processor. It runs: {', '.join(supported_simd())}.")
    return simd or supported_simd()[0]
