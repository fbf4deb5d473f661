"""Buffers share a block only if no step can need both."""

from itertools import combinations, count

from hypothesis import given
from hypothesis import strategies as st

from strata.backends.steps import Add, Combine, Experts, Matrix
from strata.backends.workspace import Workspace, assign_buffers, symbol


def assigned(steps, results, sizes, overlapping=False):
    blocks = count(1 << 20, 1 << 20)
    addresses = assign_buffers(steps, results, sizes, Workspace(lambda size: next(blocks)), overlapping)
    real = {symbol(buffer) + offset: address + offset for buffer, address in enumerate(addresses) for offset in (0, 8)}
    return [step._make(real.get(value, value) for value in step) for step in steps], [real[each] for each in results]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(1, 3000)), min_size=1, max_size=30))
def test_each_step_reads_what_its_input_last_wrote(program):
    steps = [
        Add(symbol(x % n), symbol(update % n) + 8, symbol(n), 1, 2.0**70) for n, (x, update, _) in enumerate(program, 1)
    ]
    listed, [result] = assigned(
        [Add(0, 0, symbol(0), 1, 1.0), *steps], (symbol(0),), [16, *(size for *_, size in program)]
    )
    written = {result: symbol(0)}
    for step, real in zip(steps, listed[1:], strict=True):
        assert (written[real.x], written[real.update - 8] + 8, real.scale) == (step.x, step.update, step.scale)
        assert real.y not in (real.x, real.update - 8, result)
        written[real.y] = step.y


def test_a_chain_takes_two_blocks_whatever_still_refers_to_its_buffers():
    steps = [Add(symbol(n), 0, symbol(n + 1), 1, 1.0) for n in range(20)]
    assert len({step.y for step in assigned(steps, (), [64] * 21)[0]}) == 2


def test_steps_that_may_run_side_by_side_share_no_block():
    experts = Experts((Matrix(),) * 3, symbol(0), 0, symbol(1), 1, 1, 1)
    beside = [Add(0, 0, symbol(n), 1, 1.0) for n in (2, 3)]
    steps = [experts, *beside, Combine(symbol(1), 0, 0, symbol(4), 1, 1, 1), Add(symbol(4), 0, symbol(5), 1, 1.0)]
    first, second, third, _, _ = assigned(steps, (), [64] * 6)[0]
    assert second.y == third.y not in (first.x, first.y)
    first, second, third, _, after = assigned(steps, (), [64] * 6, overlapping=True)[0]
    earlier = [first.x, first.y, second.y, third.y]
    assert all(a != b for a, b in combinations(earlier, 2)) and after.y in earlier
