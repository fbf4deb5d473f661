"""The hand-off between the GPU and the CPU pool. test_ops and test_model cover the kernels."""

import os
import shutil
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_model import GRANITE, metadata_of, random_weights, write_gguf
from strata.backends.cuda.ring import RingShape
from strata.backends.memory import bytes_at
from strata.backends.ops import Segment
from strata.backends.structs import Doorbell
from strata.engine.request import Request
from strata.engine.sampling import Sampler
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.platform.structs import dtype_of
from strata.policies.lookahead import Preload
from strata.policies.placement import Adaptive
from strata.policies.speculation import Mtp
from strata.runner.arm.measure import measure, metrics_of
from tests.converted import tiny
from tests.engine.test_sampling import with_summary
from tests.models import (
    CUDA,
    REFERENCE,
    TINY,
    forced_logits,
    needs_gpu,
    open_backend,
    open_engine,
    random_ids,
    row_errors,
    tiny_model,
)

pytestmark = needs_gpu
IDS, PROMPT = random_ids(90), 30


def assert_all_tiers_served_and_experts_moved(engine):
    counters = engine.counters()
    for name in ("vram_pairs", "ram_pairs", "file_pairs", "vram_moves", "ram_moves", "cpu_expert_ms"):
        assert counters[name] > 0, name


@pytest.mark.parametrize(("width", "pcie_share"), [(1, 0.5), (1, 0.0), (3, 1.0), (8, 0.5)])
def test_three_tiers_with_experts_moving(tmp_path, width, pcie_share):
    """With float weights, here of three sizes, little is rounded, so one wrong expert shows."""
    types = {"blk.1.ffn_up": "F32", "blk.2.ffn": "F32", "": "F16"}
    path, ids = tiny_model(tmp_path / "model.gguf", types, replace(TINY, experts=48)), random_ids(150)
    with open_engine(path, REFERENCE) as reference:
        expected = forced_logits(reference, ids, PROMPT)
    placement = Adaptive(every=3, decay=0.3, ram_moves=8)
    with open_engine(path, replace(CUDA, pcie_share=pcie_share), "10%", "45%", placement) as engine:
        assert row_errors(forced_logits(engine, ids, PROMPT, width), expected).max() < 2e-3
        assert_all_tiers_served_and_experts_moved(engine)
        assert engine.store.memory.pinned_bytes > 0


@pytest.mark.parametrize("pcie_share", [0.0, 0.3, 0.7])
@pytest.mark.parametrize(("prompt", "width"), [(5, 1), (PROMPT, 3), (63, 8), (64, 1), (80, 1)])
def test_placement_and_the_links_share_change_no_bit(mixed_file, pcie_share, prompt, width):
    with open_engine(mixed_file, CUDA) as all_in_vram:
        expected = forced_logits(all_in_vram, IDS, prompt)
    with open_engine(
        mixed_file, replace(CUDA, pcie_share=pcie_share), "10%", "45%", Adaptive(every=2, ram_moves=8)
    ) as engine:
        np.testing.assert_array_equal(forced_logits(engine, IDS, prompt, width), expected)
        assert engine.counters()["cpu_expert_ms"] > 0


@pytest.mark.parametrize(("type", "limit"), [("Q8_0", 2e-2), ("BF16", 3e-3)])
def test_a_long_prompt_rounds_differently_and_no_more(tmp_path, type, limit):
    with open_engine(tiny_model(tmp_path / "model.gguf", type), CUDA) as engine:
        assert row_errors(forced_logits(engine, IDS, 80), forced_logits(engine, IDS, 1)[79:]).max() < limit


def test_pcie_takes_the_ram_tier_off_the_cpu(mixed_file):
    with open_engine(mixed_file, CUDA) as all_in_vram:
        expected = forced_logits(all_in_vram, IDS, PROMPT)
    with open_engine(mixed_file, replace(CUDA, pcie_share=1.0), "20%", "100%") as engine:
        np.testing.assert_array_equal(forced_logits(engine, IDS, PROMPT), expected)
        assert engine.counters()["ram_pairs"] > 0
        assert engine.counters()["cpu_expert_ms"] == 0


