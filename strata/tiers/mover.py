"""Carries out the swaps that policies ask for, at once or beside decoding.

A move is a generator. It yields each slow job, a copy or a read, and changes the table only in between, on the
engine's thread and outside any pass. A job writes to a slot that the table does not name, so no pass
sees half an expert.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.tiers.residency import MOVING, Tier
from strata.tiers.store import Store

Job = Callable[[], None]
Pair = tuple[int, int]  # (incoming, outgoing)


@dataclass
class MoveCounts:
    vram_moves: int = 0  # into VRAM, from either tier
    ram_moves: int = 0  # from the file to RAM
    promotion_reads: int = 0  # made for a move, because the bytes were no longer in a spare slot


class Mover:
    def __init__(self, store: Store, background: Executor | None = None) -> None:
        self._store, self._background = store, background
        self.counts = MoveCounts()
        self._queued: list[Pair] = []
        self._running: dict[Pair, tuple[Iterator[Job], Future[None]]] = {}

    @property
    def idle(self) -> bool:
        return not (self._queued or self._running)

    def settled_tiers(self) -> NDArray[np.uint8]:
        """The table, with MOVING for each expert whose move is still to end."""
        tiers = self._store.tiers.copy()
        tiers.flat[[expert for pair in (*self._queued, *self._running) for expert in pair]] = MOVING
        return tiers

    def start(self, swaps: Iterable[Pair]) -> None:
        """In each, `incoming` takes the place of `outgoing`, in a faster tier, and `outgoing` takes its place."""
        if not (pairs := [(int(incoming), int(outgoing)) for incoming, outgoing in swaps]):
            return
        self._check(pairs)
        if self._background:
            self._queued += pairs
            self._start_queued()
        else:
            for pair in pairs:
                for job in self._move(*pair):
                    job()

    def advance(self) -> None:
        """Between passes: takes each move whose job has ended one step further."""
        for pair, (move, job) in list(self._running.items()):
            if job.done():
                job.result()
                self._step(pair, move)
        self._start_queued()

    def finish(self) -> None:
        while not self.idle:
            wait([job for _, job in self._running.values()])
            self.advance()

    def _start_queued(self) -> None:
        """A move waits for earlier ones of either expert, and for a lodging."""
        busy, queued, self._queued = {expert for pair in self._running for expert in pair}, self._queued, []
        for pair in queued:
            if busy.isdisjoint(pair) and (self._is_free(*pair) or self._lodgings(pair[0])):
                if not self._step(pair, self._move(*pair)):
                    continue
            else:
                self._queued.append(pair)
            busy.update(pair)

    def _step(self, pair: Pair, move: Iterator[Job]) -> bool:
        """True if the move goes on."""
        assert self._background
        self._running.pop(pair, None)
        if job := next(move, None):
            self._running[pair] = move, self._background.submit(job)
        return job is not None

    def _move(self, incoming: int, outgoing: int) -> Iterator[Job]:
        store, size = self._store, self._store.layout.slot_size(incoming)
        (source, bytes_in), (target, place) = store.where(incoming), store.where(outgoing)
        if self._is_free(incoming, outgoing):
            bytes_in = store.spares.trade(incoming, place)
            store.settle(outgoing, Tier.FILE)
            store.settle(incoming, Tier.RAM, bytes_in)
            self.counts.ram_moves += 1
            return

        lodging = self._lodgings(incoming).pop()
        if source is Tier.RAM:
            yield partial(store.copy, lodging, place, size)
        elif self._is_held(incoming):
            bytes_in = store.spares.trade(incoming, lodging)
        else:
            self.counts.promotion_reads += 1
            yield partial(store.read, incoming, bytes_in := lodging)
        store.settle(outgoing, source, lodging)

        if target is Tier.VRAM:
            yield partial(store.copy, place, bytes_in, size)
            self.counts.vram_moves += 1
        else:
            place, bytes_in = bytes_in, place
            self.counts.ram_moves += 1
        store.settle(incoming, target, place)
        self._lodgings(incoming).append(bytes_in)

    def _is_held(self, expert: int) -> bool:
        return not self._store.mapped and self._store.spares.holds(expert)

    def _is_free(self, incoming: int, outgoing: int) -> bool:
        """Into RAM, with the bytes still in a spare slot: only addresses change."""
        return self._store.tiers.flat[outgoing] == Tier.RAM and self._is_held(incoming)

    def _lodgings(self, expert: int) -> list[int]:
        return self._store.spares.lodgings[self._store.layout.slot_size(expert)]

    def _check(self, pairs: list[Pair]) -> None:
        tiers, size = self.settled_tiers().ravel(), self._store.layout.slot_size
        for incoming, outgoing in pairs:
            if not (0 <= incoming < tiers.size and 0 <= outgoing < tiers.size):
                problem = f"the model has {tiers.size} experts"
            elif MOVING in (source := int(tiers[incoming]), target := int(tiers[outgoing])):
                problem = "one of them is moving"
            elif source <= target:
                problem = f"{Tier(target).name} is no faster than {Tier(source).name}"
            elif size(incoming) != size(outgoing):
                problem = "their slots differ in size"
            else:
                tiers[incoming], tiers[outgoing] = target, source
                continue
            raise StrataError(
                f"The placement policy wants expert {incoming} in the place of {outgoing}, but {problem}."
            )
