"""The dense and the stateful ops, on the CPU and CUDA, against their twins in `reference`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from strata.backends.cuda.fusion import fused_launches
from strata.backends.forms import SIGMOID, SILU
from strata.backends.memory import bytes_at
from strata.backends.shapes import (
    AttentionShape,
    ConvolutionShape,
    DeltaNetShape,
    IndexerShape,
    KvOptions,
    Rope,
    SavedShape,
    Yarn,
)
from strata.pack.pack import Pack
from strata.pack.rows import RowTable
from tests.backends.twins import FP16, INT8, ROUNDING, TYPES, WIDTHS, assert_close, inputs, normal, tolerance, twins
from tests.models import EVERY_KERNEL

__all__ = ["twins"]  # It is a fixture.
pytestmark = pytest.mark.parametrize("settings", EVERY_KERNEL)


@pytest.mark.parametrize("type", TYPES)
def test_embed(twins, type):
    with twins({"table": normal(50, 96)}, {"table": type}) as run:
        for tokens in ([49], [0, 7, 7, 49], range(37)):
            assert_close(run(lambda ops, w: ops.embed(w["table"], 12.0), tokens), ROUNDING)


@pytest.mark.parametrize("width", [16, 1040, 2560])
def test_norm_add_and_last(twins, width):
    arrays = {"x": normal(37, width) * 1e-3, "update": normal(37, width, seed=1), "weight": normal(width)}
    with twins(arrays) as run:
        for tokens in map(range, (1, 8, 37)):
            assert_close(run(lambda ops, w: ops.norm(ops.embed(w["x"], 1), w["weight"], 1e-6), tokens), ROUNDING)
            assert_close(
                run(lambda ops, w: ops.add(ops.embed(w["x"], 500), ops.embed(w["update"], 1), 0.22), tokens), ROUNDING
            )
            assert_close(run(lambda ops, w: ops.last(ops.embed(w["x"], 1)), tokens), ROUNDING)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize(
    ("rows", "cols"), [(37, 32), (131, 352), (33, 320), (17, 640), (65, 1024), (9, 2560), (5, 12320)]
)
def test_matmul_is_right_and_the_same_at_every_width(twins, settings, type, rows, cols):
    with twins({"x": normal(37, cols), "w": normal(rows, cols, seed=1)}, {"w": type}) as run:
        outputs = [run(lambda ops, w: ops.matmul(ops.embed(w["x"], 1), w["w"])[0], range(n)) for n in WIDTHS]
    for width, output in zip(WIDTHS, outputs, strict=True):
        assert_close(output, tolerance(type))
        np.testing.assert_array_equal(output[0].values, outputs[-1][0].values[:width])


@pytest.mark.parametrize("types", [("Q8_0", "Q8_0", "Q8_0"), ("Q8_0", "Q8_0", "F16"), ("BF16", "Q8_0", "BF16")])
def test_matmul_of_several_matrices(twins, settings, types):
    arrays = {"x": normal(9, 160), "a": normal(70, 160), "b": normal(133, 160), "c": normal(21, 160)}
    with twins(arrays, dict(zip("abc", types, strict=True))) as run:
        for width in (1, 9):
            for i in range(3):
                outputs = run(
                    lambda ops, w, i=i: ops.matmul(ops.embed(w["x"], 1), w["a"], w["b"], w["c"])[i], range(width)
                )
                assert_close(outputs, tolerance(types[i]))


@pytest.mark.parametrize("type", TYPES)
def test_matmul_sums_past_fp16(twins, type):
    x = np.resize(np.float32([6000, 0]), (1, 256))
    with twins({"x": x, "w": np.ones((3, 256), np.float32)}, {"w": type}) as run:
        ours, _ = run(lambda ops, w: ops.matmul(ops.embed(w["x"], 1), w["w"])[0], [0])
    np.testing.assert_allclose(ours.values, 768_000, rtol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_matmul_does_not_hide_a_non_finite_input(twins, poison):
    x = normal(1, 128)
    x[0, 77] = poison
    with twins({"x": x, "w": normal(5, 128)}, {"w": "Q8_0"}) as run:
        ours, _ = run(lambda ops, w: ops.matmul(ops.embed(w["x"], 1), w["w"])[0], [0])
    assert not np.isfinite(ours.values).any()


@pytest.mark.parametrize("cols", [96, 416])
def test_matmul_of_a_long_prompt(twins, settings, cols):
    """The prompt is long enough for tensor cores, and its activations are far past fp16's range."""
    arrays = {
        "x": np.concatenate([normal(150, cols), normal(380, cols)]),
        "a": normal(70, cols),
        "b": normal(133, cols),
        "c": normal(3, cols),
    }
    with twins(arrays, dict.fromkeys("abc", "Q8_0")) as run:
        for width, scale, i in [(64, 1, 0), (150, 1e5, 1), (75, 1e-2, 2), (530, 1, 1)]:
            outputs = run(
                lambda ops, w, s=scale, i=i: ops.matmul(ops.embed(w["x"], s), w["a"], w["b"], w["c"])[i], range(width)
            )
            assert_close(outputs, FP16 if settings.device == "cuda" else 3 * INT8)  # A row of `c` has 3 values.


