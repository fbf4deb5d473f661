"""Latent attention and the ops around it, on the CPU and CUDA, against their twins in `reference`."""

from dataclasses import replace

import numpy as np
import pytest

from strata.backends.forms import StreamRule
from strata.backends.ops import Compressed
from strata.backends.shapes import CompressorShape, DeltaNetShape, IndexerShape, KvOptions, LatentShape, Rope, Yarn
from tests.backends.test_ops import assert_close_in_every_pass
from tests.backends.twins import FP16, ROUNDING, assert_close, inputs, normal, tolerance, twins
from tests.models import EVERY_KERNEL

__all__ = ["twins"]  # It is a fixture.
pytestmark = pytest.mark.parametrize("settings", EVERY_KERNEL)


def rope(dimensions):
    return Rope(1e4, dimensions, True, factor=8.0, yarn=Yarn(64), magnitude=1.2) if dimensions else Rope(1.0, 0)


def latent(heads, size, value_size, rotated, **options):
    return LatentShape(heads, 1, size, size**-0.5, rope(rotated), value_size=value_size, **options)


@pytest.mark.parametrize(("type", "rows", "cols"), [("F32", 37, 48), ("Q8_0", 80, 192), ("F16", 16, 1040)])
def test_grouped_matmul_is_right_and_the_same_in_a_window(twins, settings, type, rows, cols):
    def forward(ops, w):
        return ops.grouped_matmul(*inputs(ops, w, "x"), w["stack"], 3)

    with twins({"x": normal(200, 3 * cols), "stack": normal(3 * rows, cols)}, {"stack": type}) as run:
        assert_close(run(forward, range(200)), max(tolerance(type), FP16))
        assert_close(whole := run(forward, range(11)), tolerance(type))
        for width in (1, 6):
            np.testing.assert_array_equal(run(forward, range(width))[0].values, whole[0].values[:width])


@pytest.mark.parametrize(("names", "slices"), [("ab", 4), ("bab", 1)])
def test_concat(twins, names, slices):
    with twins({"a": normal(37, 1040), "b": normal(37, 48)}) as run:
        for tokens in (1, 37):
            ours, reference = run(lambda ops, w: ops.concat(*inputs(ops, w, *names), slices=slices), range(tokens))
            np.testing.assert_array_equal(ours.values, reference.values)


@pytest.mark.parametrize(
    ("shape", "dtype"), [(latent(1, 48, 32, 16), "f16"), (latent(18, 80, 80, 12), "int8")], ids=["narrow", "odd"]
)
def test_latent_attention(twins, settings, shape, dtype):
    arrays = {"q": normal(600, shape.heads * shape.head_size), "k": normal(600, shape.head_size, seed=1)}
    with twins(arrays, states={"cache": shape}, settings=replace(settings, kv=KvOptions(dtype))) as run:
        assert_close_in_every_pass(run, lambda ops, w: ops.latent_attention(*inputs(ops, w, *"qk"), w["cache"]), FP16)


@pytest.mark.parametrize("dtype", ["f16", "int8"])
@pytest.mark.parametrize("shape", [latent(20, 576, 512, 64), latent(3, 512, 512, 64)], ids=["576", "512"])
def test_latent_attention_of_the_published_sizes_is_the_same_in_a_window(twins, settings, shape, dtype):
    def forward(ops, w):
        return ops.latent_attention(*inputs(ops, w, *"qk"), w["cache"], sinks=w["sinks"])

    arrays = {"q": normal(76, shape.heads * shape.head_size), "k": normal(76, shape.head_size, seed=1)}
    arrays["sinks"] = 3 * normal(shape.heads)
    with twins(arrays, states={"cache": shape}, settings=replace(settings, kv=KvOptions(dtype))) as run:
        assert_close(run(forward, range(66)), FP16)
        assert_close(whole := run(forward, range(66, 76), 66), FP16)
        np.testing.assert_array_equal(run(forward, range(70, 73), 70)[0].values, whole[0].values[4:7])


def test_heads_have_the_same_bits_however_threads_share_them(twins, settings):
    if settings.device != "cpu":
        pytest.skip("Only the CPU shares heads among threads.")

    def forward(ops, w):
        return ops.latent_attention(*inputs(ops, w, *"qk"), w["cache"])

    arrays = {"q": normal(71, 51 * 48), "k": normal(71, 48, seed=1)}
    states = {"cache": latent(51, 48, 32, 16)}
    for threads in (1, 5, 7, 9):  # A job then has up to 4, 3, 2 and 1 groups of heads.
        with twins(arrays, states=states, settings=replace(settings, threads=threads)) as run:
            assert_close(whole := run(forward, range(71)), FP16)
            np.testing.assert_array_equal(run(forward, [70], 70)[0].values, whole[0].values[70:])


