"""One file per model family, each written once over the op protocol."""

from strata.models.granitemoe import GraniteMoe
from strata.models.model import Model
from strata.pack.pack import Pack

FAMILIES = {"granitemoe": GraniteMoe}


def model_of(pack: Pack) -> Model:
    """Checks the pack's metadata and tensors against its family. Reads no weights."""
    if pack.architecture not in FAMILIES:
        raise pack.error(f"the architecture {pack.architecture!r} is unsupported. strata runs: {', '.join(FAMILIES)}.")
    model = FAMILIES[pack.architecture](pack)
    pack.refuse_unused_tensors()
    return model
