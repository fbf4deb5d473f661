"""What counts as being in VRAM: the residency table's experts, and the copies that the GPU keeps of those in RAM."""

from collections.abc import Mapping

from strata.engine.settings import Settings
from strata.tiers.budget import tier_bytes
from strata.tiers.residency import Tier
from strata.tiers.store import Store


def vram_entries(counts: Mapping[str, float]) -> float:
    """Of an engine's counters."""
    return counts["vram_entries"] + counts.get("foresight_hits", 0) + counts.get("cache_entries", 0)


def ram_entries(counts: Mapping[str, float]) -> float:
    return counts["vram_entries"] + counts["ram_entries"] - vram_entries(counts)


def vram_slots(store: Store, settings: Settings) -> int:
    """That `memory.vram` pays for."""
    return int((store.tiers == Tier.VRAM).sum()) + settings.cache_slots(store.layout) * store.layout.layers


def vram_bytes(store: Store, settings: Settings) -> int:
    cached = settings.cache_slots(store.layout) * int(store.layout.slot_bytes.sum())
    return tier_bytes(store.layout, store.tiers, Tier.VRAM) + cached
