"""What the file tier reads before a layer asks for it."""

from contextlib import closing
from ctypes import c_int64, c_void_p
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.backends.memory import Memory, address_of
from strata.backends.native import load_library
from strata.models import model_of
from strata.pack.pack import Pack
from strata.policies.recall import Recall
from strata.tiers.buffers import Buffers, buffer_bytes
from strata.tiers.store import TieredStore
from tests.converted import tiny
from tests.models import CPU, CUDA, TINY, needs_gpu, open_engine, tiny_model


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    """One of these matrices is enough to keep a disk busy."""
    shape = replace(TINY, layers=2, experts=8, width=512, inner=256)
    return model_of(Pack(tiny_model(tmp_path_factory.mktemp("large") / "model.gguf", "F32", shape))).experts


def counts(store):
    return tuple(store.file.counters().values())


def test_predictions_wait_for_an_idle_disk_and_go_a_matrix_at_a_time(layout):
    native = load_library(CPU.simd)
    with closing(TieredStore(layout, Memory(), CPU.simd)) as store:
        missed = native.file_fetch(file := store.file.handle, 0, False)
        for expert in (8, 9, 10):
            native.file_prefetch(c_void_p(file), c_int64(expert))
        assert counts(store) == (1, 0, 0)
        assert native.file_wait(file, missed, 0b111) == 0
        unsent = dict(store.buffers.reads[["holds", "unsent"]].tolist())
        assert [unsent[expert] for expert in (8, 9, 10)] == [0b110, 0b111, 0b111]
        assert native.file_settle(file) == 0
        assert counts(store) == (1, 1, 1) and set(store.buffers.reads["holds"]) == {0, -1}


def test_sure_reads_start_at_once_and_only_once(layout):
    with closing(TieredStore(layout, Memory(), CPU.simd)) as store:
        store.file.expect(np.array([3, 12, 3]))
        assert counts(store) == (0, 2, 0) and not store.buffers.reads["unsent"].any()


@pytest.mark.parametrize("settings", [CPU, pytest.param(CUDA, id="cuda", marks=needs_gpu)])
def test_a_layer_that_routes_by_the_token_has_its_reads_started_before_the_pass(settings):
    with open_engine(tiny("deepseek4").path, settings, "0", "0") as engine:
        routed = engine.executor.window(engine.sequence, [5, 9]).routed
        hashed, reads = len(engine.model.known_experts([5])), [len(np.unique(layer)) for layer in routed]
        assert hashed and counts(engine.store) == (sum(reads[hashed:]), sum(reads[:hashed]), 0)


@pytest.mark.parametrize("settings", [CPU, pytest.param(CUDA, id="cuda", marks=needs_gpu)])
def test_a_drafted_window_reads_ahead_what_its_tokens_had_last_time(mixed_file, settings):
    with open_engine(mixed_file, replace(settings, recalls=True), "0", "0") as engine:

        def window(tokens):
            before, logits = counts(engine.store), engine.window(tokens).copy()
            return logits, np.subtract(counts(engine.store), before).tolist()

        expected, (needed, ahead, wasted) = window([5, 9])
        assert needed and not (ahead or wasted)
        logits, (missed, ahead, wasted) = window([5, 9])
        np.testing.assert_array_equal(logits, expected)
        assert ahead and missed + ahead == needed and not wasted
        assert window([5])[1][1] == 0
        logits, (_, ahead, wasted) = window([9, 5])  # In another context, some guesses are wrong.
        assert 0 < wasted < ahead
        np.testing.assert_array_equal(window([5, 9])[0], expected)


def test_guesses_wait_for_their_pass_and_for_buffers_and_end_with_it(layout):
    native = load_library(CPU.simd)
    with closing(TieredStore(layout, Memory(), CPU.simd)) as store:
        store.file.guess(np.arange(16))
        assert counts(store) == (0, 0, 0)
        for _ in range(50):
            native.file_go_on(c_void_p(store.file.handle))
            native.file_wait(store.file.handle, address_of(store.buffers.reads), 0b111)
        assert 0 < (started := counts(store)[1]) < len(store.buffers.reads) / 2
        assert native.file_settle(store.file.handle) == 0
        native.file_go_on(c_void_p(store.file.handle))
        assert counts(store) == (0, started, started)


@given(st.lists(st.lists(st.sampled_from([0, 1, 2, 4093, 4094, 200_000]), min_size=1, max_size=9), max_size=4))
def test_recall_gives_a_tokens_latest_experts_or_none(passes):
    recall, latest, rng = Recall(3, 2), {}, np.random.default_rng(0)
    for tokens in passes:
        recall.observe(tokens, routed := rng.integers(0, 512, (3, len(tokens), 4), np.int32))
        latest |= {token: [routed[:, row, :2].tolist()] for row, token in enumerate(tokens)}
        found = {token: recall.routed([token]).swapaxes(0, 1).tolist() for token in latest}
        assert found[tokens[-1]] and all(each in ([], latest[token]) for token, each in found.items())
    assert recall.routed([3]).shape == (3, 0, 2)


@pytest.mark.parametrize(("megabytes", "reads", "swaps"), [(2.4, 32, 96), (7, 32, 38), (13.4, 20, 20), (100, 4, 4)])
def test_large_experts_get_fewer_buffers(megabytes, reads, swaps):
    sizes = type("Sizes", (), {"layers": 40, "experts": 256, "slot_bytes": np.full(40, int(megabytes * 1e6))})
    buffers = Buffers(sizes, True, lambda size: size)
    assert (len(buffers.reads), len(buffers.swaps)) == (reads, swaps)
    assert buffer_bytes(sizes, True) == (reads + swaps) * int(megabytes * 1e6)
