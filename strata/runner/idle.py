"""Settings that cannot take effect in an arm. None is ignored in silence."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.policies.placement import Adaptive
from strata.tiers.residency import Tier

_VARIABLES = {"STRATA_RAM_ADAPT", "STRATA_CACHE_DIR"}


def idle_settings(config: dict[str, Any], tiers: NDArray[np.uint8]) -> Iterator[str]:
    """A warning for each. `tiers` is the start placement."""
    policy, asked, in_use = config["tier"], config["STRATA_RAM_ADAPT"], set(map(Tier, np.unique(tiers).tolist()))
    if asked and policy.get("ram_moves") != asked:
        yield f"STRATA_RAM_ADAPT={asked} has no effect: this tier policy does not use it. Use tier=adaptive."
    elif moves := policy.get("ram_moves"):
        setting = f"{'STRATA_RAM_ADAPT' if asked else 'tier.ram_moves'}={moves}"
        if Tier.FILE not in in_use:
            yield f"{setting} has no effect: there is no file tier. Lower memory.ram."
        elif Tier.RAM not in in_use:
            yield f"{setting} has no effect: RAM holds no expert. Raise memory.ram."
    if policy.get("swaps", Adaptive.swaps) != Adaptive.swaps and (Tier.VRAM not in in_use or len(in_use) == 1):
        yield "tier.swaps has no effect: it needs experts both inside and outside VRAM. Change memory.vram."

    sampling = config["sampling"]
    if sampling["temperature"] == 0 and (sampling["top_k"] or sampling["top_p"] < 1):
        yield "sampling.top_k and sampling.top_p have no effect while sampling.temperature is 0."
    for name in sorted(name for name in os.environ.keys() - _VARIABLES if name.startswith("STRATA_")):
        yield f"The environment variable {name} has no effect: strata does not know it."
