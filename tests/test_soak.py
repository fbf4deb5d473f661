"""Long decoding, with experts moving all the while, leaves nothing behind."""

import gc
import tracemalloc
from dataclasses import replace

import psutil
import pytest

from strata.engine.sampling import Sampler
from strata.policies.follow import Follow
from strata.policies.lookahead import Auto
from strata.policies.lru import Lru
from tests.models import CPU, open_engine

TOKENS = 250


@pytest.mark.parametrize(("policy", "background"), [(Follow, True), (Lru, False)])
def test_memory_is_flat_once_the_context_has_been_used(mixed_file, policy, background):
    settings, process = replace(CPU, threads=1, adapt_async=background), psutil.Process()

    def after_a_sequence(seed):
        assert sum(1 for _ in engine.generate([1, 2], TOKENS, Sampler(9.0), seed)) == TOKENS
        engine.tiering.finish()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], process.memory_info().rss, process.num_fds(), engine.counters()

    with open_engine(mixed_file, settings, "20%", "40%", policy(), Auto()) as engine:
        after_a_sequence(0)
        tracemalloc.start()
        try:
            first, second = map(after_a_sequence, (1, 2))
        finally:
            tracemalloc.stop()
    python, resident, files = (late - early for early, late in zip(first[:3], second[:3], strict=True))
    assert python < 32 * TOKENS and resident < 1 << 20 and files <= 0
    assert all(second[3][moves] > first[3][moves] + 10 for moves in ("vram_moves", "ram_moves"))