@pytest.mark.parametrize(
    "forward",
    [
        lambda ops, w: ops.norm(*inputs(ops, w, "a"), w["per_slice"], 1e-6, 272),
        lambda ops, w: ops.norm(*inputs(ops, w, "a"), w["per_value"], 1e-6, 272),
        lambda ops, w: ops.activate(*inputs(ops, w, "a"), SILU),
        lambda ops, w: ops.activate(ops.embed(w["a"], 50), SIGMOID, *inputs(ops, w, "b")),
        lambda ops, w: ops.repeat(*inputs(ops, w, "narrow"), 3),
        lambda ops, w: ops.gated_broadcast(*inputs(ops, w, "narrow"), *ops.matmul(*inputs(ops, w, "b"), w["three"])),
        lambda ops, w: ops.gated_broadcast(
            *inputs(ops, w, "narrow"), *ops.matmul(*inputs(ops, w, "b"), w["three"]), 2, *inputs(ops, w, "a")
        ),
        lambda ops, w: ops.gated_sum(*inputs(ops, w, "a", "b"), 3),
        lambda ops, w: ops.stream_dot(*inputs(ops, w, "a", "b"), 3),
    ],
    ids=["head norm", "stream norm", "silu", "gate", "repeat", "broadcast", "onto", "sum", "stream dot"],
)
def test_ops_on_streams_and_heads(twins, forward):
    arrays = {
        "a": normal(37, 816),
        "b": normal(37, 816, seed=1),
        "narrow": normal(37, 272),
        "three": normal(3, 816) / 30,
    }
    with twins(arrays | {"per_slice": normal(272), "per_value": normal(816)}) as run:
        for tokens in (1, 37):
            assert_close(run(forward, range(tokens)), ROUNDING)


def broadcast_and_norm(ops, w):
    [logits] = ops.matmul(*inputs(ops, w, "b"), w["three"])
    narrow, base = inputs(ops, w, "narrow", "a")
    return ops.add(ops.norm(x := ops.gated_broadcast(narrow, logits, 2, base), w["per_value"], 1e-6, 272), x, 1)


def add_and_norm(ops, w):
    return ops.add(ops.norm(x := ops.add(*inputs(ops, w, "a", "b"), 0.3), w["per_value"], 1e-6), x, 1)


def matmul_and_activate(ops, w):
    _, y = ops.matmul(*inputs(ops, w, "a"), w["three"], w["down"])
    return ops.add(ops.activate(y, SILU), y, 1)


def matmul_and_sum(ops, w):
    x, narrow = inputs(ops, w, "a", "narrow")
    [logits] = ops.matmul(narrow, w["up"])
    return ops.add(ops.repeat(ops.gated_sum(x, logits, 3), 3), logits, 1)


def gated_deltanet(ops, w):
    qkv, gate, narrow = inputs(ops, w, "qkv", "gate", "narrow")
    beta, alpha = ops.matmul(narrow, w["beta"], w["alpha"])
    heads = ops.deltanet(ops.convolve(qkv, w["taps"], w["history"]), beta, alpha, w["rates"], w["bias"], w["state"])
    return ops.activate(gate, SILU, ops.norm(heads, w["per_head"], 1e-6, 48))


