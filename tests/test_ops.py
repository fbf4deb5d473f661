"""Every CPU and CUDA op against its twin in `reference`. Inputs come in as rows of an F32 embedding table."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_model import write_gguf
from strata.backends.shapes import AttentionShape, ConvolutionShape, DeltaNetShape, IndexerShape, Rope
from strata.engine.devices import open_device
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.rows import RowTable
from tests.models import EVERY_KERNEL, REFERENCE, TINY, row_errors, tiers_for, tiny_model

pytestmark = pytest.mark.parametrize("settings", EVERY_KERNEL)
TYPES = ["F32", "F16", "BF16", "Q8_0"]  # test_formats.py has the others
WIDTHS = [*range(1, 9), 37]
ROUNDING, FP16, INT8 = 1e-5, 2e-3, 2e-2


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tolerance(settings, *types):
    """Only the CPU's block formats quantise their inputs."""
    return INT8 if settings.device == "cpu" and set(types) - {"F32", "F16", "BF16"} else ROUNDING


@pytest.fixture
def twins(tmp_path, mixed_file, settings):
    """Opens both backends. Yields a function that runs `forward(ops, weights)` on each, for (ours, reference's)."""

    @contextmanager
    def open_twins(arrays, types=None, model=mixed_file, budgets=("100%", "0"), states=None, settings=settings):
        types = types or {}
        path = write_gguf(
            tmp_path / "t.gguf", {"general.architecture": "t"}, arrays.items(), lambda n: types.get(n, "F32")
        )
        layout = model_of(Pack(model)).experts
        with ExitStack() as resources:
            sides = []
            for each in (settings, REFERENCE):
                _, _, backend = open_device(layout, each, tiers_for(layout, *budgets), resources)
                weights = {
                    name: backend.vector(tensor.floats())
                    if len(tensor.shape) == 1 or name == "taps"
                    else backend.matrix(tensor)
                    for name, tensor in Pack(path).tensors.items()
                }
                weights |= {name: backend.state(shape, each.max_context) for name, shape in (states or {}).items()}
                sides.append((backend, weights))

            def run(forward, tokens, position=0):
                outputs = [b.record(lambda ops, w=w: forward(ops, w), len(tokens))(tokens, position) for b, w in sides]
                return [output._replace(values=output.values.copy()) for output in outputs]

            yield run

    return open_twins


def assert_close(outputs, limit):
    ours, reference = outputs
    assert row_errors(ours.values, reference.values).max() < limit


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
@pytest.mark.parametrize(("rows", "cols"), [(37, 32), (131, 352), (65, 1024)])
def test_matmul_is_right_and_the_same_at_every_width(twins, settings, type, rows, cols):
    with twins({"x": normal(37, cols), "w": normal(rows, cols, seed=1)}, {"w": type}) as run:
        outputs = [run(lambda ops, w: ops.matmul(ops.embed(w["x"], 1), w["w"])[0], range(n)) for n in WIDTHS]
    for width, output in zip(WIDTHS, outputs, strict=True):
        assert_close(output, tolerance(settings, type))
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
                assert_close(outputs, tolerance(settings, types[i]))


@pytest.mark.parametrize("type", TYPES)
def test_matmul_sums_past_fp16(twins, type):
    with twins({"x": np.full((1, 256), 3000, np.float32), "w": np.ones((3, 256), np.float32)}, {"w": type}) as run:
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
    """Long enough for tensor cores, with activations far past fp16's range."""
    arrays = {"x": normal(150, cols), "a": normal(70, cols), "b": normal(133, cols), "c": normal(3, cols)}
    with twins(arrays, dict.fromkeys("abc", "Q8_0")) as run:
        for width, scale, i in [(64, 1, 0), (150, 1e5, 1), (75, 1e-2, 2)]:
            outputs = run(
                lambda ops, w, s=scale, i=i: ops.matmul(ops.embed(w["x"], s), w["a"], w["b"], w["c"])[i], range(width)
            )
            assert_close(outputs, FP16 if settings.device == "cuda" else 2 * INT8)


def inputs(ops, w, *names):
    return [ops.embed(w[name], 1) for name in names]


@pytest.mark.parametrize(
    "forward",
    [
        lambda ops, w: ops.norm(*inputs(ops, w, "a"), w["per_slice"], 1e-6, 272),
        lambda ops, w: ops.norm(*inputs(ops, w, "a"), w["per_value"], 1e-6, 272),
        lambda ops, w: ops.activate(*inputs(ops, w, "a"), "silu"),
        lambda ops, w: ops.activate(ops.embed(w["a"], 50), "sigmoid", *inputs(ops, w, "b")),
        lambda ops, w: ops.repeat(*inputs(ops, w, "narrow"), 3),
        lambda ops, w: ops.spread(*inputs(ops, w, "narrow"), *ops.matmul(*inputs(ops, w, "b"), w["three"])),
        lambda ops, w: ops.spread(
            *inputs(ops, w, "narrow"), *ops.matmul(*inputs(ops, w, "b"), w["three"]), 2, *inputs(ops, w, "a")
        ),
        lambda ops, w: ops.merge(*inputs(ops, w, "a", "b"), 3),
        lambda ops, w: ops.affinity(*inputs(ops, w, "a", "b"), 3),
    ],
    ids=["head norm", "stream norm", "silu", "gate", "repeat", "spread", "spread onto", "merge", "affinity"],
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


def test_lookup_reads_rows_from_the_file(twins, tmp_path):
    def row_ids(tokens, position):
        return (np.array(tokens)[:, None] * [1, 7, 31] + position) % 50

    with twins({"table": normal(50, 160)}, {"table": "Q8_0"}) as run:
        table = RowTable(Pack(tmp_path / "t.gguf").tensors["table"])
        for tokens in ([49], range(37)):
            ours, _ = run(lambda ops, w: ops.lookup(table, 3, row_ids), tokens, 5)
            np.testing.assert_array_equal(ours.values, table.tensor.floats()[row_ids(tokens, 5)].reshape(-1, 480))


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
        (4, 1, 256, Rope(1e7, 64)),
    ],
)
def test_attention(twins, heads, kv_heads, size, rope):
    arrays = {
        name: normal(600, n * size, seed=ord(name)) for name, n in [("q", heads), ("k", kv_heads), ("v", kv_heads)]
    }
    with twins(arrays, states={"cache": AttentionShape(heads, kv_heads, size, size**-0.5, rope)}) as run:
        assert_close_in_every_pass(run, lambda ops, w: ops.attention(*inputs(ops, w, *"qkv"), w["cache"]), FP16)


