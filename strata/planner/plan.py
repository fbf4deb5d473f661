"""A Plan has all that an engine needs to load, with nothing left to decide. A sweep stores it as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.ops import SlotOptions
from strata.backends.shapes import KvOptions
from strata.models.model import Model
from strata.models.mtp import MtpHead
from strata.pack.experts import ExpertSizes
from strata.pack.pack import Pack
from strata.policies.lookahead import Never
from strata.policies.placement import Static
from strata.policies.specs import Spec, spec_of
from strata.policies.speculation import Plain
from strata.tiers.budget import Budget, start_tiers


class ModelFacts(NamedTuple):
    """They describe a model by its headers and its profile."""

    pack: Pack
    model: Model
    ranking: NDArray[np.intp]  # It has all experts, hottest first.
    profile_path: str = ""
    head: MtpHead | None = None  # It is None unless the config may draft with an MTP head.


@dataclass(frozen=True)
class Plan:
    device: str = "cpu"
    threads: int = 1
    simd: str = "portable"
    vram: Budget = Budget(0, "%")
    ram: Budget = Budget(100, "%")
    vram_cache: float = 0.0  # This share of the VRAM budget is not locked.
    pcie_share: float = 0.0  # The GPU fetches this share of a window's misses in RAM.
    prompt_pcie_share: float | None = None  # A prompt has no preloads on the link, so its share may be larger.
    file_io: str = "direct"
    pin_mode: str = "bulk"
    pinnable_bytes: int | None = None  # The system pins only this much, buffers included.
    max_context: int = 8192
    kv: KvOptions = field(default_factory=KvOptions)
    parallel: int = 1  # This many sequences have a slot.
    borrows_blocks: bool = False  # If set, the slots past the first keep their recurrent state in the KV pool.
    chunk: int = 512
    long_chunk: int | None = None  # A chunk may be up to this long if its work buffers borrow the VRAM cache.
    short_chunk: int | None = None  # It takes the chunk's place while other requests decode,
    short_from: int | None = None  # and from this position on.
    prompt_cache: bool = False
    parked_bytes: int = 0  # Idle conversations may take this much RAM.
    archive_dir: str = ""  # If it is set, conversations are kept there too, in up to `archive_bytes`.
    archive_bytes: int = 0
    skip_rank: int = 0
    tier: Spec = field(default_factory=lambda: spec_of(Static))
    adapt_async: bool = False
    lookahead: Spec = field(default_factory=lambda: spec_of(Never))
    speculation: Spec = field(default_factory=lambda: spec_of(Plain))
    recalls: bool = False  # If set, a drafted window reads ahead the experts that its tokens had last time.
    model_path: str = ""
    profile_path: str = ""

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Plan":
        typed: dict[str, Any] = {key: Budget(**fields[key]) for key in ("vram", "ram")}
        typed["kv"] = KvOptions(**fields.get("kv", {}))
        return Plan(**fields | typed)

    @property
    def slots(self) -> SlotOptions:
        return SlotOptions(self.parallel, self.borrows_blocks)

    @property
    def longest_chunk(self) -> int:
        return self.long_chunk or self.chunk

    def chunk_at(self, position: int, is_alone: bool) -> int:
        is_short = not is_alone or (self.short_from is not None and position >= self.short_from)
        return self.short_chunk if self.short_chunk and is_short else self.longest_chunk

    def start_tiers(self, layout: ExpertSizes, ranking: NDArray[np.intp]) -> NDArray[np.uint8]:
        locked = replace(self.vram, amount=self.vram.amount * (1 - self.vram_cache))
        return start_tiers(layout, ranking, locked, self.ram)

    def cache_slots(self, layout: ExpertSizes) -> NDArray[np.int64]:
        """Returns the unlocked slots of each layer. The layers take them in turn."""
        layers = np.tile(np.arange(layout.layers), layout.experts)
        count = replace(self.vram, amount=self.vram.amount * self.vram_cache + 1e-9).take(layers, layout)
        return np.bincount(layers[:count], minlength=layout.layers)
