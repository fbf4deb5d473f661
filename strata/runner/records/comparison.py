"""Compares each arm with its baseline, for comparison.json, the closing table and the report."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from strata.config.compose import Arm
from strata.config.judging import JUDGED
from strata.platform.paths import replacing
from strata.runner.method.ratio import Ratio, paired_ratio
from strata.runner.records.folder import Sweep
from strata.runner.records.results import Result

FORMAT = 1


@dataclass(frozen=True)
class Comparison:
    arm: str
    decode_tok_s: float | None  # It is the median over the processes that gave one.
    baseline_arm: str
    ratio: float | None  # It is on `metric`, above 1 if the arm is better, and needs a paired round.
    interval: tuple[float, float] | None  # The 95% interval needs two paired rounds.
    verdict: Literal["baseline", "faster", "slower", "unclear"]
    same_answer: bool | None = None  # It is None if tokens were forced, or if no round is paired within one arithmetic.
    within: str | None = None  # It is the arm's `key=value` of compare.within.
    rounds: int = 0  # The arm finished so many.
    rounds_paired: int = 0  # Its baseline finished these too, on the same host.
    prompt_ratio: float | None = None
    prompt_interval: tuple[float, float] | None = None
    lossy: bool = False  # A setting makes it so, or another model file than its baseline's.
    synthetic: bool = False
    kl_divergence: float | None = None  # It is KL(scored_against || arm), in nats per token.
    top1_agreement: float | None = None  # It is a share from 0 to 1.
    scored_tokens: int = 0  # Those two are measured over so many.
    scored_against: str | None = None  # It is the baseline, or the first lossless arm if that is lossy too.
    warnings: list[str] = field(default_factory=list)
    metric: str = "decode_tok_s"
    median: float | None = None  # It is that of `metric`.


def compare(sweep: Sweep, results: list[Result]) -> list[Comparison]:
    return [_compare(sweep, arm, results) for arm in sweep.arms]


def finished(results: list[Result], arm: str) -> dict[int, Result]:
    """Returns an arm's successful results by round. If a round ran twice, the later one counts."""
    return {result.repeat: result for result in results if result.arm == arm and result.status == "ok"}


def paired(results: list[Result], arm: str, baseline: str) -> list[tuple[Result, Result]]:
    """Returns the rounds that both finished on one host."""
    own, theirs = finished(results, arm), finished(results, baseline)
    return [(own[r], theirs[r]) for r in own if r in theirs and own[r].host.get("name") == theirs[r].host.get("name")]


def unequal_work(sweep: Sweep, results: list[Result]) -> list[str]:
    """Warns of other counts of tokens, where a server has tokenised the prompts or the whole time is judged."""
    warnings = []
    for arm in sweep.arms:
        baseline, timed_whole = sweep.baseline_of(arm), sweep.metric in ("workload_s", "total_tok_s")
        has_server = any(job.server for each in (arm, baseline) if (job := sweep.jobs.get(each.name)))
        for key in ["prompt_tokens"] * (has_server or timed_whole) + ["decode_tokens"] * timed_whole:
            own, theirs = (_median(finished(results, each.name).values(), key) for each in (arm, baseline))
            if own is not None and theirs is not None and own != theirs:
                warnings.append(
                    f"{arm.name} and {baseline.name} did other work: {own:,.0f} {key} against {theirs:,.0f}."
                )
    return warnings


def write_comparison(path: Path, comparisons: list[Comparison]) -> None:
    entries = [{"format": FORMAT, **asdict(comparison)} for comparison in comparisons]
    for entry in entries:
        if entry["same_answer"] is None:
            del entry["same_answer"]
    with replacing(path) as partial:
        partial.write_text(json.dumps(entries, indent=2) + "\n")


def _compare(sweep: Sweep, arm: Arm, results: list[Result]) -> Comparison:
    baseline = sweep.baseline_of(arm)
    own, pairs = finished(results, arm.name), paired(results, arm.name, baseline.name)
    judged, prompt = (_ratio(pairs, metric, sweep.auto) for metric in (sweep.metric, "prompt_tok_s"))
    median = _median(own.values(), sweep.metric)
    job = sweep.jobs.get(arm.name)
    is_moot = (job and job.forced) or sweep.is_beside_a_server(arm)
    same = [] if is_moot else [a.answer_hash == b.answer_hash for a, b in pairs if a.shares_arithmetic(b)]
    return Comparison(
        arm=arm.name,
        decode_tok_s=_median(own.values(), "decode_tok_s"),
        baseline_arm=baseline.name,
        ratio=judged.value,
        interval=(1.0, 1.0) if arm is baseline and median is not None else judged.interval,
        verdict="baseline" if arm is baseline else judged.verdict,
        same_answer=all(same) if same else None,
        within=arm.within,
        rounds=len(own),
        rounds_paired=len(pairs),
        prompt_ratio=prompt.value,
        prompt_interval=prompt.interval,
        lossy=sweep.is_lossy(arm),
        synthetic=bool(job and job.synthetic),
        warnings=list(dict.fromkeys(warning for result in own.values() for warning in result.warnings)),
        metric=sweep.metric,
        median=median,
        **sweep.fidelity.get(arm.name, {}),
    )


def _median(results: Iterable[Result], metric: str) -> float | None:
    values = [result.metrics[metric] for result in results if metric in result.metrics]
    return statistics.median(values) if values else None


def _ratio(pairs: list[tuple[Result, Result]], metric: str, auto: bool) -> Ratio:
    speed = JUDGED[metric].speed
    both = [
        (speed(a.metrics[metric]), speed(b.metrics[metric]))
        for a, b in pairs
        if metric in a.metrics and metric in b.metrics
    ]
    return paired_ratio([speeds for speeds in both if all(speeds)], auto)
