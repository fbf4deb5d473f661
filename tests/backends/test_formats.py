"""Every block format's kernels against the gguf package's dequantiser, on random bytes."""

from contextlib import ExitStack

import gguf
import numpy as np
import pytest

from strata.backends.cuda import tiling
from strata.backends.cuda.transfer import longest_shared
from strata.pack.formats import FORMATS, by_name
from strata.pack.tensor import Tensor
from tests.backends.bench import EXPERTS, USED, Bench, dequantize
from tests.models import CUDA, EVERY_CPU, EVERY_KERNEL, needs_gpu, row_errors

TYPES = [format.name for format in FORMATS.values() if format.block > 1]
THIRD = -(-len(TYPES) // 3)
TRIPLES = [(TYPES * 2)[first::THIRD][:3] for first in range(THIRD)]  # Each is a gate, an up and a down.
WIDTHS = [*range(1, 9), 37]
on_every_kernel = pytest.mark.parametrize("settings", EVERY_KERNEL)


def exact_inputs(tokens, cols):
    """Each 16 values are a power of two times integers that reach 127, as no pair's sum exceeds it: int8 holds them."""
    random = np.random.default_rng(cols)
    pairs = random.integers(-127, 128, (tokens, cols // 16, 8, 2))
    pairs[..., 1] *= np.where(np.abs(pairs.sum(axis=-1)) > 127, -1, 1)
    pairs[:, :, 0] = 127, 0
    pairs = random.permuted(pairs, axis=3)[:, :, random.permutation(8)] * random.choice(
        [-1, 1], (tokens, cols // 16, 1, 1)
    )
    pairs[1], pairs[2] = (64, 63), (-63, -64)
    lanes = pairs.reshape(tokens, cols // 16, 16)
    return (lanes * 2.0 ** random.integers(-10, -7, (tokens, cols // 16, 1))).reshape(tokens, cols).astype(np.float32)


@pytest.fixture
def bench(tmp_path, settings):
    with ExitStack() as resources:
        yield Bench(tmp_path / "tensors", settings, resources)


def assert_same_at_every_width(outputs):
    for output in outputs:
        np.testing.assert_array_equal(output, outputs[-1][: len(output)])


def test_the_table_of_formats_agrees_with_the_gguf_package():
    for format in FORMATS.values():
        if format.name != "Q2_0":
            known = gguf.GGMLQuantizationType[format.name]
            assert (format.id, format.block, format.block_bytes) == (known, *gguf.GGML_QUANT_SIZES[known])


def test_tensor_dequantises_q2_0(tmp_path):
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100, *[0b01010101] * 14, 0b00110101]), np.uint8)
    tensor = Tensor("t", (1, 64), by_name("Q2_0"), tmp_path, 0)
    expected = [[-0.5, 0, 0.5, 1, *[0] * 58, 1, -0.5]]
    assert tensor.floats(block).tolist() == dequantize("Q2_0", block[None]).tolist() == expected


@on_every_kernel
@pytest.mark.parametrize("type", TYPES)
def test_embed_decodes_exactly(bench, settings, type):
    table, weights = bench.random(type, (37, 8192), least=0, most=np.finfo(np.float32).max)
    bench.open()
    [output] = bench.run(lambda ops, table: ops.embed(table, 1), [table], [37])
    flushed = 2.0**-122 if settings.device == "cuda" else 0  # MXFP4's two least scales are subnormal
    np.testing.assert_allclose(output, weights, rtol=0, atol=flushed)


@on_every_kernel
@pytest.mark.parametrize("type", TYPES)
def test_matmul_is_right_to_rounding_and_the_same_at_every_width(bench, type):
    shapes = [(3, 32), (5, 64), (37, 160), (67, 320), (7, 352), (1, 256), (9, 640), (5, 2080), (67, 2560), (3, 4352)]
    bench.open()
    for rows, cols in (shape for shape in shapes if shape[1] % by_name(type).block == 0):
        x, (matrix, weights) = exact_inputs(37, cols), bench.random(type, (rows, cols))
        outputs = bench.run(lambda ops, x, w: ops.matmul(ops.embed(x, 1), w)[0], [bench.floats(x), matrix], WIDTHS)
        assert (np.abs(outputs[-1] - x @ weights.T) <= 1e-6 * np.abs(x) @ np.abs(weights.T)).all()
        assert_same_at_every_width(outputs)


@needs_gpu
@pytest.mark.parametrize("settings", [CUDA], ids=["cuda"])
@pytest.mark.parametrize("type", [*TYPES, "F16", "BF16"])
def test_tensor_cores_round_only_the_weights_and_give_the_same_bits_in_any_tile(bench, monkeypatch, type):
    """fp16 holds these inputs, so the sums are those of the rounded weights."""
    bench.open()
    block = by_name(type).block
    for rows, cols in [(261, 3 * max(block, 16)), (36, 512)]:
        x, (matrix, weights) = exact_inputs(150, cols), bench.random(type, (rows, cols))
        weights, outputs = weights.astype(np.float16).astype(np.float64), []
        for waves, widths in [(10**6, [64, 97]), (0, [150])]:
            monkeypatch.setattr(tiling, "_WIDE_WAVES", waves)
            outputs += bench.run(lambda ops, x, w: ops.matmul(ops.embed(x, 1), w)[0], [bench.floats(x), matrix], widths)
        assert (np.abs(outputs[-1] - x @ weights.T) <= 1e-5 * np.abs(x) @ np.abs(weights.T)).all()
        assert_same_at_every_width(outputs)


@pytest.mark.parametrize("settings", EVERY_CPU)
@pytest.mark.parametrize("type", ["Q8_0", "Q4_1", "IQ2_S"])
@pytest.mark.parametrize(("rows", "cols", "tokens"), [(70, 256, 197), (21, 10240, 11), (2, 65536, 7)])
def test_matmul_spans_batches_of_tokens_and_panels_of_rows(bench, type, rows, cols, tokens):
    bench.open()
    x, (matrix, weights) = exact_inputs(tokens, cols), bench.random(type, (rows, cols))
    outputs = bench.run(lambda ops, x, w: ops.matmul(ops.embed(x, 1), w)[0], [bench.floats(x), matrix], [1, 3, tokens])
    assert (np.abs(outputs[-1] - x @ weights.T) <= 1e-6 * np.abs(x) @ np.abs(weights.T)).all()
    assert_same_at_every_width(outputs)


@on_every_kernel
@pytest.mark.parametrize("types", TRIPLES, ids="-".join)
def test_experts_of_mixed_types(bench, settings, types):
    width, inner = 512, 256
    shapes = [(EXPERTS, inner, width), (EXPERTS, inner, width), (EXPERTS, width, inner)]
    stacks, (gate, up, down) = zip(*map(bench.random, types, shapes), strict=True)
    x = exact_inputs(longest_shared(EXPERTS, USED) + 3, width)
    logits = np.random.default_rng(0).standard_normal((len(x), EXPERTS), np.float32)
    inputs = [bench.floats(x), bench.floats(logits)]
    bench.open(stacks)
    *outputs, prompt = bench.run(
        lambda ops, x, logits: ops.experts(ops.embed(x, 1), ops.route(ops.embed(logits, 1), 0)),
        inputs,
        [*WIDTHS, len(x)],
    )

    shares = np.exp(logits) * (logits >= np.sort(logits)[:, [-USED]])
    gates, ups = x @ gate.mT, x @ up.mT  # [experts, tokens, inner]
    each = gates / (1 + np.exp(-gates)) * ups @ down.mT
    expected = np.einsum("te,etw->tw", shares / shares.sum(axis=1, keepdims=True), each)
    # The input of `down` is rounded to int8, or on the GPU a long prompt's operands to fp16.
    assert row_errors(outputs[-1], expected[: WIDTHS[-1]]).max() < 2e-2
    assert row_errors(prompt, expected).max() < (4e-3 if settings.device == "cuda" else 2e-2)
    assert_same_at_every_width(outputs)
