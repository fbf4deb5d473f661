"""Plans for machines that a test describes."""

from types import SimpleNamespace

from strata.backends.footprint import dry_run_of
from strata.backends.structs import Tier
from strata.planner.budgets import footprint
from strata.planner.config import EngineConfig
from strata.planner.machine import Gpu
from strata.planner.planner import propose
from strata.policies.lookahead import Foresight
from strata.policies.specs import make_policy
from strata.tiers.budget import tier_bytes
from strata.tiers.buffers import buffer_bytes

MIB, AMPLE = 2**20, 8 << 30


def gpu(free=AMPLE, pinnable=None):
    return Gpu("a card", "", free, 12 << 30, pcie_bytes_per_s=10e9, pinnable_bytes=pinnable)


def machine(free_ram=AMPLE, gpu="CuPy is not installed"):
    facts = {"available_ram": free_ram, "total_ram": 32 << 30, "cores": 6, "simd": ["avx2"], "gpu": gpu}
    return SimpleNamespace(**facts, pool_rate=lambda *_: 30e9)


class Planned:
    """It holds a proposal, and what that takes of each memory by a count of its own.

    It has one slot unless told otherwise, since `parallel=auto` would also take memory that is to spare.
    """

    def __init__(self, facts, free_ram=AMPLE, gpu="CuPy is not installed", **config):
        config, layout = EngineConfig(**{"parallel": 1} | config), facts.model.experts
        self.plan, self.explanation, self.warnings, self.process_bytes = propose(config, facts, machine(free_ram, gpu))
        plan, tiers = self.plan, self.plan.start_tiers(layout, facts.ranking)
        self.locked, self.in_ram, self.on_file = (int((tiers == tier).sum()) for tier in Tier)
        self.cached, lookahead = int(plan.cache_slots(layout).sum()), make_policy("lookahead", plan.lookahead)
        kinds = (type(make_policy(group, getattr(plan, group))) for group in ("tier", "lookahead", "speculation"))
        self.policies = tuple(kind.__name__ for kind in kinds)

        self.on_device, self.on_host, self.conversation = footprint(plan, facts, plan.chunk)
        unlocked = plan.cache_slots(layout)
        unlocked[1:] += lookahead.slots if isinstance(lookahead, Foresight) else 0
        self.vram = self.on_device.total() + tier_bytes(layout, tiers, Tier.VRAM) + int(unlocked @ layout.slot_bytes)
        self.ram = (
            plan.parked_bytes
            + self.on_host.total()
            + tier_bytes(layout, tiers, Tier.RAM)
            + buffer_bytes(layout, plan.adapt_async)
        )
        if plan.device == "cuda":
            ring = dry_run_of("cuda").streaming_bytes(layout, plan.chunk) if self.locked < tiers.size else (0, 0)
            self.vram, self.ram = self.vram + ring[0] + config.vram_reserve, self.ram + ring[1]
        else:
            self.vram, self.ram = 0, self.ram + self.vram


def with_headroom(needed):
    """Returns the free RAM of which an automatic budget uses that much."""
    return needed * 4 // 3 + 4
