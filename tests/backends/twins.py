"""Runs ops on a backend and on `reference`. Inputs come in as rows of an F32 embedding table."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_model import write_gguf
from strata.backends.limits import MAX_WINDOW
from strata.backends.ops import Segment
from strata.models import model_of
from strata.pack.pack import Pack
from tests.models import REFERENCE, open_backend, row_errors

TYPES = ["F32", "F16", "BF16", "Q8_0"]  # test_formats.py has the others
WIDTHS = [*range(1, 9), 37]
ROUNDING, FP16, INT8 = 1e-5, 2e-3, 2e-2


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tolerance(type):
    """Block formats quantise their inputs."""
    return ROUNDING if type in ("F32", "F16", "BF16") else INT8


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
            for each in (settings, replace(REFERENCE, kv=settings.kv, max_context=settings.max_context)):
                backend = open_backend(layout, each, *budgets, resources)
                weights = {
                    name: backend.vector(tensor.floats(), for_experts=name.endswith("_biases"))
                    if len(tensor.shape) == 1 or name.endswith(("taps", "_biases"))
                    else backend.matrix(tensor)
                    for name, tensor in Pack(path).tensors.items()
                }
                sides.append(
                    (
                        backend,
                        weights | (states or {}),
                        backend.states([*(states or {}).values()], each.max_context, each.kv),
                    )
                )

            def run(forward, tokens, position=0):
                shape, segment = (len(tokens), len(tokens) <= MAX_WINDOW), Segment(tokens, position)
                outputs = [b.record(lambda ops, w=w: forward(ops, w), pool, *shape)(segment) for b, w, pool in sides]
                return [output._replace(values=output.values.copy(), routed=output.routed.copy()) for output in outputs]

            run.sides = sides
            yield run

    return open_twins


def assert_close(outputs, limit):
    ours, reference = outputs
    assert row_errors(ours.values, reference.values).max() < limit


def inputs(ops, w, *names):
    return [ops.embed(w[name], 1) for name in names]
