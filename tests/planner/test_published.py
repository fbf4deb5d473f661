"""Sparse files with the published models' shapes and types, on a PC with a 12 GB card."""

import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.published import MODELS, tensors_of
from strata.backends.cuda.experts import vram_buffers
from strata.backends.footprint import dry_run_of
from strata.backends.memory import Arena
from strata.backends.steps import Experts
from strata.errors import StrataError
from strata.models import model_of
from strata.models.weights import Weights
from strata.pack import gguf_writer
from strata.pack.pack import Pack
from strata.planner.budgets import footprint
from strata.planner.plan import ModelFacts, Plan
from strata.policies.lookahead import Never
from strata.policies.specs import spec_of
from strata.tiers.budget import Budget
from tests.converted import tiny
from tests.planner.described import Planned, gpu

CARD, RAM = gpu(11 << 30), 30 << 30
# Each has the billions of weights that its makers state, and the device that it gets.
EXPECTED = {
    "gpt-oss-20b": (20.9, "cuda"),
    "gpt-oss-120b": (116.8, "cuda"),
    "gemma-4-26b": (25.2, "cuda"),
    "glm-4.5-air": (106, "cuda"),
    "minimax-m2": (229, "cuda"),
    "qwen3-next-80b": (80, "cuda"),
    "glm-4.7-flash": (29.9, "cuda"),
    "qwen3.5-27b": (27, "cpu"),
    "qwen3-8b": (8.2, "cuda"),
    "llama-3.1-8b": (8.03, "cuda"),
}
# These are larger than 64 GB of RAM. GLM's 320 billion include an MTP head of 7.
LARGE = {"deepseek-v4-flash": 284.3, "glm-5.3-flash": 313.3, "kimi-k2": 1026, "deepseek-v3": 671}
LARGE_RAM = 60 << 30


@pytest.fixture
def sparse(tmp_path, monkeypatch):
    def leave_a_hole(path, tensors, _):
        os.truncate(path, path.stat().st_size + sum(each.nbytes + 32 for each in tensors) + 32)

    def facts_of(name):
        tensors = [gguf_writer.Planned(each.name, each.shape, each.format, []) for each in tensors_of(MODELS[name])]
        gguf_writer.write_gguf(path := tmp_path / "sparse.gguf", MODELS[name], tensors, "")
        model = model_of(pack := Pack(path))
        return ModelFacts(pack, model, np.random.default_rng(0).permutation(np.prod(model.experts.shape)))

    monkeypatch.setattr(gguf_writer, "append_tensors", leave_a_hole)
    return facts_of


def billions_of(facts):
    return sum(np.prod(each.shape) for each in facts.pack.tensors.values()) / 1e9


@pytest.mark.parametrize("name", [name for name in MODELS if name not in LARGE])
def test_it_opens_and_fits(sparse, name):
    facts, (billions, device) = sparse(name), EXPECTED[name]
    assert billions_of(facts) == pytest.approx(billions, rel=0.01)
    planned = Planned(facts, RAM, CARD, max_context=16384, chunk=512)
    assert planned.plan.device == device and not planned.warnings
    assert planned.vram <= CARD.free_bytes and planned.ram <= RAM
    assert ("the model is dense" in planned.explanation) == (not facts.model.experts.layers)


@pytest.mark.parametrize("name", LARGE)
def test_a_model_that_is_larger_than_ram_fits_or_is_refused_with_a_remedy_that_works(sparse, name):
    facts, settings = sparse(name), {"max_context": 16384, "chunk": 256, "prompt_cache": True}
    assert billions_of(facts) == pytest.approx(LARGE[name], rel=0.001)
    if name == "deepseek-v3":  # Its dense weights alone fill the card.
        with pytest.raises(StrataError, match=r"Not enough VRAM.*\)\. Set device=cpu"):
            Planned(facts, LARGE_RAM, CARD, **settings)
        settings["device"] = "cpu"
    planned = Planned(facts, LARGE_RAM, CARD, **settings)
    assert planned.plan.device == settings.get("device", "cuda") and planned.on_file and not planned.warnings
    assert planned.vram <= CARD.free_bytes and 0.9 * LARGE_RAM < planned.ram <= LARGE_RAM


def test_v4_flashs_types_give_the_size_of_the_published_two_bit_file():
    published, header = 86_720_111_488, 6e6
    assert 0 < published - sum(each.nbytes for each in tensors_of(MODELS["deepseek-v4-flash"])) < header


