"""The state of a slot that borrows lies within its own blocks of the KV pool."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from strata.backends.lending import lend
from strata.backends.memory import Rows

BLOCKS = 4096


@given(
    st.lists(st.integers(1, 50_000), min_size=1, max_size=12),
    st.lists(st.tuples(st.sampled_from([1024, 1536, 8192]), st.integers(1, 3)), min_size=1, max_size=4),
)
def test_no_buffer_leaves_its_slots_blocks_or_meets_another(sizes, shapes):
    caches = [Rows(at << 32, BLOCKS * width, width, heads) for at, (width, heads) in enumerate(shapes)]
    loan = lend(sizes, caches, BLOCKS)
    for slot in (1, 2, 3):
        starts = [second + (slot - 1) * stride for second, stride in loan.places]
        buffers = sorted((start, start + size) for start, size in zip(starts, sizes, strict=True))
        assert all(first[1] <= second[0] for first, second in pairwise(buffers))
        for start, end in buffers:
            cache = caches[start >> 32]
            (head, first), (last_head, last) = (divmod(at - cache.address, cache.pitch) for at in (start, end - 1))
            assert head == last_head < cache.height and start % 16 == 0
            assert (
                BLOCKS - slot * loan.blocks
                <= first // cache.width
                <= last // cache.width
                < BLOCKS - (slot - 1) * loan.blocks
            )
