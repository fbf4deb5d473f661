"""Carries out the swaps that policies ask for, at once or beside decoding.

A move is a generator. It yields each slow step, a copy or a read, and changes the table only in between, on the
engine's thread and outside any pass. A step writes to a slot that the table does not name, so no pass sees half an
expert. Copies go to the store in batches, since handing one over costs more than a move's own bookkeeping.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.tiers.residency import FILE, MOVING, RAM, VRAM, Tier
from strata.tiers.stopwatch import Stopwatch
from strata.tiers.store import Copy, Store

Pair = tuple[int, int]  # (incoming, outgoing)


class _Read(NamedTuple):
    expert: int
    slot: int


_Move = Iterator[Copy | _Read]
_Moves = dict[Pair, _Move]


@dataclass
class MoveCounts:
    vram_moves: int = 0  # into VRAM, from either tier
    ram_moves: int = 0  # from the file to RAM
    promotion_reads: int = 0  # made for a move, because the bytes were no longer in a spare slot


class Mover:
    def __init__(self, store: Store, background: Executor | None = None) -> None:
        self._store, self._background = store, background
        self._sizes: list[int] = np.repeat(store.layout.slot_bytes, store.layout.experts).tolist()
        self.counts = MoveCounts()
        self.waits = Stopwatch()  # for the copies and reads of moves that are made at once
        self._queued: list[Pair] = []
        self._running: dict[Future[None], _Moves] = {}
        self._is_cut_short = False  # so the table may name slots whose bytes never came

    @property
    def idle(self) -> bool:
        return not (self._queued or self._running)

    def settled_tiers(self) -> NDArray[np.uint8]:
        """The table, with MOVING for each expert whose move is still to end."""
        tiers = self._store.tiers.copy()
        if not self.idle:
            tiers.put(np.fromiter(chain(*self._queued, self._busy()), np.intp), MOVING)
        return tiers

    def start(self, swaps: Iterable[Pair]) -> None:
        """In each, `incoming` takes the place of `outgoing`, in a faster tier, and `outgoing` takes its place."""
        if not (pairs := [(int(incoming), int(outgoing)) for incoming, outgoing in swaps]):
            return
        self._check(pairs)
        if self._background:
            self._queued += pairs
            self._go_on({})
        else:
            self._is_cut_short = True
            self._make_at_once(pairs)
            self._is_cut_short = False

    def advance(self) -> None:
        """Between passes: takes each move whose step has ended one step further."""
        self._require_whole()
        landed: _Moves = {}
        for job in [job for job in self._running if job.done()]:
            job.result()
            landed |= self._running.pop(job)
        if landed or self._queued:
            self._go_on(landed)

    def finish(self) -> None:
        self._require_whole()
        while not self.idle:
            wait(self._running)
            self.advance()

    def _require_whole(self) -> None:
        if self._is_cut_short:
            raise StrataError("An interrupt or an error came while experts were moving. Load the model again.")

    def _make_at_once(self, pairs: list[Pair]) -> None:
        """No pass runs meanwhile, so the table may be ahead of the copies. A read can fail, and is waited for."""
        copies: list[Copy] = []
        for pair in pairs:
            for step in self._move(*pair):
                if isinstance(step, _Read):
                    with self.waits:
                        self._store.copy_all(copies)
                        self._store.read(*step)
                    copies = []
                else:
                    copies.append(step)
        if copies:
            with self.waits:
                self._store.copy_all(copies)

    def _go_on(self, landed: _Moves) -> None:
        """With those moves, and then with the queued. Each waits for earlier ones of either expert, and a lodging."""
        steps = {pair: (move, step) for pair, move in landed.items() if (step := next(move, None))}
        queued, self._queued = self._queued, []
        busy = {*self._busy(), *chain.from_iterable(steps)} if queued else set()
        for pair in queued:
            if busy.isdisjoint(pair) and (self._lodgings(pair[0]) or self._is_free(*pair)):
                if not (step := next(move := self._move(*pair), None)):
                    continue
                steps[pair] = move, step
            else:
                self._queued.append(pair)
            busy.update(pair)
        self._submit(steps)

    def _submit(self, steps: dict[Pair, tuple[_Move, Copy | _Read]]) -> None:
        """All copies as one job, which goes first, and each read as its own."""
        assert self._background
        copies = [step for _, step in steps.values() if not isinstance(step, _Read)]
        copying = self._running.setdefault(self._background.submit(self._store.copy_all, copies), {}) if copies else {}
        for pair, (move, step) in steps.items():
            if isinstance(step, _Read):
                self._running[self._background.submit(self._store.read, *step)] = {pair: move}
            else:
                copying[pair] = move

    def _move(self, incoming: int, outgoing: int) -> _Move:
        store, size = self._store, self._sizes[incoming]
        (source, bytes_in), (target, place) = store.where(incoming), store.where(outgoing)
        spare = self._spare_with(incoming) if source == FILE else None
        if spare is not None and target == RAM:
            store.settle(outgoing, FILE, 0)
            store.settle(incoming, RAM, store.spares.trade(spare, place))
            self.counts.ram_moves += 1
            return

        lodgings = store.spares.lodgings[size]
        lodging = lodgings.pop()
        if source == RAM:
            yield lodging, place, size
        elif spare is not None:
            bytes_in = store.spares.trade(spare, lodging)
        else:
            self.counts.promotion_reads += 1
            yield _Read(incoming, bytes_in := lodging)
        store.settle(outgoing, source, lodging)

        if target == VRAM:
            yield place, bytes_in, size
            self.counts.vram_moves += 1
        else:
            place, bytes_in = bytes_in, place
            self.counts.ram_moves += 1
        store.settle(incoming, target, place)
        lodgings.append(bytes_in)

    def _busy(self) -> Iterator[int]:
        return chain.from_iterable(chain.from_iterable(self._running.values()))

    def _spare_with(self, expert: int) -> int | None:
        return None if self._store.mapped else self._store.spares.find(expert)

    def _is_free(self, incoming: int, outgoing: int) -> bool:
        """Into RAM, with the bytes still in a spare slot: only addresses change."""
        return self._store.where(outgoing)[0] == RAM and self._spare_with(incoming) is not None

    def _lodgings(self, expert: int) -> list[int]:
        return self._store.spares.lodgings[self._sizes[expert]]

    def _check(self, pairs: list[Pair]) -> None:
        tiers, sizes = self.settled_tiers().ravel().data, self._sizes
        for incoming, outgoing in pairs:
            if not (0 <= incoming < len(sizes) and 0 <= outgoing < len(sizes)):
                problem = f"the model has {len(sizes)} experts"
            elif MOVING in (source := tiers[incoming], target := tiers[outgoing]):
                problem = "one of them is moving"
            elif source <= target:
                problem = f"{Tier(target).name} is no faster than {Tier(source).name}"
            elif sizes[incoming] != sizes[outgoing]:
                problem = "their slots differ in size"
            else:
                tiers[incoming], tiers[outgoing] = target, source
                continue
            raise StrataError(
                f"The placement policy wants expert {incoming} in the place of {outgoing}, but {problem}."
            )
