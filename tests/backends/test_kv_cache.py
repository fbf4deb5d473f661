"""`kv.dtype` and `kv.resident` in whole models. test_ops has the kernels."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from strata.backends.memory import Memory
from strata.backends.shapes import AttentionShape, IndexerShape, KvOptions, Rope, has_sparse_attention
from strata.backends.states import NativeStates
from strata.models import FAMILIES, model_of
from strata.pack.pack import Pack
from tests.converted import tiny
from tests.models import CPU, CUDA, EVERY_KERNEL, forced_logits, needs_gpu, open_engine, random_ids, row_errors

INT8 = KvOptions("int8")
either_device = pytest.mark.parametrize(
    "device", [pytest.param(CPU, id="cpu"), pytest.param(CUDA, id="cuda", marks=needs_gpu)]
)
windows = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), min_size=4, max_size=8)


def kept_logits(engine, ids, prompt, windows):
    """Returns the logits after the prompt, and after each accepted token of windows that end in rejected ones."""
    engine.position = 0
    rows = [engine.prefill(ids[:prompt])[None].copy()]
    for kept, rejected in windows:
        at = engine.position
        rows.append(engine.window((ids[at : at + kept] + random_ids(1 + rejected, 256, seed=at))[:8])[:kept].copy())
        engine.commit(kept)
    return np.concatenate(rows)


@either_device
@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_lossy_but_near_transformers(device, family):
    oracle, errors = tiny(family), {}
    for dtype in ("f16", "int8"):
        with open_engine(oracle.path, replace(device, kv=KvOptions(dtype))) as engine:
            errors[dtype] = np.median(row_errors(forced_logits(engine, list(oracle.ids), 45, 3), oracle.logits[44:]))
    assert 4 * errors["f16"] < errors["int8"] < 64 * errors["f16"]  # 8 bits against 11, with one scale for 64 numbers


@pytest.mark.parametrize("device", EVERY_KERNEL)
@pytest.mark.parametrize("family", ["qwen3moe", "qwen4exp"])
@settings(max_examples=4)
@given(prompt=st.integers(1, 60), chunk=st.integers(1, 60), threads=st.integers(1, 4), windows=windows)
def test_in_int8_the_passes_change_no_bit(device, family, prompt, chunk, threads, windows):
    path, ids = tiny(family).path, random_ids(130, 256)
    with open_engine(path, replace(device, kv=INT8, chunk=chunk, threads=threads)) as engine:
        actual = kept_logits(engine, ids, prompt, windows)
    with open_engine(path, replace(device, kv=INT8)) as engine:
        np.testing.assert_array_equal(actual, forced_logits(engine, ids[: prompt + len(actual) - 1], 1)[prompt - 1 :])


@either_device
@pytest.mark.parametrize("dtype", ["f16", "int8"])
@settings(max_examples=5)
@given(resident=st.integers(1, 300), prompt=st.integers(1, 230), chunk=st.integers(5, 150), windows=windows)
@example(resident=40, prompt=230, chunk=70, windows=[(8, 0), (0, 7), (3, 4), (1, 0)])
def test_resident_changes_no_bit(device, dtype, resident, prompt, chunk, windows):
    logits = []
    for kv in (KvOptions(dtype), KvOptions(dtype, resident)):
        with open_engine(tiny("qwen4exp").path, replace(device, kv=kv, chunk=chunk)) as engine:
            # The second sequence finds the first one's pages in the slots.
            logits.append([kept_logits(engine, random_ids(300, 256, seed), prompt, windows) for seed in (1, 2)])
    np.testing.assert_array_equal(*logits)


class Tally(Memory):
    vram = mapped = 0

    def allocate_vram(self, count, sparse=False):
        self.vram += count
        return 1

    def allocate_mapped(self, count):
        self.mapped += count
        return 1

    def upload(self, target, array):
        pass


@pytest.mark.parametrize(
    ("kv", "sparse", "vram", "mapped"),
    [
        (KvOptions(), True, 196_608 * 2048, 0),
        (INT8, True, 196_608 * 1056, 0),
        (KvOptions("int8", 16_384), True, 16_384 * (1056 + 2), 196_608 * 1056),
        (KvOptions("int8", 196_608), True, 196_608 * 1056, 0),
        (KvOptions("int8", 16_384), False, 196_608 * 1056, 0),
    ],
)
def test_the_bytes_of_a_flash_next_layer(kv, sparse, vram, mapped):
    tally, indexer = Tally(), IndexerShape(4, 128, 4, 512, Rope(1e7, 64), 1e-6) if sparse else None
    shape = AttentionShape(24, 2, 256, 1 / 16, Rope(1e7, 64), indexer)
    NativeStates(tally, [shape], 196_608, kv)
    block_table, frequencies = 4 * 196_608 // 32, 4 * 32
    assert (tally.vram - block_table - frequencies, tally.mapped) == (vram, mapped)


def test_only_flash_next_has_layers_to_page():
    assert [name for name in FAMILIES if has_sparse_attention(model_of(Pack(tiny(name).path)).network)] == ["qwen4exp"]