@pytest.mark.parametrize(
    "forward", [broadcast_and_norm, add_and_norm, matmul_and_activate, matmul_and_sum, gated_deltanet]
)
def test_what_a_window_fuses_has_the_bits_of_a_short_prompt(twins, settings, forward):
    shapes = {"a": (37, 816), "b": (37, 816), "narrow": (37, 272), "qkv": (37, 384), "gate": (37, 192)}
    shapes |= {"per_value": (816,), "per_head": (48,), "taps": (4, 384), "bias": (4,), "rates": (4,)}
    matrices = {"three": (3, 816), "down": (48, 816), "up": (816, 272), "beta": (4, 272), "alpha": (4, 272)}
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate((shapes | matrices).items())}
    arrays |= {name: arrays[name] / 20 for name in matrices} | {"rates": -np.abs(arrays["rates"])}
    with twins(arrays, states={"history": ConvolutionShape(384, 4), "state": DeltaNetShape(2, 4, 48)}) as run:
        assert_close(whole := run(forward, range(37)), 1e-4)
        for first, end in pairwise([0, 1, 4, 12, 13, 21]):
            np.testing.assert_array_equal(run(forward, range(first, end), first)[0].values, whole[0].values[first:end])
        if settings.device == "cuda":
            backend, weights, pool = run.sides[0]
            steps = backend.op_list(lambda ops: forward(ops, weights), pool, 1, True).steps
            assert len(list(fused_launches(steps, 1))) < len(steps)


def test_a_window_with_the_rows_of_a_prompt(twins, settings):
    def forward(ops, w):
        x = ops.reshape(ops.norm(*inputs(ops, w, "x"), w["weight"], 1e-6), 128)
        return ops.activate(ops.matmul(x, w["w"])[0], SILU)

    with twins({"x": normal(8, 1024), "weight": normal(1024), "w": normal(48, 128)}, {"w": "F16"}) as run:
        assert_close(run(forward, range(8)), FP16)


def test_lookup_reads_rows_from_the_file(twins, tmp_path):
    def row_ids(segment):
        tokens, position, *_ = segment
        return (np.array(tokens)[:, None] * [1, 7, 31] + position) % 50

    with twins({"table": normal(50, 160)}, {"table": "Q8_0"}) as run:
        table = RowTable(Pack(tmp_path / "t.gguf").tensors["table"])
        for tokens in ([49], range(37)):
            ours, _ = run(lambda ops, w: ops.lookup(table, 3, row_ids), tokens, 5)
            np.testing.assert_array_equal(ours.values, table.tensor.floats()[row_ids((tokens, 5))].reshape(-1, 480))


# (position, tokens): windows kept whole, in part and not at all; chunks across tile edges and past the 512
# positions that a GPU block covers at once; then a new sequence over the stale state.
PASSES = [
    (0, 1),
    (1, 30),
    (31, 1),
    (32, 8),
    (35, 8),
    (35, 3),
    (38, 472),
    (510, 8),
    (518, 2),
    (519, 9),
    (528, 1),
    (0, 3),
]


def assert_close_in_every_pass(run, forward, limit):
    for number, (position, count) in enumerate(PASSES):  # a pass that is redone has other tokens
        assert_close(run(forward, range(position + number, position + number + count), position), limit)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rope"),
    [
        (4, 2, 64, Rope(1e4, 64, True)),
        (6, 2, 40, Rope(1e4, 40)),
        (2, 2, 8, Rope(1e4, 4, True)),
        (18, 1, 72, Rope(1e4, 8)),
        (4, 1, 256, Rope(1e7, 64)),
    ],
)
@pytest.mark.parametrize("dtype", ["f16", "int8"])
def test_attention(twins, settings, dtype, heads, kv_heads, size, rope):
    arrays = {
        name: normal(600, n * size, seed=ord(name)) for name, n in [("q", heads), ("k", kv_heads), ("v", kv_heads)]
    }
    states = {"cache": AttentionShape(heads, kv_heads, size, size**-0.5, rope)}
    with twins(arrays, states=states, settings=replace(settings, kv=KvOptions(dtype))) as run:
        assert_close_in_every_pass(run, lambda ops, w: ops.attention(*inputs(ops, w, *"qkv"), w["cache"]), FP16)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype"),
    [
        (8, 2, 64, 128, "f16"),
        (2, 1, 64, 1, "f16"),
        (3, 3, 64, 45, "int8"),
        (2, 1, 512, 0, "f16"),
        (2, 1, 512, 0, "int8"),
    ],
)
def test_attention_with_sinks_a_window_or_wide_heads(twins, settings, heads, kv_heads, size, window, dtype):
    """The passes go round a window's ring, and one is longer than the ring."""
    arrays = {
        name: normal(600, n * size, seed=ord(name)) for name, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    }
    rope = Rope(1e4, size, factor=8.0, yarn=Yarn(64), magnitude=1.2)
    states = {"cache": AttentionShape(heads, kv_heads, size, size**-0.5, rope, window=window)}

    def forward(ops, w):
        return ops.attention(*inputs(ops, w, *"qkv"), w["cache"], sinks=w["sinks"])

    with twins(
        arrays | {"sinks": 3 * normal(heads)}, states=states, settings=replace(settings, kv=KvOptions(dtype))
    ) as run:
        assert_close_in_every_pass(run, forward, FP16 * (1 + (dtype == "int8")))