@pytest.mark.parametrize(("ratio", "window", "dtype"), [(4, 45, "int8"), (128, 128, "f16")])
def test_compressed_cells_join_a_sliding_window(twins, settings, ratio, window, dtype):
    def forward(ops, w):
        q, k, entries = inputs(ops, w, "q", "k", "entries")
        return ops.latent_attention(q, k, w["own"], compressed=Compressed(entries, w["compressed"]))

    arrays = {"q": normal(600, 128), "k": normal(600, 64), "entries": 2 * normal(600, 64, seed=1)}
    states = {"own": latent(2, 64, 64, 16, window=window), "compressed": latent(2, 64, 64, 16, ratio=ratio)}
    with twins(arrays, states=states, settings=replace(settings, kv=KvOptions(dtype))) as run:
        assert_close_in_every_pass(run, forward, 2 * FP16)


@pytest.mark.parametrize(("heads", "size", "rotated", "compressed"), [(64, 16, 8, True), (2, 24, 0, False)])
def test_a_weighted_indexer_selects_blocks_or_compressed_cells(twins, heads, size, rotated, compressed):
    """Weights and scores may be negative. With two heads, a quarter of the scores are 0 and tie."""

    def forward(ops, w):
        q, k, x, index_q, index_k = inputs(ops, w, "q", "k", "x", "index_q", "index_k")
        ops.select_pooled(index_q, *ops.matmul(x, w["weights"]), index_k, w["index"])
        if compressed:
            return ops.latent_attention(q, k, w["own"], compressed=Compressed(x, w["other"], ops.selected(w["index"])))
        return ops.latent_attention(q, k, w["own"], ops.selected(w["index"]))

    widths = {"q": 64, "k": 32, "x": 32, "index_q": heads * size, "index_k": size}
    arrays = {name: normal(600, width, seed=seed) for seed, (name, width) in enumerate(widths.items())}
    states = {"own": latent(2, 32, 32, rotated, window=9 * compressed), "other": latent(2, 32, 32, rotated, ratio=4)}
    states["index"] = IndexerShape(heads, size, 4, 5, rope(rotated), 1e-6, pooled=True)
    with twins(arrays | {"weights": normal(heads, 32)}, states=states) as run:
        assert_close_in_every_pass(run, forward, FP16)


@pytest.mark.parametrize("shape", [CompressorShape(136, 4, overlaps=True), CompressorShape(8, 128)], ids=str)
def test_compress(twins, shape):
    def forward(ops, w):
        pooled = ops.compress(*inputs(ops, w, "x", "gates"), w["biases"], w["state"], w["shift"])
        return ops.add(pooled, *inputs(ops, w, "small"), 1)  # Most rows are 0, of which there is no relative error.

    arrays = {"x": normal(600, shape.width), "gates": 3 * normal(600, shape.width, seed=1), "shift": normal(shape.size)}
    arrays |= {"biases": normal(shape.ratio * shape.width), "small": normal(600, shape.size, seed=2) / 100}
    with twins(arrays, states={"state": shape}) as run:
        assert_close_in_every_pass(run, forward, ROUNDING)


@pytest.mark.parametrize(("size", "floor"), [(128, -5.0), (16, -np.inf)])
def test_deltanet_with_a_decay_by_channel(twins, size, floor):
    def forward(ops, w):
        qkv, x, alpha = inputs(ops, w, "qkv", "x", "alpha")
        return ops.deltanet(qkv, *ops.matmul(x, w["beta"]), alpha, w["rates"], w["bias"], w["state"])

    arrays = {"qkv": normal(600, 6 * size), "x": normal(600, 16), "alpha": normal(600, 2 * size, seed=1)}
    arrays |= {"beta": normal(2, 16) / 2, "rates": np.float32([-1.5, -0.7]), "bias": normal(2 * size) - 4}
    with twins(arrays, states={"state": DeltaNetShape(2, 2, size, by_channel=True, floor=floor)}) as run:
        assert_close_in_every_pass(run, forward, 1e-4)


@pytest.mark.parametrize("logits", [0, 4, 24])
def test_streams_are_read_and_written(twins, logits):
    def forward(ops, w):
        [x] = inputs(ops, w, "x")
        if not logits:
            return ops.read_streams(x)[0]
        read, weights = ops.read_streams(x, *ops.matmul(x, w["fn"]), StreamRule(w["scales"], w["bases"], 20, 1e-3))
        return read if weights is None else ops.write_streams(x, read, weights)

    arrays = {"x": normal(37, 4 * 1040), "fn": normal(logits or 1, 4 * 1040) / 30, "bases": normal(logits or 1)}
    with twins(arrays | {"scales": np.float32([0.5, 0.8, 1.7])}) as run:
        for tokens in (1, 37):
            assert_close(run(forward, range(tokens)), ROUNDING)
