"""Presents a sweep's findings as tables and sentences of plain text, for the terminal, Markdown and HTML alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from strata.config.judging import JUDGED
from strata.runner.arm.job import Job
from strata.runner.host_lines import host_lines
from strata.runner.records.findings import ArmFindings, Findings, one_line
from strata.runner.records.results import Result
from strata.runner.records.settling import public_folder, settling_command

VERDICTS = ("verdict", "prompt verdict")
WORDS = ("request", *VERDICTS, "answers")  # These columns hold no figures.
ABSENT = "-"
_LONG_PROMPT = 512  # From so many tokens on, a prompt's speed is compared beside decode's.

Columns = dict[str, Callable[[ArmFindings], str]]


@dataclass(frozen=True)
class Row:
    arm: ArmFindings
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """The first column, the arm, is in neither `headers` nor `cells`."""

    headers: list[str]
    rows: list[Row]


def figure(value: float | None, style: str = ",.1f", unit: str = "") -> str:
    return ABSENT if value is None else f"{value:{style}}{unit}"


def metric_figure(name: str, value: float | None) -> str:
    return figure(value, {"workload_s": ",.2f", "reused_share": ".1%"}.get(name, ",.1f"))


def _metric(name: str) -> Callable[[ArmFindings], str]:
    return lambda arm: metric_figure(name, arm.metrics.get(name))


def _interval(arm: ArmFindings, interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.3f}–{interval[1]:.3f}" if interval and not arm.is_baseline else ABSENT


def _answers(arm: ArmFindings) -> str:
    if not arm.finished or arm.is_baseline or arm.is_replay:
        return ABSENT
    if arm.job and arm.job.forced:
        return ABSENT if arm.job.is_foreign else "forced"
    if arm.comparison.same_answer is None:
        return "other arithmetic" if arm.comparison.rounds_paired and not arm.is_beside_a_server else ABSENT
    return "same" if arm.comparison.same_answer else "differ"


def _over_optimum(arm: ArmFindings) -> str:
    reads, fewest = arm.metrics.get("file_reads_per_token"), arm.metrics.get("optimal_reads_per_token")
    return figure(reads / fewest if reads is not None and fewest else None, ".2f", "x")


_DECODE: Columns = {
    "runs": lambda arm: str(len(arm.finished)),
    "decode tok/s": _metric("decode_tok_s"),
    "estimated tok/s": _metric("estimated_tok_s"),
}
_COSTS: Columns = {
    "prompt tok/s": _metric("prompt_tok_s"),
    "file reads/token": _metric("file_reads_per_token"),
    "fewest possible": _metric("optimal_reads_per_token"),
    "reads/fewest": _over_optimum,
}
_REQUEST_METRICS = {
    "decode tok/s": "decode_tok_s",
    "estimated tok/s": "estimated_tok_s",
    "first token ms": "first_token_ms",
    "file reads/token": "file_reads_per_token",
}
_OF_TURNS = ("first_token_ms", "reused_share", "workload_s")
_OF_STREAMS = ("total_tok_s", "first_token_ms", "first_token_ms_p99")
_VERDICT: Columns = {
    "ratio": lambda arm: figure(arm.comparison.ratio, ".3f", "x"),
    "95% interval": lambda arm: _interval(arm, arm.comparison.interval),
    "verdict": lambda arm: arm.verdict or ABSENT,
}
_PROMPT_VERDICT: Columns = {
    "prompt ratio": lambda arm: figure(arm.comparison.prompt_ratio, ".3f", "x"),
    "prompt interval": lambda arm: _interval(arm, arm.comparison.prompt_interval),
    "prompt verdict": lambda arm: arm.prompt_verdict or ABSENT,
}
_FIDELITY: Columns = {
    "answers": _answers,
    "KL": lambda arm: figure(arm.comparison.kl_divergence, ".3g"),
    "top-1": lambda arm: figure(arm.comparison.top1_agreement, ".1%"),
}


def speeds(findings: Findings) -> Table:
    return _by_arm(findings, _DECODE | _judged(findings) | _COSTS)


def verdicts(findings: Findings) -> Table:
    return _by_arm(findings, _compared(findings))


def overview(findings: Findings) -> Table:
    return _by_arm(findings, _DECODE | _judged(findings) | _compared(findings) | _COSTS)


def prompt_speeds(findings: Findings) -> Table:
    columns: Columns = {
        "prompt tok/s": _metric("prompt_tok_s"),
        "ratio": _PROMPT_VERDICT["prompt ratio"],
        "95% interval": _PROMPT_VERDICT["prompt interval"],
        "first token ms": _metric("first_token_ms"),
    }
    return _by_arm(findings, columns)


def by_request(findings: Findings) -> Table:
    requests = [(arm, name, medians) for arm in findings.arms for name, medians in arm.request_metrics.items()]
    wanted = _REQUEST_METRICS | {JUDGED[key].label: key for key in _OF_TURNS if findings.sweep.has_turns}
    kept = {header: key for header, key in wanted.items() if any(key in medians for *_, medians in requests)}
    rows = [
        Row(arm, [one_line(name), *(metric_figure(key, medians.get(key)) for key in kept.values())])
        for arm, name, medians in requests
    ]
    return Table(["request", *kept], rows)


def notes(findings: Findings) -> list[str]:
    """Returns the sentences that say how to read the overview."""
    compared = [arm.comparison for arm in findings.arms if not (arm.is_baseline or arm.is_replay)]
    settling = settling_command(findings, public_folder(findings))
    sentences = {
        "Speeds are medians over fresh processes.": not all(arm.is_replay for arm in findings.arms),
        "Decode tok/s is each stream's, and total tok/s that of all together, with the time of their prompts.": (
            findings.sweep.has_streams
        ),
        "Ratios are paired within rounds, and unclear if the 95% interval includes 1.": compared,
        f"The verdict is on {findings.sweep.metric}, and a ratio above 1 is better.": compared
        and findings.sweep.metric != "decode_tok_s",
        "Each arm is compared with the baseline of its own group.": compared and len(findings.groups) > 1,
        "An interval needs two rounds.": any(each.rounds_paired == 1 for each in compared),
        f"To settle what is unclear, run `{settling}`.": settling,
        "KL (in nats per token) and top-1 agreement are on the same tokens, against the baseline or, if that is lossy "
        "too, the first arm that is not.": any(each.kl_divergence is not None for each in findings.comparisons),
        "Replay: reads are counted on a recorded routing trace, and speed is estimated, not measured.": any(
            arm.is_replay for arm in findings.arms
        ),
        "Synthetic: the model has random weights and scripted routing, so its text means nothing.": any(
            each.synthetic for each in findings.comparisons
        ),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def failure(results: list[Result]) -> str:
    """Describes one arm's unfinished rounds, with the latest reason."""
    rounds = ", ".join(str(result.repeat) for result in results)
    return one_line(f"{results[-1].arm}, round {rounds}: {results[-1].error}")