def test_int8_cells_have_a_scale_for_each_64_numbers(twins, settings):
    """A sequence's first token attends to itself alone, so its output is its value as the cache holds it."""
    v = normal(4, 3, 64) * np.float32([[1e-6], [1], [3e3]])
    v[1, 1], v[2, 1], v[3, 1, 5] = 0, np.arange(64) * 2 + 0.5, np.nan
    v[2, 1, 0] = 127  # This makes the others ties.
    scales = (np.abs(v).max(-1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    codes = np.rint(v / np.where(scales == 0, 1, scales)).clip(-127, 127)
    expected = (codes * scales).astype(np.float16).reshape(4, 192)
    assert np.isnan(expected[3, 64:128]).all()

    states = {"cache": AttentionShape(1, 1, 192, 1.0, Rope(1e4, 8))}
    arrays = {"q": normal(4, 192), "k": normal(4, 192), "v": v.reshape(4, 192)}
    with twins(arrays, states=states, settings=replace(settings, kv=KvOptions("int8"))) as run:
        for token in range(4):
            for output in run(lambda ops, w: ops.attention(*inputs(ops, w, *"qkv"), w["cache"]), [token]):
                np.testing.assert_array_equal(output.values[0], expected[token])


def sparse_twins(twins, settings, index_heads, size, block_size, budget, heads=2, kv_heads=1, rows=600):
    widths = {"q": 64 * heads, "k": 64 * kv_heads, "v": 64 * kv_heads, "index_q": index_heads * size, "index_k": size}
    arrays = {name: normal(rows, width, seed=seed) for seed, (name, width) in enumerate(widths.items())}
    indexer = IndexerShape(index_heads, size, block_size, budget, Rope(1e4, 16), 1e-6)
    states = {"cache": AttentionShape(heads, kv_heads, 64, 0.125, Rope(1e4, 16), indexer), "index": indexer}
    return twins(arrays | {"key_norm": normal(size)}, states=states, settings=settings)


def attend_sparsely(ops, w):
    selection = ops.select(*inputs(ops, w, "index_q", "index_k"), w["key_norm"], w["index"])
    return ops.attention(*inputs(ops, w, *"qkv"), w["cache"], selection)


@pytest.mark.parametrize(
    ("indexer", "heads", "kv"),
    [
        ((4, 128, 4, 3), (2, 1), KvOptions()),
        ((1, 16, 4, 100), (2, 1), KvOptions()),  # with one head, half of the scores are 0 and tie
        ((2, 32, 1, 300), (2, 1), KvOptions()),
        ((4, 128, 4, 20), (24, 2), KvOptions("int8", resident=100)),
        ((3, 24, 8, 5), (6, 2), KvOptions("f16", resident=1)),
    ],
    ids=str,
)
def test_sparse_attention(twins, settings, indexer, heads, kv):
    with sparse_twins(twins, replace(settings, kv=kv), *indexer, *heads) as run:
        assert_close_in_every_pass(run, attend_sparsely, FP16)


def test_selection_among_more_blocks_than_a_gpu_block_has_threads(twins, settings):
    with sparse_twins(twins, replace(settings, max_context=1300), 2, 16, 1, 10, rows=1300) as run:
        run(attend_sparsely, range(1220))
        for position, count in [(1220, 1), (1221, 8), (1225, 70)]:
            assert_close(run(attend_sparsely, range(position, position + count), position), FP16)


def test_a_window_reads_the_pages_that_it_fetched_from_their_slots(twins, settings):
    with sparse_twins(twins, replace(settings, kv=KvOptions(resident=200)), 4, 16, 4, 5) as run:
        run(attend_sparsely, range(150))
        assert_close(run(attend_sparsely, range(150, 158), 150), FP16)
        [(_, ours, pool), _] = run.sides
        in_ram = pool.caches[ours["cache"]]
        bytes_at(in_ram.pages, in_ram.page_count * in_ram.page_bytes)[:] = 0xFF  # NaN
        assert_close(run(attend_sparsely, range(150, 158), 150), FP16)


def test_a_restored_checkpoint_forgets_all_later_passes(twins, settings):
    with sparse_twins(twins, replace(settings, kv=KvOptions("int8", resident=24)), 4, 16, 4, 3) as run:
        run(attend_sparsely, range(70))  # This leaves a block open.
        checkpoints = [pool.checkpoint(0) for _, _, pool in run.sides]
        expected = run(attend_sparsely, range(70, 78), 70)
        for position, count in [(70, 80), (150, 8)]:
            run(attend_sparsely, range(300, 300 + count), position)
        for (_, _, pool), checkpoint in zip(run.sides, checkpoints, strict=True):
            pool.restore(0, checkpoint)
        for output, before in zip(run(attend_sparsely, range(70, 78), 70), expected, strict=True):
            np.testing.assert_array_equal(output.values, before.values)


def test_a_saved_activation_holds_rows_between_passes_and_a_checkpoint_its_first(twins):
    x = normal(20, 48)

    def keep(ops, w):
        ops.save(*inputs(ops, w, "x"), w["saved"])
        return ops.embed(w["x"], -1)  # This takes the buffer that the saved rows had.

    with twins({"x": x}, states={"saved": SavedShape(8, 48)}) as run:
        run(keep, range(5))
        checkpoints = [pool.checkpoint(0) for _, _, pool in run.sides]
        run(keep, range(10, 18))
        for output in run(lambda ops, w: ops.reshape(ops.load(w["saved"]), 16), [0, 0, 0]):
            np.testing.assert_array_equal(output.values, x[10:13].reshape(9, 16))
        for (_, _, pool), checkpoint in zip(run.sides, checkpoints, strict=True):
            pool.restore(0, checkpoint)
        for output in run(lambda ops, w: ops.load(w["saved"]), [0]):
            np.testing.assert_array_equal(output.values, x[:1])


@pytest.mark.parametrize(("channels", "dilation"), [(48, 1), (1104, 3)])
def test_convolve(twins, channels, dilation):
    arrays = {"x": normal(600, channels), "taps": normal(4, channels)}
    with twins(arrays, states={"history": ConvolutionShape(channels, 4, dilation)}) as run:
        assert_close_in_every_pass(
            run, lambda ops, w: ops.convolve(*inputs(ops, w, "x"), w["taps"], w["history"]), ROUNDING
        )


@pytest.mark.parametrize("shape", [DeltaNetShape(2, 6, 16), DeltaNetShape(1, 2, 128)], ids=str)
def test_deltanet(twins, shape):
    heads = shape.value_heads
    arrays = {"qkv": normal(600, shape.channels), "x": normal(600, 16), "rates": -np.abs(normal(heads)) / 20}
    arrays |= {"beta": normal(heads, 16) / 2, "alpha": normal(heads, 16, seed=1) * 2, "bias": normal(heads, seed=1)}

    def forward(ops, w):
        beta, alpha = ops.matmul(*inputs(ops, w, "x"), w["beta"], w["alpha"])
        return ops.deltanet(*inputs(ops, w, "qkv"), beta, alpha, w["rates"], w["bias"], w["state"])

    with twins(arrays, states={"state": shape}) as run:
        assert_close_in_every_pass(run, forward, 1e-4)
