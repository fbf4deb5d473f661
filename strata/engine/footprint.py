"""What a model needs beside its experts, from a dry run of loading and recording that takes no memory."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.cuda.crossing import MOST_SPLIT_TOKENS
from strata.backends.cuda.experts import host_buffers, vram_buffers
from strata.backends.cuda.slabs import Slabs, driver_bytes
from strata.backends.memory import Memory
from strata.backends.ops import Activation, Ops
from strata.backends.recording import OpList, RecordingBackend
from strata.backends.shapes import MAX_WINDOW
from strata.backends.steps import Experts
from strata.engine.mtp_drafter import HeadPasses
from strata.engine.prompt_cache import MAX_CHECKPOINTS
from strata.engine.settings import Given
from strata.models.model import Model
from strata.models.mtp import MtpHead
from strata.pack.experts import ExpertLayout
from strata.pack.tensor import Tensor

_PROGRAM_BYTES = 192 << 20  # for compiled kernels, and the graphs and buffers of the narrower windows
_WORK = "work buffers"


class Footprint(NamedTuple):
    """Bytes, by part."""

    device: Counter[str]  # where the backend computes
    host: Counter[str]  # in RAM, whatever the device


class _Tally(Memory):
    """Counts each allocation towards the current `part`."""

    def __init__(self, cuda: bool) -> None:
        super().__init__()
        self.part, self.counted = "dense weights", Footprint(Counter(), Counter())
        self._cuda, self._place = cuda, Slabs(self.allocate_vram).take if cuda else self.allocate_vram

    def allocate_vram(self, count: int, sparse: bool = False) -> int:
        self.counted.device["KV cache" if sparse else self.part] += driver_bytes(count) if self._cuda else count
        return 1

    def allocate_mapped(self, count: int) -> int:
        self.counted.host["KV cache"] += count
        return 1

    def upload(self, target: int, array: NDArray[np.generic]) -> None:
        pass

    def place(self, tensor: Tensor) -> int:
        return self._place(tensor.nbytes)


class _DryRun(RecordingBackend):
    @property
    def checkpoint_bytes(self) -> int:
        return sum(size for _, size in self._recurrent)


def footprint(model: Model, given: Given, chunk: int, head: MtpHead | None = None, cuda: bool = False) -> Footprint:
    tally, positions = _Tally(cuda), given.max_context
    backend, tokens = _DryRun(tally, model.experts, given.kv, cuda), min(chunk, positions)
    network = model.load(backend, positions)
    tally.part = "MTP head"
    passes = HeadPasses(head, backend, positions, chunk) if head else None

    def trunk(ops: Ops) -> Activation:
        hidden = network.trunk(ops)
        if passes:
            passes.keep(ops, hidden)
        return hidden

    tally.part = _WORK
    if passes:
        backend.op_list(passes.fill, tokens)
        backend.op_list(passes.first_draft, 1)
    window = backend.op_list(lambda ops: network.head(ops, trunk(ops)), MAX_WINDOW)
    prompt = backend.op_list(lambda ops: network.head(ops, ops.last(trunk(ops))), tokens)
    if cuda:
        _count_cuda_backend(tally, model.experts, window, prompt)
    else:
        tally.allocate_vram(_pool_bytes(model.experts, tokens))
    tally.counted.host["prompt cache"] = given.prompt_cache * MAX_CHECKPOINTS * backend.checkpoint_bytes
    return tally.counted


def _count_cuda_backend(tally: _Tally, layout: ExpertLayout, window: OpList, prompt: OpList) -> None:
    scratch = vram_buffers([step for step in prompt.steps if isinstance(step, Experts)]).values()
    tables = 16 * math.prod(layout.shape)  # of slots: in VRAM, and staged in RAM
    for size in [layout.extents.nbytes, tables, *(4 * math.prod(shape) for shape in scratch)]:
        tally.allocate_vram(size)
    tally.counted.device["kernels and graphs"] = _PROGRAM_BYTES

    doorbell = host_buffers(MOST_SPLIT_TOKENS, layout.used, layout.matrices[0][0].shape[1]).values()
    results = 4 * sum(map(math.prod, [window.output_shape, prompt.routed_shape, *doorbell]))
    feeds = sum(feed.nbytes for feed in prompt.feeds)
    tally.counted.host[_WORK] += results + feeds + tables + _pool_bytes(layout, MOST_SPLIT_TOKENS)


def _pool_bytes(layout: ExpertLayout, tokens: int) -> int:
    """The CPU pool keeps the experts' hidden values, as floats and quantised."""
    return 2 * 4 * tokens * layout.used * layout.matrices[0][0].shape[0]
