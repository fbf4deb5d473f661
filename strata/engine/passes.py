"""The two kinds of pass that jobs get: a chunk of one prompt, and a decode pass with a window of each sequence."""

from copy import deepcopy

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import MAX_WINDOW
from strata.backends.ops import Output
from strata.engine.executor import Executor
from strata.engine.job import Job
from strata.engine.logits import rows_of
from strata.engine.scores import Score, score
from strata.engine.speculator import Speculator

Outcome = list[int] | BaseException  # A job gets its new tokens, or an error that ends it.


class Passes:
    def __init__(self, executor: Executor, speculator: Speculator, skips_tail: bool) -> None:
        self._executor, self._speculator = executor, speculator
        self._scored_width = 1 if skips_tail else MAX_WINDOW  # What tail skip leaves out depends on the whole window.
        self._output: Output | None = None  # This is the last decode pass's, and `_rows` has its logits by token.
        self._rows: list[NDArray[np.float32]] = []

    def read(self, job: Job, width: int) -> tuple[NDArray[np.float32], list[Score]]:
        """Appends the job's next chunk. Returns the logits that follow it, and any scores of the prompt."""
        tokens, is_scored = job.next_chunk(width, self._scored_width)
        executor, sequence = self._executor, job.slot.sequence
        if not is_scored:
            return rows_of(executor.prefill(sequence, tokens))[0], []
        # It is read as decoding would, so that tail skip shows in the scores. A commit may run another pass.
        rows, request = rows_of(deepcopy(executor.window(sequence, tokens))), job.request
        following = request.prompt[sequence.position + 1 : sequence.position + 1 + len(tokens)]
        scores = [score(row, token, request.top_scores or 0) for row, token in zip(rows, following, strict=False)]
        executor.commit(sequence, len(tokens))
        return rows[-1], scores

    def decode(self, rooms: dict[Job, int]) -> dict[Job, Outcome]:
        """Drafts a window of at most so many tokens for each job, verifies all in one pass, and commits."""
        windows, outcomes = dict[Job, list[int]](), dict[Job, Outcome]()
        for job, room in rooms.items():
            try:
                windows[job] = self._speculator.draft(job.slot.sequence, job.tokens[-1], room)
            except BaseException as error:
                outcomes[job] = error
        return outcomes | self._run(windows) if windows else outcomes

    def _run(self, windows: dict[Job, list[int]]) -> dict[Job, Outcome]:
        try:
            output = self._executor.windows([(job.slot.sequence, window) for job, window in windows.items()])
        except BaseException as error:
            if len(windows) == 1:
                return dict.fromkeys(windows, error)
            # A decode pass can be run again. Then an expert that cannot be read fails only those who need it.
            return {job: self._run({job: window})[job] for job, window in windows.items()}
        rows, outcomes = self._rows_of(output), dict[Job, Outcome]()
        for job, window in windows.items():
            try:
                outcomes[job] = _verify(job, window, rows[job.slot.sequence.first_row :])
            except BaseException as error:
                outcomes[job] = error
        for job, tokens in outcomes.items():  # A commit may run another pass, so all have picked by now.
            try:
                if isinstance(tokens, list):
                    self._executor.commit(job.slot.sequence, len(tokens))
                    self._speculator.adapt(job.slot.sequence, windows[job], tokens, job.decode_share, len(windows) > 1)
            except BaseException as error:
                outcomes[job] = error
        return outcomes

    def _rows_of(self, output: Output) -> list[NDArray[np.float32]]:
        if output is not self._output:  # A program's views are mostly the same every time.
            self._output, self._rows = output, rows_of(output)
        return self._rows


def _verify(job: Job, window: list[int], rows: list[NDArray[np.float32]]) -> list[int]:
    """Samples as plain decoding would, for as long as each sample is the draft that the next row has seen."""
    tokens: list[int] = []
    for logits in rows:
        tokens.append(job.pick(logits))
        if len(tokens) == len(window) or tokens[-1] != window[len(tokens)] or job.has_stopped:
            break
    return tokens
