"""An expert profile: how often each expert was routed to on sample text. It sets the start placement."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError

FORMAT = 1


@dataclass(frozen=True)
class Profile:
    counts: NDArray[np.int64]  # [layers, experts]

    def ranking(self) -> NDArray[np.intp]:
        """Expert indices, hottest first. Ties go by id, then layer, which spreads them over the layers."""
        layer, id = np.indices(self.counts.shape).reshape(2, -1)
        return np.lexsort((layer, id, -self.counts.ravel()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, "counts": self.counts.tolist()}))

    @staticmethod
    def load(path: Path, shape: tuple[int, int]) -> "Profile":
        try:
            document = json.loads(path.read_text())
            if document["format"] != FORMAT:
                raise ValueError(f"it has format {document['format']}, and this strata reads format {FORMAT}")
            counts = np.array(document["counts"], np.int64)
            if counts.shape != shape:
                raise ValueError(f"it covers {counts.shape} experts, and the model has {shape}")
        except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
            raise StrataError(
                f"Cannot use the expert profile {path}: {error}. Delete it to calibrate again."
            ) from error
        return Profile(counts)
