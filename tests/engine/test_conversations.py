"""What the prompt cache keeps and finds, on a stand-in whose state shows every mistake."""

from hypothesis import given
from hypothesis import strategies as st

from strata.backends.limits import KV_SPAN
from strata.engine.blocks import BlockPool
from strata.engine.prompt_cache import PromptCache
from strata.engine.request import Request
from strata.planner.budgets import MAX_CHECKPOINTS
from strata.planner.plan import Plan
from tests.models import random_ids

END = 200
SYSTEM = [*random_ids(600, END), END]


class Tape:
    """It stands in for a scheduler and its StatePool. Its cells and its state are the tokens that made them."""

    slots = span_bytes = checkpoint_bytes = 1
    blocks, borrowed_blocks = 1024, 0

    def __init__(self, budget=0, rewinds=False):
        self.cells, self.state, self.copies, self.budget, self.rewinds = {}, [], 0, budget, rewinds
        self.pool = BlockPool(self)
        self.cache = PromptCache(Plan(prompt_cache=True, parked_bytes=budget), self, self.pool, rewinds, {END})

    def assign_blocks(self, slot, blocks, first):
        assert blocks == list(range(first, first + len(blocks)))  # So a position is its own place in the pool.

    def prepare_checkpoint(self):
        pass

    def checkpoint(self, slot):
        return list(self.state)

    def restore(self, slot, state):
        self.state = list(state)

    def read_span(self, slot, index, end):
        self.copies += 1
        return {at: self.cells.get(at) for at in range(index * KV_SPAN, (index + 1) * KV_SPAN)}

    def write_span(self, slot, index, end, cells):
        self.copies += 1
        self.cells |= cells

    def read(self, prompt, answer=(), **options):
        """Returns how many tokens were reused."""
        match = self.cache.match(prompt[:-1])
        slot, self.parted = self.cache.resume(match, Request(prompt, 1, **options), len(prompt)), match.parted
        sequence, start, tokens = slot.sequence, slot.sequence.position, [*prompt, *answer]
        assert start < len(prompt) and sequence.tokens == [self.cells[at] for at in range(start)] == prompt[:start]
        assert self.rewinds or not start or self.state == prompt[:start]
        assert self.cache.grow(slot, len(tokens))
        for end in sorted({*slot.breaks, *range(start + 256, len(prompt), 256), len(prompt), len(tokens)}):
            self.cells |= enumerate(tokens[sequence.position : end], sequence.position)
            sequence.tokens, self.state = tokens[:end], tokens[:end]
            self.cache.after_chunk(slot)
        self.cache.finish(slot)
        store, live = self.cache.store, slot.live
        assert len(live.checkpoints) <= MAX_CHECKPOINTS and store.size(store.parked, live.spans) <= self.budget
        return start


def test_a_system_prompt_outlasts_a_long_conversation():
    tape, prompt = Tape(), list(SYSTEM)
    for turn in range(20):
        prompt += random_ids(700, END, turn)
        tape.read(prompt)
    assert tape.read([*SYSTEM, END, END]) == len(SYSTEM)


def test_the_last_user_message_outlasts_a_tool_loop():
    tape, asked = Tape(), SYSTEM + random_ids(30, END, 1)
    prompt = list(asked)
    for step in range(20):
        prompt += random_ids(700, END, step)
        tape.read(prompt, anchors=[len(SYSTEM), len(asked), len(prompt) - 3])
    assert (tape.read(asked + [END] * 99), tape.parted) == (len(asked), len(asked))


def test_a_shared_start_that_no_token_marks_is_found():
    tape, document = Tape(), random_ids(5000, END)
    starts = [tape.read(document + [question] * 600) for question in (END + 1, END + 2, END + 3)]
    assert starts[0] == 0 and starts[1] >= 3500 and starts[2] == 5000


def test_an_unkept_request_leaves_nothing():
    tape = Tape(budget=99)
    assert [tape.read(SYSTEM, keep_state=keeps) > 0 for keeps in (False, True, False, True)] == [0, 0, 1, 1]


def test_a_long_conversation_outlasts_short_requests_in_a_full_store():
    tape, talk = Tape(budget=32), random_ids(5000, END)
    for turn in range(4):
        assert tape.read(talk, [1, 2]) == (turn and len(talk) - 50) and tape.parted in (None, 0)
        talk += [1, 2, *random_ids(50, END, turn)]
        for side in range(5):
            tape.read(random_ids(400, END, 10 + 5 * turn + side))


def test_a_turn_copies_only_the_spans_that_differ():
    tape, system = Tape(budget=99, rewinds=True), random_ids(20 * KV_SPAN + 1, END)
    talks = [system + random_ids(100, END, seed) for seed in (1, 2)]
    for turn in range(3):
        tape.copies = 0
        for talk in talks:
            talk.append(turn)
            tape.read(talk)
    assert tape.copies == 4 and len(tape.cache.store.parked) == 1


@given(
    st.integers(0, 24),
    st.booleans(),
    st.lists(
        st.tuples(st.integers(0, 3), st.just(0) | st.integers(0, 700), st.integers(1, 600), st.integers(0, 7)),
        min_size=4,
        max_size=14,
    ),
)
def test_any_history_restores_the_right_state_within_the_budget(budget, rewinds, requests):
    tape, talks = Tape(budget, rewinds), [list(SYSTEM), list(SYSTEM), SYSTEM[:300], []]
    for seed, (which, dropped, added, kind) in enumerate(requests):
        talk = talks[which][: max(len(talks[which]) - dropped, 0)] + random_ids(added, END, seed)
        tape.read(talk, [1, 2], keep_state=kind > 0, anchors=[len(talk) // 2, len(talk) - 1] * (kind % 2))
        talks[which] = [*talk, 1, 2]
