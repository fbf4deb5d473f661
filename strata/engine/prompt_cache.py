"""Gives a request a slot, in which it goes on from the remembered conversation that spares it the most tokens.

KV cells are kept by position, so any shared prefix of them can be used. Recurrent state comes back from a checkpoint.
A conversation stays in its slot until that or its blocks are needed. Then it is parked in RAM.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import KV_BLOCK, KV_SPAN
from strata.backends.ops import StatePool
from strata.engine.archive import Archive
from strata.engine.blocks import BlockPool, blocks_for
from strata.engine.checkpoints import Checkpoints, Saved, thinned
from strata.engine.conversations import Conversation, ConversationStore, LostError
from strata.engine.request import Request
from strata.engine.sequence import Sequence
from strata.engine.slot import Slot
from strata.planner.budgets import MAX_CHECKPOINTS, checkpoints_kept
from strata.planner.plan import Plan

_LEAST_STRIDE = 128  # The ends of chunks get checkpoints this far apart or more.


class Match(NamedTuple):
    """It says how a prompt can start."""

    prompt: NDArray[np.int32]  # These are its tokens that may be reused.
    shared: dict[Conversation, int]
    source: Conversation
    start: int
    checkpoints: Checkpoints  # These are the source's, up to the start.
    blocks: list[int]  # These blocks of other sequences hold its first cells, and it will not write to them.
    copied: int | None  # This one holds the rest, unless they are in the source's spans.

    @property
    def parted(self) -> int | None:
        """Returns where the prompt differs from the nearest conversation, unless it only extends that."""
        nearest = max(self.shared, key=self.shared.__getitem__)
        return self.shared[nearest] if self.shared[nearest] < min(len(nearest.tokens), len(self.prompt)) else None


class PromptCache:
    def __init__(
        self,
        plan: Plan,
        states: StatePool,
        pool: BlockPool,
        rewinds: bool,
        end_ids: Collection[int],
        archive: Archive | None = None,
    ) -> None:
        """A model `rewinds` if its state is all KV cells. If the plan has no prompt cache, nothing is remembered."""
        self._plan, self._states, self._pool, self._rewinds, self._end_ids = plan, states, pool, rewinds, end_ids
        self._archive = archive
        self.store = ConversationStore(states, plan.parked_bytes)
        self.slots = [Slot(Sequence(index)) for index in range(states.slots)]
        self._clock = 1  # It counts the requests, and is ahead of every conversation's last use.

    def match(self, prompt: Collection[int]) -> Match:
        """`prompt` has the tokens that may be reused."""
        tokens, holders = np.fromiter(prompt, np.int32), {slot.update(): slot for slot in self.slots}
        shared = {each: each.shared_with(tokens) for each in (*holders, *self.store.parked)}

        def start_in(each: Conversation) -> int:
            slot = holders.get(each)
            if self._rewinds or (slot and not slot.is_busy and slot.is_current and shared[each] == len(each.tokens)):
                return shared[each]
            return max((at for at in each.checkpoints if at <= shared[each]), default=0)

        start = start_in(source := max(shared, key=start_in))
        if self._archive and (recalled := self._archive.improve(tokens, source, start)):
            source, start = recalled
            shared[source] = source.shared_with(tokens)
        donor = source if source in holders else max(holders, key=shared.__getitem__)
        # An MTP head writes the cell before `start` again.
        table, intact = self._pool.tables[holders[donor].index], max(min(start, shared[donor]) - 1, 0)
        checkpoints = {at: saved for at, saved in source.checkpoints.items() if at <= start}
        if source is donor and start:
            blocks, copied = table[: intact // KV_BLOCK], table[intact // KV_BLOCK]
        else:
            blocks, copied = table[: intact // KV_SPAN * KV_SPAN // KV_BLOCK], None
        return Match(tokens, shared, source, start, checkpoints, blocks, copied)

    def will_spare_more(self, match: Match) -> bool:
        """Tells whether a prompt that is being read will soon give this one a later start."""
        for slot in self.slots:
            shared = slot.prompt.shared_with(match.prompt) if slot.is_busy else 0
            start = shared if self._rewinds else max((at for at in slot.breaks if at <= shared), default=0)
            if start > slot.sequence.position and start >= match.start + KV_BLOCK:
                return True
        return False

    def resume(self, match: Match, request: Request, positions: int) -> Slot | None:
        """Returns a slot that stands at the prompt's start and has blocks for its `positions`, or None if none can."""
        own = next((slot for slot in self._idle() if slot.live is match.source and match.start), None)
        is_continued = own and own.live.is_continued_by(match.shared[own.live])
        candidates = sorted(self._idle(), key=lambda slot: not (slot is own and is_continued))
        # Each running request gets a block to grow into, or else it would at once park this one.
        busy = [slot for slot in self.slots if slot.is_busy]
        slot = next((each for each in candidates if self._fits(each, match, positions, busy, len(busy))), None)
        if slot is None:
            return None
        if own and own is not slot and not self._rewinds and match.start not in match.checkpoints:
            self.evict(own)  # Its state has to move, which takes a checkpoint.
            return self.resume(self.match(match.prompt), request, positions)

        shared, is_in_place = match.shared, slot is own and slot.is_current and match.start == slot.sequence.position
        self.store.parked = [each for each in self.store.parked if not each.is_continued_by(shared[each])]
        self.evict(slot, match, parks=not slot.live.is_continued_by(shared[slot.live]))
        while not self._fits(slot, match, positions, self.slots):
            borrowed = self._pool.borrowed_by(slot.index)
            in_the_way = [each for each in self._idle() if self._pool.held_by([each.index]).intersection(borrowed)]
            self.evict(next(iter(in_the_way or self._holding())), match)
        try:
            self._load(slot, match, positions, restores=not (is_in_place or self._rewinds))
        except LostError:  # The archive will not offer that part again.
            self.evict(slot, parks=False)
            return self.resume(self.match(match.prompt), request, positions)
        keeps = request.keep_state and self._plan.prompt_cache
        slot.follow(request, keeps, max(shared.values()), self._rewinds, self._end_ids)
        slot.live.last_used, self._clock = self._clock, self._clock + 1
        return slot

    def after_chunk(self, slot: Slot) -> None:
        live, position = slot.live, slot.sequence.position
        at_break = position in slot.breaks
        if at_break or max(live.checkpoints, default=0) + _LEAST_STRIDE <= position < max(slot.breaks, default=0):
            live.checkpoints = thinned(live.checkpoints, self._most_checkpoints() - 1, live.anchors)
            self._thin_checkpoints(room=1)
            live.checkpoints[position] = Saved(self._states.checkpoint(slot.index), at_break)

    def grow(self, slot: Slot, positions: int) -> bool:
        """Gives a running sequence blocks, if need be those of idle conversations. Returns False if there are none."""
        while (count := self._pool.lacks(slot.index, positions)) > 0 and count > self._pool.free:
            if not (holding := self._holding()):
                return False
            self.evict(holding[0])
        self._pool.reserve(slot.index, positions)
        return True

    def finish(self, slot: Slot) -> None:
        """The slot's request has ended, in whatever way."""
        slot.is_busy = False
        if self._archive and slot.reusable is None:
            self._archive.save(slot.update(), slot.index, slot.is_current)
        if slot.breaks and not any(each.is_busy for each in self.slots):  # The next turn will save its state too.
            self._states.prepare_checkpoint()

    def suspend(self, slot: Slot) -> None:
        """Parks a running conversation, whose place only its own continuation may take."""
        slot.is_busy, slot.live.settled, slot.live.last_used = False, slot.sequence.position, self._clock - 1
        self.evict(slot)

    def evict(self, slot: Slot, match: Match | None = None, parks: bool = True) -> None:
        """Empties an idle slot, even if a copy fails. The `match` is that of the prompt that needs the room."""
        try:
            if parks and len(slot.update().tokens):
                self._park(slot, match)
        finally:
            slot.live = Conversation()
            slot.sequence.rewind(0)
            self._pool.release(slot.index)
        self._thin_checkpoints()

    def _idle(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_busy]

    def _holding(self) -> list[Slot]:
        """Returns the idle slots that have blocks, the longest idle first."""
        return sorted((slot for slot in self._idle() if self._pool.tables[slot.index]), key=lambda s: s.live.last_used)

    def _fits(self, slot: Slot, match: Match, positions: int, staying: list[Slot], spare: int = 0) -> bool:
        """Tells whether the prompt fits that slot, beside the slots that stay as they are."""
        taken = self._pool.held_by(each.index for each in staying) | {*match.blocks}
        borrowed = self._pool.borrowed_by(slot.index)
        if match.copied in (own := set(borrowed)) or own & taken:
            return False
        return len(taken) + len(own) + blocks_for(positions) - len(match.blocks) + spare <= self._pool.count

    def _park(self, slot: Slot, match: Match | None) -> None:
        live, others = slot.live, [each.live for each in self.slots if each is not slot]
        for each in (*self.store.parked, *others):  # One copy of a common start serves all.
            live.spans += each.spans[len(live.spans) : max(each.shared_with(live.tokens) - 1, 0) // KV_SPAN]
        held = [span for each in others for span in each.spans]
        held += match.source.spans[: -(-match.start // KV_SPAN)] if match else []
        saves_end = slot.is_current and not self._rewinds and len(live.tokens) not in live.checkpoints
        self.store.park(live, slot.index, saves_end, held, self._clock)

    def _load(self, slot: Slot, match: Match, positions: int, restores: bool) -> None:
        """Puts the source's first tokens in an empty slot. If a copy fails, the slot still counts as empty."""
        source, start = match.source, match.start
        checkpoints = match.checkpoints | source.read_checkpoint(start)
        self._pool.fork(slot.index, match.blocks, match.copied)
        self._pool.reserve(slot.index, positions)
        if match.copied is None:
            for index in range(len(match.blocks) * KV_BLOCK // KV_SPAN, -(-start // KV_SPAN)):
                self._states.write_span(slot.index, index, start, source.span(index))
        if start and restores:
            self._states.restore(slot.index, checkpoints[start].state)
        slot.live.spans = source.spans[: max(start - 1, 0) // KV_SPAN]
        slot.live.checkpoints = checkpoints
        slot.sequence.tokens += source.tokens[:start].tolist()

    def _most_checkpoints(self) -> int:
        return checkpoints_kept(MAX_CHECKPOINTS, self._states.checkpoint_bytes)

    def _thin_checkpoints(self, room: int = 0) -> None:
        """The plan has one slot's checkpoints. Any more must fit into what the parked conversations leave."""
        lives, size = [slot.live for slot in self.slots], self._states.checkpoint_bytes
        spans = [span for live in lives for span in live.spans]
        limit = self._plan.parked_bytes + (self._most_checkpoints() - room) * size
        while any(live.checkpoints for live in lives) and self.store.size([*self.store.parked, *lives], spans) > limit:
            live = max(lives, key=lambda live: len(live.checkpoints))
            live.checkpoints = thinned(live.checkpoints, len(live.checkpoints) - 1, live.anchors)