@pytest.mark.parametrize(
    ("index_heads", "size", "block_size", "budget"), [(4, 128, 4, 3), (1, 16, 4, 100), (2, 32, 1, 300)]
)
def test_sparse_attention(twins, index_heads, size, block_size, budget):
    """With one head, half of the scores are 0 and tie."""
    widths = {"q": 128, "k": 64, "v": 64, "index_q": index_heads * size, "index_k": size}
    arrays = {name: normal(600, width, seed=seed) for seed, (name, width) in enumerate(widths.items())}
    states = {
        "cache": AttentionShape(2, 1, 64, 0.125, Rope(1e4, 16)),
        "index": IndexerShape(index_heads, size, block_size, budget, Rope(1e4, 16), 1e-6),
    }

    def attend(ops, w):
        selection = ops.select(*inputs(ops, w, "index_q", "index_k"), w["key_norm"], w["index"])
        return ops.attention(*inputs(ops, w, *"qkv"), w["cache"], selection)

    with twins(arrays | {"key_norm": normal(size)}, states=states) as run:
        assert_close_in_every_pass(run, attend, FP16)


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


@pytest.mark.parametrize("budgets", [("100%", "0"), ("30%", "100%")], ids="/".join)
def test_experts_of_a_long_prompt(twins, settings, budgets):
    logits = normal(300, TINY.experts) + np.linspace(-2, 2, TINY.experts, dtype=np.float32)  # from none to all tokens
    with twins({"x": normal(300, TINY.width), "logits": logits}, budgets=budgets) as run:
        for width in (64, 300):
            assert_close(run(routed_experts(0), range(width)), FP16 if settings.device == "cuda" else INT8)


def test_experts_add_a_shared_one(twins, settings):
    def forward(ops, w):
        x, logits = inputs(ops, w, "x", "logits")
        return ops.experts(x, ops.route(logits, 0), lambda: ops.activate(x, "silu"))

    with twins({"x": normal(9, TINY.width), "logits": normal(9, TINY.experts)}, budgets=("30%", "40%")) as run:
        for width in (1, 9):
            assert_close(run(forward, range(width)), INT8)


def routed_experts(layer):
    return lambda ops, w: ops.experts(ops.embed(w["x"], 1), ops.route(ops.embed(w["logits"], 1), layer))


@pytest.mark.parametrize("budgets", [("100%", "0"), ("0", "100%"), ("0", "0"), ("30%", "40%")], ids="/".join)
def test_experts_from_every_tier(twins, settings, budgets):
    with twins({"x": normal(37, TINY.width), "logits": normal(37, TINY.experts)}, budgets=budgets) as run:
        for layer in range(TINY.layers):
            for width in (1, 3, 8, 37):
                outputs = run(routed_experts(layer), range(width))
                assert_close(outputs, ROUNDING if settings.device == "cuda" and budgets[0] == "100%" else INT8)
                np.testing.assert_array_equal(outputs[0].routed[layer], outputs[1].routed[layer])


@pytest.mark.parametrize("type", TYPES)
def test_experts_of_each_type(twins, tmp_path, settings, type):
    model = tiny_model(tmp_path / "model.gguf", type, replace(TINY, layers=1))
    with twins({"x": normal(37, TINY.width), "logits": normal(37, TINY.experts)}, model=model) as run:
        for width in (1, 37):
            assert_close(run(routed_experts(0), range(width)), tolerance(settings, type))


@pytest.mark.parametrize("pcie_share", [0.0, 0.5, 1.0])
def test_more_missed_experts_than_spare_or_staging_slots(twins, tmp_path, settings, pcie_share):
    shape = replace(TINY, layers=1, width=32, inner=32, experts=304, used=10)
    model = tiny_model(tmp_path / "model.gguf", "F32", shape)
    arrays = {"x": normal(37, 32), "logits": normal(37, 304)}
    with twins(arrays, model=model, budgets=("10%", "50%"), settings=replace(settings, pcie_share=pcie_share)) as run:
        for width in (1, 8, 37):
            assert_close(run(routed_experts(0), range(width)), ROUNDING)


def test_route_prefers_lower_ids_on_ties_and_survives_nan(twins):
    logits = np.zeros((3, TINY.experts), np.float32)
    logits[0, [9, 3]], logits[0, 12] = 1, 2
    logits[1], logits[2, 10] = np.nan, np.nan
    with twins({"x": normal(3, TINY.width), "logits": logits}) as run:
        ours, _ = run(routed_experts(0), range(3))
        assert ours.routed[0, 0].tolist() == [12, 3, 9, 0]
        for ids in ours.routed[0, 1:].tolist():
            assert len(set(ids) & set(range(TINY.experts))) == TINY.used
    assert np.isfinite(ours.values[0]).all() and np.isnan(ours.values[1:]).all()
