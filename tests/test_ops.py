"""Every CPU and CUDA op against its twin in `reference`. Inputs come in as rows of an F32 embedding table."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_model import write_gguf
from strata.backends.ops import AttentionShape
from strata.engine.devices import open_device
from strata.models import model_of
from strata.pack.pack import Pack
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
    def open_twins(arrays, types=None, model=mixed_file, budgets=("100%", "0"), attention=None, settings=settings):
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
                    name: backend.matrix(tensor) if len(tensor.shape) == 2 else backend.vector(tensor.floats())
                    for name, tensor in Pack(path).tensors.items()
                }
                if attention:
                    weights["cache"] = backend.kv_cache(attention, each.max_context)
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


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 2, 64), (6, 2, 40), (2, 2, 8), (4, 1, 256)])
def test_attention(twins, heads, kv_heads, size):
    arrays = {
        "q": normal(600, heads * size),
        "k": normal(600, kv_heads * size, seed=1),
        "v": normal(600, kv_heads * size, seed=2),
    }

    def attend(ops, w):
        return ops.attention(*(ops.embed(w[name], 1) for name in "qkv"), w["cache"])

    with twins(arrays, attention=AttentionShape(heads, kv_heads, size, size**-0.5, 1e4)) as run:
        # Across tile edges, past the 512 positions that a GPU block covers at once, and then back over stale cells.
        for position, count in [(0, 1), (1, 30), (31, 1), (32, 1), (33, 477), (510, 8), (518, 1), (5, 3)]:
            assert_close(run(attend, range(position + 7, position + 7 + count), position), FP16)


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
