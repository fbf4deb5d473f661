"""Runs passes on a backend: a sequence's prompt chunk, or decode windows of several. Each shape is recorded once."""

import time
from copy import deepcopy
from functools import cache, lru_cache

from strata.backends.limits import MAX_WINDOW, PROMPT_TOKENS
from strata.backends.ops import Backend, Output, Program
from strata.engine.blocks import BlockPool
from strata.engine.mtp_drafter import MtpDrafter
from strata.engine.request import check_tokens
from strata.engine.sequence import Sequence
from strata.engine.tiering import Tiering
from strata.models.model import Model
from strata.models.weights import HeadWeights, Weights
from strata.planner.plan import Plan
from strata.policies.recall import Recall
from strata.tiers.store import TieredStore

_KEPT_CHUNKS = 16  # A prompt's last chunk may have any width, so only the latest of those programs are kept.

Batch = list[tuple[Sequence, list[int]]]  # Each sequence comes with its next tokens.


class Executor:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        store: TieredStore,
        tiering: Tiering,
        weights: Weights,
        head: HeadWeights | None,
        model: Model,
    ) -> None:
        self.store, self.tiering, self._backend, self._positions = store, tiering, backend, plan.max_context
        self.states = states = backend.states(weights.shapes, plan.max_context, plan.kv, plan.slots)
        self.pool, self._chunk = BlockPool(states), min(plan.chunk, plan.max_context)
        self.drafter = MtpDrafter(head, backend, states, plan.max_context, self._chunk) if head else None
        self._window_of = cache(lambda rows, count: backend.record(weights.all_logits, states, rows, True, count))
        self._chunk_of = lru_cache(_KEPT_CHUNKS)(lambda rows: backend.record(weights.last_logits, states, rows))
        # Most turns end in a chunk of a few tokens, whose launches a GPU would finish faster than they can be prepared.
        short = range(1, MAX_WINDOW + 1) if plan.device == "cuda" else (1, 2, 4, MAX_WINDOW)
        longest = min(plan.longest_chunk, plan.max_context)
        self._usual_widths = dict.fromkeys([*short, self._chunk, longest, min(PROMPT_TOKENS - 1, self._chunk)])
        self._model, self._in_passes_s = model, 0.0
        self._knows_experts = plan.device != "reference" and len(model.known_experts([])) > 0
        self._recall = Recall(store.layout.layers, plan.skip_rank or store.layout.top_k) if plan.recalls else None
        self.between_windows_s = 0.0  # The scheduler adds to it, by `python_clock`.

    def prepare(self, widest: int) -> None:
        """Records widths that cover every kernel, so that no request waits for compiling and allocating."""
        if self.states.slots > 1:  # A narrower pass fits the buffers of a wider one.
            self._window_of(MAX_WINDOW, min(self.states.slots, MAX_WINDOW))
            self._window_of(2, 2)
        for rows in range(widest, 0, -1):
            self._window_of(rows, 1)
        self._usual = {rows: self._chunk_of.__wrapped__(rows) for rows in self._usual_widths}

    def prefill(self, sequence: Sequence, tokens: list[int]) -> Output:
        """Appends one chunk. Returns the logits that follow it."""
        self.tiering.finish()
        view = self._run(self._usual.get(len(tokens)) or self._chunk_of(len(tokens)), [(sequence, tokens)])
        output = deepcopy(view)  # A commit may run another pass.
        self.tiering.after_chunk(output.routed)
        self.commit(sequence, len(tokens))
        return output

    def window(self, sequence: Sequence, tokens: list[int]) -> Output:
        return self.windows([(sequence, tokens)])

    def windows(self, batch: Batch) -> Output:
        """Runs one decode pass. Its logits hold until the next pass or commit."""
        self.tiering.before_window()
        rows = sum([len(tokens) for _, tokens in batch])
        output = self._run(self._window_of(rows, len(batch)), batch, has_drafts=rows > len(batch))
        self.tiering.after_window(output)
        return output

    def commit(self, sequence: Sequence, count: int) -> None:
        """Keeps the sequence's first `count` tokens of the last pass. A pass's sequences commit in their order."""
        if self.drafter:
            self.drafter.commit(sequence.pending[:count], sequence.position, sequence.slot, sequence.first_row)
        sequence.tokens += sequence.pending[:count]
        sequence.pending = []

    def python_clock(self) -> float:
        """Returns a time that stands still during passes, and while a move waits for a copy or a read."""
        drafting_s = self.drafter.in_passes.seconds if self.drafter else 0
        return time.perf_counter() - self._in_passes_s - drafting_s - self.tiering.waits.seconds

    def counters(self) -> dict[str, float]:
        return self.tiering.counters() | self._backend.counters() | {"between_windows_ms": 1e3 * self.between_windows_s}

    def _run(self, program: Program, batch: Batch, has_drafts: bool = False) -> Output:
        segments, rows = [], list[int]()
        for sequence, tokens in batch:
            check_tokens(tokens, self._model.vocabulary)  # Drafts may come from a user's own policy.
            assert sequence.position + len(tokens) <= self._positions
            self.pool.reserve(sequence.slot, sequence.position + len(tokens))
            segments.append(sequence.segment(tokens, len(rows)))
            rows += tokens
        started = time.perf_counter()
        if self._knows_experts and len(rows) <= MAX_WINDOW:  # A longer chunk needs more than the read buffers hold.
            self.store.expect(self._model.known_experts(rows))
        if self._recall and has_drafts:  # Plain decoding gains nothing, since its misses are mostly new tokens'.
            self.store.guess(self._recall.routed(rows))
        output = program(*segments)
        self._in_passes_s += time.perf_counter() - started
        self.store.file.check_unchanged()  # If the file has changed, the pass may have read wrong weights.
        if self._recall:
            self._recall.observe(rows, output.routed)
        return output
