"""Foresees how long a process takes, and cuts the workload to the time that there is."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strata.runner.arm.job import Job
from strata.runner.records.results import Result

FEWEST_TOKENS = 24  # No answer is cut shorter.
_LOOKED_BACK = 8  # A prompt is taken to reuse one of so many before it.
_FIRST_TOKENS, _PROMPT_TOKENS_PER_TOKEN = 600, 10  # The first run knows no speed, so it takes about so much work.


class Size(NamedTuple):
    requests: int  # So many of the first ones run.
    tokens: int  # No answer has more.


class Work(NamedTuple):
    computed: int  # These are the prompt's tokens that no earlier request spares.
    answer: int


def work_of(job: Job) -> list[Work]:
    prompts, work = [np.array(ids) for ids in job.prompts.values()], []
    for index, (name, ids) in enumerate(zip(job.prompts, prompts, strict=True)):
        earlier = prompts[max(0, index - _LOOKED_BACK) : index] if job.plan.prompt_cache else []
        reused = max((_common_start(ids, other) for other in earlier), default=0)
        work.append(Work(max(1, len(ids) - reused), job.tokens_of(name)))
    return work


def first_size(work: list[Work]) -> Size:
    return Pace(work, 0, 1 / _PROMPT_TOKENS_PER_TOKEN, 1).fitting(_FIRST_TOKENS)


@dataclass(frozen=True)
class Pace:
    work: list[Work]
    start_s: float  # A process takes so long beside its requests.
    prompt_token_s: float
    answer_token_s: float
    concurrency: int = 1  # No cut leaves fewer requests. Their times are added up, which errs on the safe side.

    @staticmethod
    def of(work: list[Work], size: Size, result: Result, concurrency: int = 1) -> "Pace":
        """It is per token asked for, so it allows for several seeds and for answers that end early."""
        ran, whole_s = work[: size.requests], result.metrics["workload_s"]
        prompts_s = sum(request["metrics"]["first_token_ms"] for request in result.requests) / 1e3
        return Pace(
            work,
            result.ended - result.started - whole_s,
            prompts_s / sum(each.computed for each in ran),
            (whole_s - prompts_s) / sum(min(each.answer, size.tokens) for each in ran),
            concurrency,
        )

    def seconds(self, size: Size) -> float:
        return self.start_s + float(self._running_s(size.tokens)[size.requests - 1])

    def fitting(self, seconds: float) -> Size:
        """Drops the last requests before it cuts an answer, which would shift the weight towards the prompts."""
        longest = max(each.answer for each in self.work)
        room_s = max(seconds - self.start_s, self.start_s / 2)  # Cutting more would spoil the measure, and save little.
        fewest = self.work[: self.concurrency]
        if (requests := int(np.searchsorted(self._running_s(longest), room_s, "right"))) >= len(fewest):
            return Size(requests, longest)
        answers_s = room_s - sum(each.computed for each in fewest) * self.prompt_token_s
        tokens = answers_s / len(fewest) / max(self.answer_token_s, 1e-9)
        return Size(len(fewest), min(longest, max(FEWEST_TOKENS, int(tokens))))

    def _running_s(self, tokens: int) -> np.ndarray:
        return np.cumsum([a * self.prompt_token_s + min(b, tokens) * self.answer_token_s for a, b in self.work])


def _common_start(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