def test_granite_shape_on_three_tiers_matches_reference(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", metadata_of(GRANITE), random_weights(GRANITE), lambda _: "Q8_0")
    ids, threads = random_ids(72, GRANITE.vocabulary), len(os.sched_getaffinity(0))
    with open_engine(path, replace(REFERENCE, threads=threads)) as reference:
        expected = forced_logits(reference, ids, 40, width=8)
    with open_engine(path, CUDA) as engine:
        in_vram = forced_logits(engine, ids, 40)
    with open_engine(path, CUDA, "10%", "65%", Adaptive(ram_moves=8)) as engine:
        np.testing.assert_array_equal(forced_logits(engine, ids, 40), in_vram)
        assert_all_tiers_served_and_experts_moved(engine)
    # Rounding to int8 tips a random router's near-ties, as on `cpu`. The mean is steady, but the worst row is not.
    errors = row_errors(in_vram, expected)
    assert errors.mean() < 0.05
    assert errors.max() < 0.12


def test_a_window_summarises_its_logits(mixed_file):
    rows = np.random.default_rng(0).standard_normal((3, 608), np.float32) * 9
    rows[1, 300], rows[2, 607] = -np.inf, np.nan
    path = write_gguf(mixed_file.with_name("rows.gguf"), {"general.architecture": "t"}, [("x", rows)], lambda _: "F32")
    with ExitStack() as resources:
        backend = open_backend(model_of(Pack(mixed_file)).experts, CUDA, "100%", "0", resources)
        table = backend.matrix(Pack(path).tensors["x"])
        summary = backend.record(lambda ops: ops.embed(table, 1), backend.states([], 3, CUDA.kv), 3, True)(
            Segment([0, 1, 2], 0)
        ).summary.copy()
    expected = np.stack([with_summary(row).summary for row in rows])
    np.testing.assert_array_equal(summary[:, 0], expected[:, 0])
    finite = np.isfinite(expected[:, 0])
    np.testing.assert_allclose(summary[:, 1][finite], expected[:, 1][finite], rtol=1e-5)


def test_a_silent_host_is_an_error_and_no_hung_gpu(mixed_file, monkeypatch):
    monkeypatch.setattr("strata.backends.cuda.doorbell.TIMEOUT_S", 0.2)
    monkeypatch.setattr("strata.backends.cuda.doorbell.KERNEL_WAIT_S", 0.1)
    monkeypatch.setattr("strata.backends.host.Host.answer", lambda *_: None)
    with open_engine(mixed_file, CUDA, "0", "0") as engine, pytest.raises(StrataError, match="did not answer"):
        engine.window([1])


@pytest.mark.parametrize(("family", "prompt", "width"), [("qwen35moe", 5, 1), ("deepseek4", PROMPT, 3)])
def test_no_kernel_waits_for_a_slow_host_and_no_bit_changes(monkeypatch, family, prompt, width):
    """A display's watchdog would end such a kernel. These families have state that a spoilt window could harm."""
    from strata.backends.host import Host

    path, ids = tiny(family).path, random_ids(prompt + 6, 256)
    with open_engine(path, CUDA) as all_in_vram:
        expected = forced_logits(all_in_vram, ids, prompt)
    answer, calls = Host.answer, []

    def late(host, steps, bell, *others):
        time.sleep(0.3)
        calls.append(bytes_at(bell, dtype_of(Doorbell).itemsize).view(dtype_of(Doorbell)))
        answer(host, steps, bell, *others)
        calls[-1] = bool(calls[-1]["timed_out"][0])

    monkeypatch.setattr("strata.backends.cuda.doorbell.KERNEL_WAIT_S", 1e-6)
    monkeypatch.setattr(Host, "answer", late)
    with open_engine(path, CUDA, "10%", "45%") as engine:
        np.testing.assert_array_equal(forced_logits(engine, ids, prompt, width), expected)
    assert calls == [False] + [True, False] * (6 // width)  # No kernel waits in a prompt, or in a window's second run.


def test_a_read_error_reaches_python_and_frees_the_gpu(mixed_file, tmp_path):
    path = shutil.copy(mixed_file, tmp_path / "model.gguf")
    with open_engine(path, CUDA, "0", "0") as engine:
        os.truncate(path, 8192)
        with pytest.raises(StrataError, match="changed while it was in use"):
            engine.window([1])


def refuse_pinning(monkeypatch):
    from cupy.cuda import runtime

    def refuse(*_):
        raise runtime.CUDARuntimeError(2)

    monkeypatch.setattr(runtime, "hostRegister", refuse)


def test_refused_pinning_leaves_a_working_engine(mixed_file, monkeypatch, caplog):
    with open_engine(mixed_file, replace(CUDA, pcie_share=0.0), "20%") as pinned:
        expected = forced_logits(pinned, IDS, 8)
    refuse_pinning(monkeypatch)
    with open_engine(mixed_file, CUDA, "20%") as engine:
        np.testing.assert_array_equal(forced_logits(engine, IDS, 8), expected)
        assert engine.store.memory.pinned_bytes < pinned.store.memory.pinned_bytes
    assert "Pinning" in caplog.text


@pytest.mark.parametrize("width", [1, 3])
def test_experts_that_are_not_pinned_reach_the_cache_and_change_no_bit(wide_file, caplog, width):
    with open_engine(wide_file, CUDA) as all_in_vram:
        expected = forced_logits(all_in_vram, IDS, PROMPT)
    settings = replace(CUDA, vram_cache=1.0, pcie_share=1.0, pinnable_bytes=0)
    with open_engine(wide_file, settings, "20%", lookahead=Preload()) as engine:
        at_first = engine.store.vram != 0
        np.testing.assert_array_equal(forced_logits(engine, IDS, PROMPT, width), expected)
        assert not engine.store.memory.pins_of(engine.store.ram.view(np.int64)).any() and not caplog.text
        assert ((engine.store.vram != 0) != at_first)[1:].any(axis=1).all() and engine.counters()["pcie_pairs"]


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    """This model has slots of two sizes, and so many experts that a short prompt leaves some out."""
    types = {"blk.1.ffn_up": "F16", "": "Q8_0"}
    return tiny_model(tmp_path_factory.mktemp("wide") / "model.gguf", types, replace(TINY, experts=96))


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr("strata.backends.cuda.ring.SEGMENT_BYTES", 100 << 10)
    monkeypatch.setattr("strata.backends.cuda.ring.SEGMENTS", 3)


@pytest.mark.parametrize(
    ("vram", "ram", "variant"),
    [("20%", "100%", ""), ("20%", "40%", ""), ("0", "0", ""), ("20%", "40%", "pageable"), ("20%", "40%", "mmap")],
)
@pytest.mark.parametrize("ring", ["part of a layer", "a whole layer"])
def test_streaming_changes_no_bit(wide_file, request, monkeypatch, vram, ram, variant, ring):
    if ring == "part of a layer":
        request.getfixturevalue("small_ring")
    settings = replace(CUDA, pcie_share=1.0, chunk=640, file_io="mmap" if variant == "mmap" else "direct")
    lengths, ids = (640, 12, 100, 639, 700), random_ids(700)
    with open_engine(wide_file, settings) as engine:
        expected = [forced_logits(engine, ids[:length], length) for length in lengths]
    if variant == "pageable":
        refuse_pinning(monkeypatch)
    with open_engine(wide_file, settings, vram, ram) as engine:
        for length, logits in zip(lengths, expected, strict=True):
            np.testing.assert_array_equal(forced_logits(engine, ids[:length], length), logits)
        assert engine.counters()["cpu_expert_ms"] == 0


@pytest.mark.parametrize("pcie_share", [0.0, 0.4])
@pytest.mark.parametrize("length", [20, 100, 400])
def test_the_cpu_helps_with_a_chunk_and_changes_no_bit(wide_file, small_ring, pcie_share, length):
    ids = random_ids(length)
    with open_engine(wide_file, replace(CUDA, chunk=640)) as engine:
        expected = forced_logits(engine, ids, length)
    with open_engine(wide_file, replace(CUDA, chunk=640, pcie_share=pcie_share), "20%", "60%") as engine:
        [output] = engine.prefill_chunks(ids)
        np.testing.assert_array_equal(output.values, expected)
        routed = np.zeros(engine.store.vram.shape, bool)
        np.put_along_axis(routed, output.routed.reshape(len(routed), -1), True, axis=1)
        assert 0 < engine.counters()["streamed_experts"] < (routed & (engine.store.vram == 0)).sum()
        assert engine.counters()["cpu_expert_ms"] > 0


def test_a_long_chunk_sends_the_likeliest_experts_and_the_routed_ones(wide_file, small_ring):
    with open_engine(wide_file, replace(CUDA, chunk=640, pcie_share=0.35), "20%", "40%") as engine:
        [output] = engine.prefill_chunks([7] * 640)  # Few experts serve one repeated token.
        outside, routed = engine.store.vram == 0, np.zeros(engine.store.vram.shape, bool)
        np.put_along_axis(routed, output.routed.reshape(len(routed), -1), True, axis=1)
        counters, ahead = engine.counters(), np.zeros_like(routed)
        for layer, size in enumerate(engine.store.layout.slot_bytes):
            by_address = sorted(np.flatnonzero(outside[layer]), key=lambda id: engine.store.ram[layer, id] or np.inf)
            ahead[layer, by_address[: RingShape.of(engine.store.layout, 640).slots(size)]] = True
    assert (outside & routed).sum() < counters["streamed_experts"] == (outside & routed | ahead).sum() < outside.sum()
    assert counters["cpu_expert_ms"] == 0


@pytest.mark.parametrize("length", [20, 90])
def test_a_long_chunk_borrows_the_cache_and_changes_no_bit(wide_file, length):
    ids = random_ids(length + 4)
    with open_engine(wide_file, replace(CUDA, chunk=96)) as engine:
        expected = forced_logits(engine, ids, length)
    with open_engine(wide_file, replace(CUDA, chunk=16, long_chunk=96, vram_cache=1.0), "60%") as engine:
        engine.plan, cached = replace(engine.plan, chunk=96), np.count_nonzero(engine.store.vram)
        engine.prefill(ids[:length])
        assert 0 < (left := np.count_nonzero(engine.store.vram)) < cached
        np.testing.assert_array_equal(forced_logits(engine, ids, length), expected)
        assert np.count_nonzero(engine.store.vram) > left


def test_an_mtp_head_drafts_the_same_after_a_long_chunk():
    path, prompt, outcomes = tiny("qwen35moe", other_spelling=True).path, random_ids(20, 256), []
    for settings in (replace(CUDA, chunk=20), replace(CUDA, chunk=9, long_chunk=20, vram_cache=1.0)):
        with open_engine(path, settings, "90%", speculation=Mtp(window=3)) as engine:
            tokens = list(engine.generate(prompt, 2, Sampler(), 0))
            outcomes.append((tokens, list(engine.executor.drafter.drafts(tokens[-1], engine.position))))
    assert outcomes[0] == outcomes[1]


def test_each_prompt_counts_its_own_streamed_experts(wide_file):
    with open_engine(wide_file, replace(CUDA, chunk=640, pcie_share=0.35), "20%", "40%") as engine:
        prompts = [7] * 256, [8] * 8, random_ids(256)
        readings = [measure(engine.scheduler.answer(Request(ids, 1), lambda: False)) for ids in prompts]
        total = engine.counters()["streamed_experts"]
    few, none, many = (reading.streamed_experts for reading in readings)
    assert 0 == none < few < many == total - few
    assert metrics_of(readings)["streamed_experts_per_prompt"] == total / 3


@pytest.mark.parametrize("length", [300, 640])
def test_a_read_error_ends_a_streamed_chunk_and_the_next_one_works(wide_file, small_ring, tmp_path, length):
    path, ids = shutil.copy(wide_file, tmp_path / "model.gguf"), random_ids(length)
    with open_engine(path, replace(CUDA, chunk=640), "20%", "20%") as engine:
        expected = forced_logits(engine, ids, length)
        os.truncate(path, int(engine.store.layout.extents["offset"][-1].min()))
        with pytest.raises(StrataError, match="changed while it was in use"):
            forced_logits(engine, ids, length)
        shutil.copy(wide_file, path)
        engine.store.file.check_unchanged = lambda: None  # The check would refuse the mended file.
        np.testing.assert_array_equal(forced_logits(engine, ids, length), expected)
