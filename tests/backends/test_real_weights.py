"""On a slice of the real Granite, `cpu` is held to `reference`, and `cuda` to `cpu`. `pytest -rP` shows the figures.

Once the slice is cached, these tests need neither the network nor Granite, MLflow or pydantic.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.divergence import SEQUENCES
from strata.backends.limits import MAX_WINDOW, PROMPT_TOKENS
from strata.backends.structs import Tier
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.runner.untimed.fidelity import divergence, likeliest
from tests import granite_slice
from tests.models import CPU, CUDA, REFERENCE, forced_logits, needs_gpu, open_engine

pytestmark = [] if granite_slice.is_cached() else [pytest.mark.granite]
IDS = [id for ids in SEQUENCES for id in ids if id < granite_slice.VOCABULARY]
WIDTHS = {"one token": 1, "window": MAX_WINDOW, "short chunk": 20, "long chunk": PROMPT_TOKENS + 6}
CHUNK_STEP = 6

# For its int8 activations, `cpu` is 3e-4 to 7e-4 nats from `reference`, and has the same token at 96% or more of the
# positions. `cuda` adds up the dense layers in another order, after which the two round their activations apart.
MOST_NATS, LEAST_AGREEMENT = {"cpu": 2e-3, "cuda": 3e-3}, 0.85

ONE_THREAD = replace(CPU, threads=1)
RESIDENT, TIERED = ("100%", "0"), ("30%", "40%")
CASES = [
    pytest.param(ONE_THREAD, TIERED, id="cpu"),
    pytest.param(CUDA, RESIDENT, id="cuda-in VRAM", marks=needs_gpu),
    pytest.param(CUDA, TIERED, id="cuda-tiers, with PCIe", marks=needs_gpu),  # Its chunks stream.
    pytest.param(replace(CUDA, pcie_share=0.0), TIERED, id="cuda-tiers, without PCIe", marks=needs_gpu),
]


@pytest.fixture(scope="module")
def path():
    if not granite_slice.is_cached() and not granite_slice.quantiser():
        pytest.skip("needs the cached slice, or llama-quantize on PATH")
    try:
        return granite_slice.path()
    except StrataError as error:
        pytest.skip(f"needs the cached slice, or Granite: {error}")


@pytest.fixture(scope="module")
def expected(path):
    """Returns the logits at every position, from the backend that a device is held to."""
    known = {}

    def of(device):
        if device not in known:
            plan, width = (REFERENCE, len(IDS)) if device == "cpu" else (ONE_THREAD, MAX_WINDOW)
            with open_engine(path, plan) as engine:
                known[device] = forced_logits(engine, IDS, 1, width)
        return known[device]

    return of


def logits_by_position(engine, width):
    """A chunk gives only its last token's logits, so each starts inside the one before."""
    if width <= MAX_WINDOW:
        return dict(enumerate(forced_logits(engine, IDS, 1, width)))
    rows = {}
    for end in range(width, len(IDS), CHUNK_STEP):
        engine.position = end - width
        rows[end - 1] = engine.prefill(IDS[end - width : end])
    return rows


def distance(rows, expected):
    """Returns the mean KL divergence, and the share of positions with the same likeliest token.

    Two layers mostly repeat their input token with near certainty. That would hide errors, so it is left out.
    """
    nats, agreement = [], []
    for position, row in rows.items():
        own, theirs = (np.delete(each, IDS[position]) for each in (row, expected[position]))
        assert np.isfinite(own).all()
        nats.append(divergence(likeliest(theirs), own))
        agreement.append(own.argmax() == theirs.argmax())
    print(f"KL {np.mean(nats):.2e} (worst {max(nats):.2e}), same token {np.mean(agreement):.1%}, {len(rows)} positions")
    return np.mean(nats), np.mean(agreement)


@pytest.mark.parametrize("passes", WIDTHS)
@pytest.mark.parametrize(("plan", "budgets"), CASES)
def test_logits_stay_close(path, expected, plan, budgets, passes):
    theirs = expected(plan.device)
    with open_engine(path, plan, *budgets) as engine:
        assert set(engine.store.tiers.flat) == ({Tier.VRAM} if budgets is RESIDENT else set(Tier))
        nats, agreement = distance(logits_by_position(engine, WIDTHS[passes]), theirs)
    assert nats < MOST_NATS[plan.device]
    assert agreement >= LEAST_AGREEMENT


def test_one_wrong_matrix_of_one_expert_breaks_the_bounds(path, expected, tmp_path):
    damaged = shutil.copy(path, tmp_path / "damaged.gguf")
    stack = Pack(path).tensors["blk.1.ffn_down_exps.weight"]
    with damaged.open("r+b") as file:
        file.seek(stack.offset)
        file.write(stack.read().reshape(granite_slice.EXPERTS, -1)[1])
    with open_engine(damaged, ONE_THREAD) as engine:
        nats, _ = distance(logits_by_position(engine, MAX_WINDOW), expected("cpu"))
    assert nats > max(MOST_NATS.values())