def decisions(findings: Findings) -> list[tuple[str, str, list[ArmFindings]]]:
    """Returns each decision's subject and text, and the arms that made it, unless all that finished agree."""
    arms = [arm for arm in findings.arms if arm.finished]
    found = []
    for key in dict.fromkeys(key for arm in arms for key in arm.decisions):
        for text in dict.fromkeys(arm.decisions[key] for arm in arms if key in arm.decisions):
            deciders = [arm for arm in arms if arm.decisions.get(key) == text]
            found.append((key, text, deciders if len(deciders) < len(arms) else []))
    return found


def setup(findings: Findings) -> list[tuple[str, str]]:
    """Says what was measured, on what, and with which code. Each different value gets a line."""
    jobs = findings.sweep.jobs.values()
    hosts = [result.host for result in findings.results if result.host] or [job.host for job in jobs]
    lines: dict[str, Iterable[str]] = {
        "Model": (
            Path(job.plan.model_path).name + " (synthetic)" * job.synthetic for job in jobs if job.plan.model_path
        ),
        "Trace": (Path(job.trace_path).name + " (synthetic)" * job.synthetic for job in jobs if job.trace_path),
        "Workload": (_workload(job) for job in jobs if job.prompts),
        "Ran on": (f"{job.plan.device}, {_count(job.plan.threads, 'thread')}" for job in jobs if not job.server),
    }
    of_jobs = [(label, text) for label, texts in lines.items() for text in dict.fromkeys(texts)]
    return [(label, one_line(text)) for label, text in [*of_jobs, *host_lines(hosts)]]


def _judged(findings: Findings) -> Columns:
    sweep = findings.sweep
    metrics = [*_OF_STREAMS * sweep.has_streams, *_OF_TURNS * sweep.has_turns, sweep.metric]
    return {JUDGED[metric].label: _metric(metric) for metric in metrics}


def _compared(findings: Findings) -> Columns:
    if len(findings.arms) == 1:
        return {}
    jobs = findings.sweep.jobs.values()
    of_prompts = any(job.is_prompt_only or len(ids) >= _LONG_PROMPT for job in jobs for ids in job.prompts.values())
    label = JUDGED[findings.sweep.metric].label
    verdict = {
        f"ratio on {label}" if header == "ratio" and findings.sweep.metric != "decode_tok_s" else header: cell
        for header, cell in _VERDICT.items()
    }
    return verdict | (_PROMPT_VERDICT if of_prompts else {}) | _FIDELITY


def _by_arm(findings: Findings, columns: Columns) -> Table:
    """Leaves out the columns that no arm has anything in."""
    kept = {header: cell for header, cell in columns.items() if any(cell(arm) != ABSENT for arm in findings.arms)}
    return Table(list(kept), [Row(arm, [cell(arm) for cell in kept.values()]) for arm in findings.arms])


def _workload(job: Job) -> str:
    most, sampling = "" if job.ignore_eos else "up to ", job.sampler.temperature
    if job.turns:
        work = f"{_count(len(job.turns), 'turn')}, {most}{_count(sum(map(job.tokens_of, job.turns)), 'token')} in all"
    else:
        work = f"{_count(len(job.prompts), 'prompt')} with {_count(len(job.seeds), 'seed')}, "
        work += f"{most}{_count(job.max_tokens, 'token')} each"
    work += f", {job.concurrency} at a time" * (job.concurrency > 1)
    return f"{work}, {f'temperature {sampling:g}' if sampling else 'greedy'}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
