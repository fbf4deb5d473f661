"""Long decoding, with experts moving all the while, leaves nothing behind."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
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
        return (tracemalloc.get_traced_memory()[0], process.memory_info().rss, process.num_fds()), engine.counters()

    with open_engine(mixed_file, settings, "20%", "40%", policy(), Auto()) as engine:
        tracemalloc.start()
        try:
            usage, counters = zip(*map(after_a_sequence, range(3)), strict=True)
        finally:
            tracemalloc.stop()
    # A leak shows in every sequence, while a cache or a thread's stack fills once.
    python, resident, files = np.diff(usage, axis=0).min(axis=0)
    assert python < 96 * TOKENS and resident < 1 << 20 and files <= 0
    assert all(counters[-1][moves] > counters[0][moves] + 10 for moves in ("vram_moves", "ram_moves"))
