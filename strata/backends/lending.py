"""Fits a further sequence's recurrent state into blocks of the KV pool, so that an unused slot takes no memory.

Slot 1 borrows the pool's last blocks, slot 2 those before them, and so on. Each KV head of each layer has one
unbroken run of bytes for those blocks, and each buffer of the state lies within one run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strata.backends.memory import Rows

_ALIGNMENT = 256


class Loan(NamedTuple):
    blocks: int  # Each slot but the first borrows this many.
    places: list[tuple[int, int]]  # Each buffer has its address for slot 1, and the stride to the next slot's.


def lend(sizes: Sequence[int], caches: Sequence[Rows], pool_blocks: int) -> Loan:
    """`caches` has the rows of the pool's first block. Without any, a slot would need more than the whole pool."""
    runs = [(rows.address + head * rows.pitch, rows.width) for rows in caches for head in range(rows.height)]
    if not runs:
        return Loan((pool_blocks + 1) * bool(sizes), [(0, 0)] * len(sizes))
    used, chosen = [0] * len(runs), {}
    for index, size in sorted(enumerate(sizes), key=lambda each: -each[1]):
        run = min(range(len(runs)), key=lambda run: (used[run] + size) / runs[run][1])
        chosen[index] = *runs[run], used[run]
        used[run] += -(-size // _ALIGNMENT) * _ALIGNMENT
    blocks = max(-(-taken // width) for taken, (_, width) in zip(used, runs, strict=True))
    places = (chosen[index] for index in range(len(sizes)))
    return Loan(blocks, [(start + (pool_blocks - blocks) * width + at, -blocks * width) for start, width, at in places])
