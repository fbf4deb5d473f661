"""`parallel=auto` takes nothing from the experts."""

from dataclasses import replace

import pytest

from strata.errors import StrataError
from strata.policies.specs import spec_of
from strata.policies.speculation import Plain
from tests.models import loaded
from tests.planner.described import MIB, Planned, gpu, with_headroom


def without_batching(plan):
    return replace(plan, parallel=1, borrows_blocks=False, short_chunk=None, short_from=None)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_slots_take_spare_memory_and_otherwise_borrow_from_the_context(synthetic, has_gpu):
    def plan_for(free, **config):
        machine = {"gpu": gpu(free)} if has_gpu else {"free_ram": with_headroom(free)}
        return Planned(synthetic, **machine, max_context=16384, chunk=64, speculation=spec_of(Plain), **config)

    ample = plan_for(8 << 30)
    needed = ample.vram if has_gpu else ample.ram
    for free, borrows in [(8 << 30, False), (needed - 9 * MIB, True)]:
        one, automatic = plan_for(free), plan_for(free, parallel=None)
        assert without_batching(automatic.plan) == one.plan
        assert automatic.plan.parallel > 1 and automatic.plan.borrows_blocks == borrows
        assert ((automatic.vram, automatic.ram) == (one.vram, one.ram)) == borrows
        assert ("borrows" in automatic.explanation) == borrows
    given, budget = plan_for(8 << 30, parallel=4).plan, "vram" if has_gpu else "ram"
    assert not given.borrows_blocks and getattr(given, budget).amount < getattr(ample.plan, budget).amount


def test_a_context_too_short_to_lend_has_one_slot(synthetic):
    needed = Planned(synthetic, gpu=gpu(), max_context=32, chunk=32).vram
    planned = Planned(synthetic, gpu=gpu(needed), max_context=32, chunk=32, parallel=None)
    assert planned.plan.parallel == 1 and "more would take memory from the experts" in planned.explanation


def test_only_an_automatic_chunk_shrinks_for_others(synthetic):
    automatic, given = (Planned(synthetic, parallel=2, chunk=chunk).plan for chunk in (None, 512))
    places = [(0, True), (0, False), (4096, True)]
    assert [automatic.chunk_at(*place) for place in places] == [512, 256, 256]
    assert {given.chunk_at(*place) for place in places} == {512}


@pytest.mark.parametrize("count", [0, 65, "many", 1.5])
def test_a_bad_count_is_refused(mixed_file, count):
    with pytest.raises(StrataError, match=r"parallel is .* from 1 to 64"):
        loaded(mixed_file, parallel=count)
