"""Turns a server's answers into the outcome that strata's own engine would give."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from strata.runner.arm.answers import outcome_of, overall_metrics, request_record, show, title
from strata.runner.arm.job import Job


@dataclass(frozen=True, kw_only=True)
class Answer:
    """None is a figure that the server does not give."""

    tokens: int
    prompt_tokens: int | None  # The reused ones are among them.
    reused_tokens: int | None
    first_token_s: float
    decode_s: float
    is_split: bool = True  # Otherwise it came in one piece, and `first_token_s` has all its time.
    text: str = ""
    output_ids: list[int] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    reported_decode_s: float | None = None  # It is the server's own figure, beside one that the stream gave.

    @property
    def decode_tokens(self) -> int:
        """The prompt yields the first token. Some builds count it in their own rate, but none in its time."""
        return max(self.tokens - 1, 0)


def outcome_from(
    job: Job, answers: list[Answer], together_s: float | None, more_metrics: dict[str, float]
) -> dict[str, Any]:
    records = []
    for (name, seed), answer in zip(job.requests, answers, strict=True):
        show(f"{title(job, name, seed)}{answer.text}\n\n")
        records.append(request_record(job, name, seed, answer.output_ids, answer.text, metrics_from([answer])))
    ends = itertools.accumulate(answer.decode_tokens for answer in answers)
    timeline = [
        {"token": end, "request": record["name"], "tok_s": record["metrics"]["decode_tok_s"]}
        for end, record in zip(ends, records, strict=True)
        if "decode_tok_s" in record["metrics"]
    ]
    return outcome_of(records, timeline) | {"metrics": metrics_from(answers, together_s) | more_metrics}


def metrics_from(answers: list[Answer], together_s: float | None = None) -> dict[str, float]:
    """`together_s` is the time of requests that overlapped."""
    split = [answer for answer in answers if answer.is_split]
    counted = [answer for answer in split if answer.prompt_tokens]
    told = [answer for answer in answers if answer.prompt_tokens and answer.reused_tokens is not None]
    reported = [answer for answer in split if answer.reported_decode_s]
    rates: dict[str, list[tuple[float, float]]] = {
        "decode_tok_s": [(a.decode_tokens, a.decode_s) for a in split],
        "prompt_tok_s": [((a.prompt_tokens or 0) - (a.reused_tokens or 0), a.first_token_s) for a in counted],
        "reused_share": [(a.reused_tokens or 0, a.prompt_tokens or 0) for a in told],
        "draft_acceptance": [(a.accepted, a.drafted) for a in answers],
        "reported_decode_tok_s": [(a.decode_tokens, a.reported_decode_s or 0) for a in reported],
    }
    sums = {name: [sum(side) for side in zip(*pairs, strict=True)] for name, pairs in rates.items() if pairs}
    metrics = {name: amount / whole for name, (amount, whole) in sums.items() if whole}
    if not metrics.get("decode_tok_s"):
        metrics.pop("decode_tok_s", None)
    if all(answer.prompt_tokens for answer in answers):
        metrics["prompt_tokens"] = sum(answer.prompt_tokens or 0 for answer in answers)
    workload_s = together_s or sum(answer.first_token_s + answer.decode_s for answer in answers)
    metrics |= overall_metrics([a.first_token_s for a in answers], sum(a.tokens for a in answers), workload_s)
    return metrics | {"decode_tokens": sum(answer.decode_tokens for answer in answers)}