@pytest.mark.parametrize("family", ["deepseek2", "glm5-next", "deepseek4"])
def test_the_tensors_are_those_that_the_converter_writes(family):
    """llama.cpp takes V4's grouped matrix in either shape."""
    pack = Pack(tiny(family).path)
    ours = tensors_of(pack.metadata | {f"{family}.vocab_size": pack.tensors["output.weight"].shape[0]})
    flat = [each.rows(0, np.prod(each.shape[:2])) if "output_a" in each.name else each for each in ours]
    assert {each.name: each.shape for each in flat} == {name: each.shape for name, each in pack.tensors.items()}


@pytest.mark.parametrize(("card", "ram"), [(CARD, RAM), ("none", 13 << 30)])
def test_a_dense_models_own_context_leaves_room_for_an_idle_conversation(sparse, card, ram):
    planned = Planned(sparse("llama-3.1-8b"), ram, card, max_context=None, prompt_cache=True)
    assert planned.plan.device == ("cpu" if card == "none" else "cuda") and planned.plan.max_context >= 16384
    assert planned.plan.parked_bytes >= 1 << 30 and planned.ram <= ram * 3 / 4


@pytest.mark.parametrize(("name", "of_windows"), [("gpt-oss-20b", 0.12), ("qwen3-next-80b", 0.19)])
def test_a_preload_that_outlasts_the_dense_layers_leaves_more_of_a_window_to_the_cpu(sparse, name, of_windows):
    settings = {"max_context": 4096, "chunk": 512, "vram": Budget(5, "%")}
    plan = Planned(facts := sparse(name), 90 << 30, CARD, **settings).plan
    assert (plan.pcie_share, plan.prompt_pcie_share) == (of_windows, 0.25)
    assert Planned(facts, 90 << 30, CARD, **settings, lookahead=spec_of(Never)).plan.pcie_share == 0.25


def test_the_plan_counts_the_buffers_of_every_window(sparse):
    facts, plan = sparse("qwen3-8b"), Plan("cuda", chunk=64)
    backend = dry_run_of("cuda")(facts.model.experts)
    weights = Weights(facts.model, backend)
    states, backend.memory.part = backend.states(weights.shapes, plan.max_context, plan.kv), "work buffers"
    windows = [(weights.all_logits, rows, True) for rows in range(8, 0, -1)]
    backend.record_all(states, [*windows, (weights.last_logits, 64, False)])
    counted = footprint(plan, facts, 64).on_device["work buffers"]
    assert backend.memory.on_device["work buffers"] == pytest.approx(counted, rel=0.05) and counted < 100 << 20


def test_gemma_keeps_a_gibibyte_of_checkpoints_and_room_for_the_next(sparse):
    on_host = footprint(Plan(prompt_cache=True), sparse("gemma-4-26b"), 512).on_host
    assert on_host["prompt cache"] == 5 * 25 * (1024 + 256) * 8 * 256 * 4  # 25 layers slide, with 8 heads of 256.


def test_a_dense_model_that_is_held_to_a_small_card_is_refused_with_a_remedy(sparse):
    with pytest.raises(StrataError, match=r"Not enough VRAM.*device=cpu"):
        Planned(sparse("qwen3.5-27b"), RAM, CARD, device="cuda", chunk=512)


def test_gemmas_sliding_layers_do_not_grow_with_the_context(sparse):
    facts = sparse("gemma-4-26b")
    short, long = (Planned(facts, RAM, max_context=each, chunk=512).on_device["KV cache"] for each in (8192, 16384))
    assert long - short == pytest.approx(8192 * 5 * 2 * 512 * 4, rel=0.01)  # 5 global layers have 2 heads of 512.


@pytest.mark.parametrize("name", ["qwen3-next-80b", "gemma-4-26b"])
def test_a_long_chunk_fits_the_cache_and_takes_nothing_from_the_experts(sparse, name):
    facts, card = sparse(name), gpu(7 << 30)
    plain, planned = (Planned(facts, LARGE_RAM, card, max_context=16384, long_chunks=each) for each in (False, True))
    plan, layout = planned.plan, facts.model.experts
    assert plain.plan == replace(plan, long_chunk=None) and plan.chunk < plan.long_chunk
    weights = Weights(facts.model, backend := dry_run_of("cuda")(layout))
    states = backend.states(weights.shapes, plan.max_context, plan.kv)
    for rows in (plan.chunk + 1, plan.long_chunk - 1):
        ops = backend.op_list(weights.last_logits, states, rows, False, loan=(loan := Arena(256)))
        scratch = vram_buffers([step for step in ops.steps if isinstance(step, Experts)])
        assert 0 < loan.used < plan.cache_slots(layout) @ layout.slot_bytes - sum(scratch.values())
