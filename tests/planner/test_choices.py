"""The policies that the planner chooses."""

import builtins
import logging
import os
import pickle
from dataclasses import asdict, replace
from functools import partial

import pytest

from strata.backends.cuda.probe import pinnable_bytes
from strata.planner.config import EngineConfig
from strata.planner.planner import propose
from strata.policies.lookahead import Always, Auto, Never
from strata.policies.placement import Adaptive
from strata.policies.specs import spec_of
from strata.policies.speculation import Lookup
from strata.tiers.budget import Budget
from tests.engine.test_pitfalls import Pinner
from tests.planner.described import AMPLE, MIB, Planned, gpu, machine, with_headroom

HALF = Budget(50, "%")


@pytest.fixture(scope="module")
def plan_for(synthetic):
    return partial(Planned, synthetic._replace(head=None), max_context=64, chunk=64)


def test_on_a_cpu_experts_move_only_if_some_are_on_file(plan_for):
    ample = plan_for()
    short = plan_for(with_headroom(ample.ram - 5 * MIB))
    assert (ample.policies, ample.on_file) == (
        ("Static", "Auto", "Plain"),
        0,
    ) and "lookahead   off" in ample.explanation
    assert short.policies == ("Follow", "Never", "Plain") and "lookahead   off: on the CPU" in short.explanation
    assert f"follow: {short.on_file} experts are on file" in short.explanation and 100 < short.on_file < 120
    assert not (short.plan.adapt_async or short.cached or short.warnings or ample.warnings)


def test_drafts_read_ahead_only_from_a_file_tier_and_with_no_policy_named(plan_for):
    drafting = partial(plan_for, speculation=spec_of(Lookup))
    planned = drafting(ram=HALF)
    assert planned.plan.recalls and "lookup, with its experts read ahead" in planned.explanation
    named = drafting(ram=HALF, lookahead=spec_of(Never)), drafting(ram=HALF, tier=spec_of(Adaptive))
    assert not any(each.plan.recalls for each in (drafting(), plan_for(ram=HALF), *named))


def test_with_ample_ram_all_of_vram_is_a_cache_with_preload(plan_for):
    planned = plan_for(gpu=gpu(), vram=HALF)
    assert (planned.locked, planned.cached, planned.in_ram, planned.policies[:2]) == (
        0,
        256,
        512,
        ("Static", "Preload"),
    )
    assert (planned.plan.pin_mode, planned.plan.adapt_async, planned.warnings) == ("bulk", False, [])
    assert "0 locked and 256 cached in VRAM, 512 in RAM, 0 on file" in planned.explanation


def test_with_nearly_enough_ram_just_enough_is_locked(plan_for):
    planned = plan_for(gpu=gpu(), vram=HALF, ram=Budget(400, "slots"))
    assert planned.on_file == 0 and 112 <= planned.locked <= 115 and planned.locked + planned.cached >= 254
    assert (planned.policies[:2], planned.plan.adapt_async, planned.warnings) == (("Follow", "Preload"), True, [])


def test_with_a_file_tier_all_of_vram_is_locked(plan_for):
    planned = plan_for(1 << 30, gpu(), vram=Budget(200, "slots"), ram=Budget(200, "slots"))
    assert (planned.locked, planned.cached, planned.in_ram, planned.on_file) == (200, 0, 200, 112)
    assert (planned.policies[:2], planned.plan.adapt_async, planned.warnings) == (("Follow", "Auto"), True, [])
    assert planned.plan.pin_mode == "paced"


def test_with_everything_in_vram_nothing_moves_or_predicts(plan_for):
    planned = plan_for(gpu=gpu())
    assert (planned.locked, planned.cached, planned.policies[0], planned.plan.adapt_async) == (512, 0, "Static", False)
    assert "lookahead   off" in planned.explanation and not planned.warnings


@pytest.mark.parametrize("lookahead", [Auto(switch=0), Auto("cpu"), Always()], ids=repr)
def test_preload_replaces_no_lookahead_that_the_user_chose(plan_for, lookahead):
    planned = plan_for(gpu=gpu(), vram=HALF, lookahead=lookahead)
    assert planned.cached and planned.plan.lookahead == lookahead and not planned.warnings


def test_nothing_is_added_to_a_named_tier(synthetic):
    automatic, named = (
        Planned(synthetic, gpu=gpu(), vram=HALF, max_context=64, tier=each) for each in (None, Adaptive())
    )
    assert automatic.policies == ("Static", "Preload", "Mtp")
    assert (named.policies, named.cached, named.plan.adapt_async) == (("Adaptive", "Auto", "Plain"), 0, False)
    assert "lookahead   off" in named.explanation
    assert Planned(synthetic, gpu=gpu(), vram=HALF, max_context=64, tier=Adaptive(), vram_cache=1.0).cached == 256


