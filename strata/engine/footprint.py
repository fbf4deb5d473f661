"""What a model needs beside its experts, from a dry run of loading and recording that takes no memory."""

import numpy as np
from numpy.typing import NDArray

from strata.backends.memory import Memory
from strata.backends.recording import RecordingBackend
from strata.backends.shapes import MAX_WINDOW, KvOptions
from strata.models.model import Model
from strata.pack.tensor import Tensor


class _Tally(Memory):
    def __init__(self) -> None:
        super().__init__()
        self.state = self.total = 0

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        self.state += count * sparse
        self.total += count
        return self.total

    def allocate_mapped(self, count: int) -> int:
        return 1

    def upload(self, target: int, array: NDArray[np.generic]) -> None:
        pass

    def place(self, tensor: Tensor) -> int:
        return self.allocate_vram(tensor.nbytes)


def footprint(model: Model, positions: int, chunk: int, kv: KvOptions) -> dict[str, int]:
    """Bytes, by part."""
    tally = _Tally()
    backend = RecordingBackend(tally, model.experts, kv)
    network = model.load(backend, positions)
    loaded, tokens = tally.total, min(chunk, positions)
    backend.op_list(lambda ops: network.head(ops, network.trunk(ops)), MAX_WINDOW)
    backend.op_list(network.trunk, tokens)
    # The experts' hidden values, as floats and quantised, are the backend's own. Blocks are powers of two.
    hidden = 2 * 4 * tokens * model.experts.used * model.experts.matrices[0][0].shape[0]
    return {
        "dense weights": loaded - tally.state,
        "KV cache": tally.state,
        "work buffers": tally.total - loaded + hidden,
    }
