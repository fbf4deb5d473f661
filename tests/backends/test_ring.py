"""Streamed prefill's ring, its rule and its memory, without a GPU. test_cuda.py has them on one."""

import os
import shutil
import threading
from contextlib import ExitStack, closing
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.backends.cuda import ring as rings
from strata.backends.cuda.slabs import Slabs, driver_bytes
from strata.backends.cuda.transfer import for_the_cpu
from strata.backends.memory import Memory, bytes_at
from strata.engine.loading import open_device
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from tests.models import CPU, fill_tiers, ranking_of, with_budgets


class Queue:
    """Works either at once, or only when someone waits for it: the two extremes of a stream."""

    lock = threading.RLock()

    def __init__(self, eager):
        self._eager, self._jobs, self._done = eager, [], 0

    def add(self, job):
        self._jobs.append(job)
        if self._eager:
            self.mark().synchronize()

    def copy(self, target, source, count):
        self.add(lambda: Memory().copy(target, source, count))

    def mark(self):
        return Mark(self, len(self._jobs))

    def wait(self, mark):
        self.add(mark.synchronize)

    def reach(self, count):
        with self.lock:
            while self._done < count:
                self._jobs[self._done]()
                self._done += 1


class Mark:
    def __init__(self, queue, count):
        self.synchronize = lambda: queue.reach(count)


def open_ring(path, resources, eager=(False, False), slots=2, segments=2):
    layout = model_of(Pack(path)).experts
    store, _ = open_device(layout, CPU, resources)
    fill_tiers(store, with_budgets(CPU, "0", "50%"), ranking_of(layout))
    copies, kernels = map(Queue, eager)
    with mock.patch.multiple(rings, SEGMENT_BYTES=slots * int(layout.slot_bytes.max()), SEGMENTS=segments):
        return store, resources.enter_context(closing(rings.Ring(store, store.memory, copies, kernels, 1))), kernels


def stream(store, ring, kernels, layers, pinned, ahead):
    """Returns the bytes that each expert's kernels saw."""
    seen = {}

    def look(expert, slot):
        extents = store.layout.extents.reshape(-1, 3)[expert]
        seen[expert] = b"".join(bytes_at(slot + int(part["place"]), int(part["bytes"])).tobytes() for part in extents)

    def load(experts):
        return list(zip(experts.tolist(), ring.load(experts, pinned[experts]), strict=True))

    try:
        loaded = [load(experts) for experts in layers] if ahead else map(load, layers)
        for places in loaded:
            waiting = iter(places)
            for count in ring.arrivals(len(places)):
                batch = [next(waiting) for _ in range(count)]
                kernels.add(lambda batch=batch: [look(*place) for place in batch])
    finally:
        ring.settle()
    return seen


def in_file(path, layout, experts):
    data, extents = path.read_bytes(), layout.extents.reshape(-1, 3)
    return {e: b"".join(data[at : at + count] for _, at, count, _ in extents[e].tolist()) for e in experts.tolist()}


@settings(max_examples=25)
@given(
    eager=st.tuples(st.booleans(), st.booleans()),
    slots=st.integers(1, 5),
    segments=st.integers(2, 5),
    ahead=st.booleans(),
    routed=st.sampled_from([0.05, 0.5, 1]),
    pinned=st.sampled_from([0, 0.5, 1]),
)
def test_kernels_see_the_files_bytes_however_the_queues_run(mixed_file, eager, slots, segments, ahead, routed, pinned):
    with ExitStack() as resources:
        store, ring, kernels = open_ring(mixed_file, resources, eager, slots, segments)
        rng, experts = np.random.default_rng(slots), np.arange(store.ram.size).reshape(store.ram.shape)
        for _ in range(2):
            layers = [layer[rng.random(layer.size) < routed] for layer in experts]
            seen = stream(store, ring, kernels, layers, rng.random(experts.size) < pinned, ahead)
            assert seen == in_file(mixed_file, store.layout, np.concatenate(layers))


def test_neighbours_within_one_pinned_range_cross_in_one_copy(mixed_file):
    with ExitStack() as resources:
        store, ring, _ = open_ring(mixed_file, resources, slots=8)
        size, experts = store.layout.slot_size(0), np.arange(5)
        store.ram[0, :5] = 4096 + size * np.array([0, 1, 2, 3, 5])
        with mock.patch.object(Queue, "copy") as copy:
            slots = ring.load(experts, np.array([1, 1, 1, 2, 2]))
    assert [call.args for call in copy.mock_calls] == [
        (slots[0], 4096, 3 * size),
        (slots[3], 4096 + 3 * size, size),
        (slots[4], 4096 + 5 * size, size),
    ]


def test_a_read_error_is_raised_and_the_next_pass_works(mixed_file, tmp_path):
    path = shutil.copy(mixed_file, tmp_path / "model.gguf")
    with ExitStack() as resources:
        store, ring, kernels = open_ring(path, resources)
        layers, pinned = np.arange(store.ram.size).reshape(store.ram.shape), np.ones(store.ram.size, bool)
        os.truncate(path, int(store.layout.extents["offset"][1].min()))
        with pytest.raises(StrataError, match="changed while it was in use"):
            stream(store, ring, kernels, layers, pinned, ahead=True)
        shutil.copy(mixed_file, path)
        assert stream(store, ring, kernels, layers, pinned, ahead=True) == in_file(path, store.layout, layers.ravel())


@given(shares=st.lists(st.floats(0, 1), min_size=2, max_size=2), counts=st.lists(st.integers(1, 12), max_size=40))
def test_the_cpu_takes_the_experts_with_the_fewest_tokens_and_more_on_a_slower_link(shares, counts):
    counts = np.array(counts, np.intp)
    eligible = counts <= 8
    everything, more, fewer, nothing = (set(for_the_cpu(counts, eligible, share)) for share in (0, *sorted(shares), 1))
    assert set(np.flatnonzero(eligible)) == everything >= more >= fewer >= nothing == set()
    assert all(counts[taken] <= counts[left] for taken in more for left in everything - more)


def test_the_cpu_and_the_link_end_together():
    assert len(for_the_cpu(np.ones(100, np.intp), np.ones(100, bool), 0.75)) == 25


@given(st.lists(st.integers(1, 40 << 20) | st.integers(1 << 20, 3 << 20), max_size=60))
def test_blocks_from_slabs_are_aligned_disjoint_and_inside_an_allocation(sizes):
    allocations = [(0, 0)]

    def allocate(count):
        start = driver_bytes(allocations[-1][1] + 1)
        allocations.append((start, start + count))
        return start

    slabs = Slabs(allocate)
    blocks = sorted(((start := slabs.take(size)), start + size) for size in sizes)
    assert all(end <= start for (_, end), (start, _) in pairwise(blocks))
    for start, end in blocks:
        assert start % 512 == 0 and any(low <= start and end <= high for low, high in allocations)