@pytest.mark.parametrize("limit", [{"gpu": gpu(pinnable=8 * MIB)}, {"gpu": gpu(), "pin_total": 8 * MIB}])
def test_where_little_ram_can_be_pinned_lookahead_fills_the_cache(plan_for, limit):
    planned = plan_for(vram=Budget(256, "slots"), **limit)
    assert (planned.locked, planned.cached, planned.policies[:2]) == (0, 256, ("Static", "Preload"))
    assert planned.plan.pinnable_bytes == 8 * MIB and "pinned buffers" in planned.explanation and not planned.warnings
    assert plan_for(gpu=gpu(pinnable=0), vram=HALF).plan.pcie_share == 1
    assert plan_for(gpu=gpu(pinnable=0), vram=HALF, pin_total=8 * MIB).plan.pinnable_bytes == 0


@pytest.mark.parametrize("asked_for", [None, 1.0])
def test_without_lookahead_there_vram_holds_experts_and_no_cache(plan_for, asked_for):
    planned = plan_for(gpu=gpu(pinnable=8 * MIB), vram=Budget(256, "slots"), vram_cache=asked_for, lookahead=Never())
    assert (planned.locked, planned.cached, planned.policies[:2]) == (256, 0, ("Follow", "Never"))
    assert planned.plan.pcie_share == pytest.approx(0.25 * 11.5 / 8, abs=0.01)
    assert "pins too little RAM" in planned.explanation
    assert planned.warnings == ["memory.vram_cache has no effect: this system pins too little RAM."] * bool(asked_for)


def test_a_limit_on_pinning_matters_only_where_it_binds(plan_for):
    limited, free = plan_for(gpu=gpu(pinnable=30 * MIB), vram=HALF), plan_for(gpu=gpu(), vram=HALF)
    assert replace(limited.plan, pinnable_bytes=None) == free.plan


@pytest.mark.parametrize(("allowed", "found"), [(0, 0), (500 * MIB, 448 * MIB), (1 << 30, 1 << 30), (AMPLE, None)])
def test_the_probe_finds_the_limit_on_pinning(allowed, found):
    assert pinnable_bytes(Pinner(allowed)) == found


@pytest.mark.parametrize("card", ["none", gpu()], ids=["cpu", "cuda"])
def test_with_room_the_mtp_head_drafts_with_the_users_options(synthetic, card):
    planned = Planned(synthetic, gpu=card, max_context=64, drafting={"window": 3})
    assert (planned.policies[2], planned.plan.speculation["window"], planned.warnings) == ("Mtp", 3, [])


@pytest.mark.parametrize("lacking_mib", [-1, 5, 21], ids=["opens a file tier", "takes a third", "does not fit"])
def test_without_room_the_mtp_head_is_left_out(synthetic, plan_for, lacking_mib):
    drafting = Planned(synthetic, max_context=64, chunk=64)
    free = with_headroom(drafting.ram - MIB if lacking_mib < 0 else plan_for().ram - lacking_mib * MIB)
    planned = Planned(synthetic, free, max_context=64, chunk=64)
    assert planned.plan == plan_for(free).plan and "head would take too much" in planned.explanation


def test_beside_given_budgets_the_head_drafts_if_it_fits(synthetic):
    plan_for = partial(Planned, synthetic, vram=HALF, ram=Budget(20, "%"), max_context=64)
    needed = plan_for(gpu=gpu()).vram
    assert [plan_for(gpu=gpu(free)).policies[2] for free in (needed, needed - 1)] == ["Mtp", "Plain"]


def test_proposing_changes_nothing(synthetic, monkeypatch, caplog):
    config = EngineConfig(vram=HALF, ram=Budget(40, "%"), max_context=64, lookahead=spec_of(Auto), file_io="mmap")
    config, described = replace(config, pcie_share=0, vram_cache=1.0), machine(gpu=gpu())

    def state():
        return pickle.dumps([asdict(config), synthetic.ranking, repr(described), dict(os.environ)])

    before, first = state(), propose(config, synthetic, described)
    with monkeypatch.context() as patch, caplog.at_level(logging.DEBUG):
        for module, name in [(os, "posix_fadvise"), (os, "open"), (builtins, "open"), (os, "preadv")]:
            patch.setattr(module, name, None)
        patch.setattr("mmap.mmap", None)
        assert propose(config, synthetic, described) == first
    assert state() == before and first.warnings and not caplog.text
