"""A loaded model, and the loop that generates with it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np
from numpy.typing import NDArray

from strata.backends.ops import Activation, Ops, Output, Program
from strata.backends.shapes import MAX_WINDOW
from strata.engine.loading import Policies, load
from strata.engine.sampling import Sampler
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.models.model import Model


class Engine:
    """One sequence at a time. `position` tokens of it are in the KV cache."""

    def __init__(self, model: Model, settings: Settings, ranking: NDArray[np.intp], policies: Policies) -> None:
        """`ranking` has the experts hottest first, and fills the budgets."""
        self._model, self._settings = model, settings
        with ExitStack() as resources:
            loaded = load(model, settings, ranking, policies, resources)
            self._backend, self._network = loaded.backend, loaded.network
            self.store, self.tiering, self.decisions = loaded.store, loaded.tiering, loaded.decisions
            self._windows = {1: self._backend.record(self._all_logits, 1, steered=True)}
            # Recording compiles and allocates. These widths cover every kernel, so no prompt is timed with that.
            widths = sorted({MAX_WINDOW // 2, MAX_WINDOW, min(settings.chunk, settings.max_context)})
            self._chunks = {width: self._backend.record(self._last_logits, width) for width in widths}
            self._resources = resources.pop_all()
        self.position = 0

    def generate(
        self, prompt: Sequence[int], max_tokens: int, sampler: Sampler, seed: int, end_ids: Collection[int] = ()
    ) -> Iterator[int]:
        """Starts a new sequence and yields its tokens, an end token included. Placement carries over."""
        self.position = 0
        logits = self.prefill(prompt)
        for left in reversed(range(max_tokens)):
            token = sampler.pick(logits, seed, self.position)
            yield token
            if token in end_ids or not left:
                break
            [logits] = self.window([token])
            self.commit(1)
        self.store.file.check_unchanged()

    def prefill(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends the tokens, and returns the logits that follow the last."""
        *_, last = self.prefill_chunks(tokens)
        logits: NDArray[np.float32] = last.values[0]
        return logits

    def prefill_chunks(self, tokens: Sequence[int]) -> Iterator[Output]:
        self._check(tokens)
        self.tiering.finish()
        for first in range(0, len(tokens), self._settings.chunk):
            chunk = tokens[first : first + self._settings.chunk]
            program = self._chunks.get(len(chunk)) or self._backend.record(self._last_logits, len(chunk))
            output = program(chunk, self.position)
            self.commit(len(chunk))
            yield output

    def window(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """One decode pass: [tokens, vocabulary] logits, valid until the next pass. Only `commit` keeps the tokens."""
        self._check(tokens)
        self.tiering.before_window()
        logits, routed, predicted = self._window_program(len(tokens))(tokens, self.position)
        self.tiering.after_window(routed, predicted)
        return logits

    def commit(self, count: int) -> None:
        """Keeps the first `count` tokens of the last pass. The next pass overwrites the others."""
        self.position += count

    def counters(self) -> dict[str, float]:
        """Running totals. The difference of two readings describes the work between them."""
        return self.tiering.counters() | self._backend.counters()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _window_program(self, width: int) -> Program:
        assert width <= MAX_WINDOW
        if width not in self._windows:
            self._windows[width] = self._backend.record(self._all_logits, width, steered=True)
        return self._windows[width]

    def _all_logits(self, ops: Ops) -> Activation:
        return self._network.head(ops, self._network.trunk(ops))

    def _last_logits(self, ops: Ops) -> Activation:
        return self._network.head(ops, ops.last(self._network.trunk(ops)))

    def _check(self, tokens: Sequence[int]) -> None:
        check_tokens(tokens, self._model.vocabulary)
        if self.position + len(tokens) > self._settings.max_context:
            raise StrataError(f"The sequence has outgrown kv.max_context={self._settings.max_context}. Raise it.")


def check_tokens(tokens: Sequence[int], vocabulary: int) -> None:
    if not tokens:
        raise StrataError("The prompt has no tokens.")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocabulary:
            raise StrataError(f"The token id {token} is outside the model's vocabulary of {vocabulary:,}.")
