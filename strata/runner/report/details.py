"""Gathers the report's details: each arm's settings, conditions and metrics, each round, and the answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from strata.config.overrides import flatten
from strata.runner.records import run_fields
from strata.runner.records.findings import ArmFindings, Findings
from strata.runner.records.results import Result, arithmetics
from strata.runner.tables import ABSENT, metric_figure
from strata.runner.workload.fields import fields_of

_LOG_LINES, _LOG_BYTES = 20, 4000

Facts = dict[str, list[str]]  # Each key has a value for each arm.


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    givers: dict[str, list[int]]  # It has the rounds in which each arm gave it.


def settings(findings: Findings) -> Facts:
    """Returns each arm's config, with what the planner chose under `resolved`."""

    def of(arm: ArmFindings) -> dict[str, Any]:
        return dict(flatten(run_fields.params(findings.sweep, arm.arm) | {"environment": arm.arm.environment}))

    return _facts(findings, of)


def differing(facts: Facts) -> Facts:
    return {key: values for key, values in facts.items() if len(set(values)) > 1}


def conditions(findings: Findings) -> Facts:
    return _facts(findings, lambda arm: _over_rounds([result.conditions for result in arm.finished]))


def metrics(findings: Findings) -> Facts:
    return _facts(findings, lambda arm: {key: _number(value) for key, value in arm.metrics.items()})


def rounds(findings: Findings) -> Facts:
    """Returns each process's figure of the metric that is judged, and its place in its round."""
    hosts = {result.repeat: result.host["name"] for result in findings.results if "name" in result.host}
    table = {}
    for repeat in sorted({result.repeat for result in findings.results}):
        last = {result.arm: result for result in findings.results if result.repeat == repeat}
        order = sorted(last, key=lambda name: last[name].started)
        cells = {name: f"{_judged(findings, result)} ({order.index(name) + 1})" for name, result in last.items()}
        host = f" on {hosts[repeat]}" if len(set(hosts.values())) > 1 and repeat in hosts else ""
        table[f"round {repeat}{host}"] = [cells.get(arm.name, ABSENT) for arm in findings.arms]
    return table


def answers(findings: Findings) -> dict[tuple[str, int, int | None], list[Answer]]:
    """Returns each different answer once, by request, seed and, if the sweep mixes several, version of arithmetic."""
    results = [result for arm in findings.arms if not arm.is_replay for result in arm.finished]
    versions = arithmetics(results)
    found: dict[tuple[str, int, int | None], dict[object, Answer]] = {}
    for version in versions if len(versions) > 1 else [None]:
        for result in (each for each in results if version is None or each.arithmetic in (version, None)):
            for request in result.requests:
                ids, key = tuple(request["output_ids"]), (request["name"], request["seed"], version)
                tokens = len(ids) or int(request["metrics"].get("decode_tokens", 0)) + 1  # A server gives no ids.
                answer = found.setdefault(key, {}).setdefault(
                    ids or request["text"], Answer(request["text"], tokens, {})
                )
                answer.givers.setdefault(result.arm, []).append(result.repeat)
    return {key: list(each.values()) for key, each in found.items()}


def prompts(findings: Findings) -> dict[str, str]:
    """Returns the prompts that are part of the config. The text of a user's own file of prompts is not."""
    found = {}
    for arm in findings.arms:
        if arm.job and not (workload := arm.arm.config["workload"])["path"]:
            for name, fields in zip(arm.job.prompts, map(fields_of, workload["requests"]), strict=False):
                found[name] = fields.get("prompt") or fields.get("text") or ""
    return found


def log_tail(findings: Findings, result: Result) -> str:
    if not result.log or not (path := findings.folder / result.log).is_file():
        return ""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_LINES:])


def _facts(findings: Findings, of: Callable[[ArmFindings], dict[str, Any]]) -> Facts:
    each = [of(arm) for arm in findings.arms]
    keys = dict.fromkeys(key for facts in each for key in facts)
    return {key: [ABSENT if facts.get(key) is None else str(facts[key]) for facts in each] for key in keys}


def _over_rounds(records: list[dict[str, Any]]) -> dict[str, str]:
    """Returns the range of each key's numbers, or its different texts."""
    found = {}
    for key in dict.fromkeys(key for record in records for key in record):
        values = [record[key] for record in records if record.get(key) is not None]
        if values and all(type(value) in (int, float) for value in values):
            found[key] = " to ".join(dict.fromkeys(map(_number, (min(values), max(values)))))
        else:
            found[key] = " | ".join(dict.fromkeys(map(str, values)))
    return found


def _judged(findings: Findings, result: Result) -> str:
    metric = findings.sweep.metric
    return metric_figure(metric, result.metrics.get(metric)) if result.status == "ok" else result.status


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"
