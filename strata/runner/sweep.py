"""Runs a sweep: untimed passes, then rounds of fresh processes, each on disk as it ends, then the comparison."""

import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from strata.errors import StrataError
from strata.runner.arm.tracing import publish_profiles
from strata.runner.cluster.inbox import Inbox
from strata.runner.config.compose import SweepRequest, flatten
from strata.runner.config.options import read_options
from strata.runner.config.sweep_keys import SweepKeys
from strata.runner.method.confounds import confounds
from strata.runner.method.lock import machine_to_ourselves
from strata.runner.method.ratio import FIRST_ROUNDS, more_rounds
from strata.runner.process import Limits
from strata.runner.progress import Progress
from strata.runner.records.comparison import compare, finished, write_comparison
from strata.runner.records.findings import Findings
from strata.runner.records.folder import Sweep, SweepFolder
from strata.runner.records.results import Result
from strata.runner.records.tracking import Tracker
from strata.runner.rounds import Round, run_round, settled
from strata.runner.untimed.passes import with_untimed_passes
from strata.terminal import holding_interrupts

_log = logging.getLogger(__name__)
_RESUME_ALONE = "Give resume= alone to go on with it."
_ROUNDS_OF_A_SWEEP = 4


@dataclass(frozen=True)
class Outcome:
    is_complete: bool  # whether every process has finished
    findings: Findings


def run_sweep(request: SweepRequest, quiet: bool = False) -> Outcome:
    """`quiet` leaves out the closing tables."""
    with ExitStack() as resources:
        folder = resources.enter_context(closing(SweepFolder.reopen(request.resume))) if request.resume else None
        sweep = _with_keys(_resumed(request, folder.load()) if folder else _new(request), request)
        if request.launcher:
            for arm in request.arms * (not folder):
                read_options(arm.config)  # a typo should not wait in a cluster's queue
        else:
            if any(arm.is_timed for arm in sweep.arms):  # from now on: another's load would distort automatic budgets
                resources.enter_context(machine_to_ourselves())
            sweep = _runnable(settled(sweep))
        tracker = Tracker(folder.path.parent if folder else request.runs)
        tracker.check(quickly=sweep.is_one_process)
        folder = folder or resources.enter_context(closing(SweepFolder.create(request.runs)))
        runner, status = _Runner(sweep, folder, tracker), "failed"
        try:
            with ExitStack() as connection:
                status = runner.run(_hosts(request, folder.path, connection))
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            with holding_interrupts():
                findings = runner.close(status)
                if not quiet:
                    _show(findings, status, tracker, request)
                publish_profiles(folder.path)
    return Outcome(status == "ok", findings)


def _new(request: SweepRequest) -> Sweep:
    is_noisy = request.multirun and any(arm.is_timed for arm in request.arms)
    return Sweep(request.overrides, _ROUNDS_OF_A_SWEEP if is_noisy else 1, request.arms, {})


def _resumed(request: SweepRequest, stored: Sweep) -> Sweep:
    if request.resume and request.runs not in (request.resume.parent, Path(SweepKeys.runs).absolute()):
        _log.warning(f"runs has no effect: a resumed sweep stays in {request.resume.parent}.")
    if request.names_arms:
        names, asked = [arm.name for arm in stored.arms], [arm.name for arm in request.arms]
        if names != asked:
            raise StrataError(f"{request.resume} has the arms {names}, not {asked}. {_RESUME_ALONE}")
        for old, new in zip(stored.arms, request.arms, strict=True):
            now = dict(flatten(new.config))
            for key, value in flatten(old.config):
                if str(now.get(key)) != str(value):
                    raise StrataError(f"{request.resume} ran with {key}={value}, not {now.get(key)}. {_RESUME_ALONE}")
        stored.arms = [replace(old, within=new.within) for old, new in zip(stored.arms, request.arms, strict=True)]
    return stored


def _with_keys(sweep: Sweep, request: SweepRequest) -> Sweep:
    """What the request does not name stays as it is."""
    given = dict(request.sweep_keys)
    compare = {key.removeprefix("compare."): value for key, value in given.items() if key.startswith("compare.")}
    sweep = replace(sweep, timeout=given.get("timeout", sweep.timeout), compare=replace(sweep.compare, **compare))
    if given.get("repeats") == "auto":
        sweep = replace(sweep, auto=True, rounds=max(FIRST_ROUNDS, sweep.rounds if request.resume else 0))
    elif given.get("repeats"):
        sweep = replace(sweep, auto=False, rounds=int(given["repeats"]))
    if sweep.auto and all(sweep.baseline_of(arm) is arm for arm in sweep.arms):
        raise StrataError("repeats=auto needs two arms to compare. Give a number of rounds.")
    for key in sorted(compare.keys() & {"width", "minutes"}) * (not sweep.auto):
        _log.warning(f"compare.{key} has no effect without repeats=auto.")
    return sweep


def _runnable(sweep: Sweep) -> Sweep:
    if not sweep.jobs:
        raise StrataError("\n".join(dict.fromkeys(sweep.refusals.values())))
    return sweep


def _show(findings: Findings, status: str, tracker: Tracker, request: SweepRequest) -> None:
    from strata.runner.summary import show_summary  # rich would delay the first token

    show_summary(findings)
    path, uri = findings.folder, tracker.shown_uri
    print(f"Results: {path / 'results.jsonl'}")
    if not findings.sweep.is_one_process:
        print(f"Report:  {path / 'report.html'}")
    print(f"MLflow:  {uri if uri.startswith('http') else f'mlflow ui --backend-store-uri {shlex.quote(uri)}'}")
    if status != "ok" or tracker.is_behind:
        launcher = request.launcher.overrides if request.launcher and status != "ok" else []
        command = ["strata-run", f"resume={path}", *launcher]
        print(f"{'Upload' if status == 'ok' else 'Resume'}:  {shlex.join(command)}")


class _Hosts(Protocol):
    def plan(self, sweep: Sweep) -> Sweep:
        """The sweep with all that its rounds need."""

    def run(self, sweep: Sweep, rounds: list[Round], take: Callable[[Result], None]) -> None:
        """Calls `take` with each result, at least once."""


class _ThisMachine:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def plan(self, sweep: Sweep) -> Sweep:
        return with_untimed_passes(sweep, self._folder, Limits(sweep.timeout_s))

    def run(self, sweep: Sweep, rounds: list[Round], take: Callable[[Result], None]) -> None:
        for due in rounds:
            for result in run_round(sweep, due, self._folder, Limits(sweep.timeout_s)):
                take(result)


def _hosts(request: SweepRequest, folder: Path, connection: ExitStack) -> _Hosts:
    if not request.launcher:
        return _ThisMachine(folder)
    from strata.runner.cluster.launcher import Cluster

    return Cluster(request.launcher, folder, connection)


class _Runner:
    def __init__(self, sweep: Sweep, folder: SweepFolder, tracker: Tracker) -> None:
        self._sweep, self._folder, self._tracker = sweep, folder, tracker
        folder.save(sweep)
        left_behind = Inbox(folder.path)  # by the hosts of a parent that was killed
        left_behind.close()
        left_behind.collect(self._keep)
        self._progress = Progress(sweep, folder.results)

    def run(self, hosts: _Hosts) -> str:
        sweep = self._sweep = _runnable(hosts.plan(self._sweep))
        self._folder.save(sweep)
        for job in sweep.jobs.values():
            for warning in job.warnings:
                _log.warning(warning)
            if job.synthetic:
                _log.info("The model is synthetic: it has Flash-Next's routing statistics, and its text means nothing.")
        first = 0
        while first < sweep.rounds:
            due = self._lacking(first)
            # A launcher gets all rounds at once, to spread them. Here, MLflow catches up after each.
            for rounds in [[each] for each in due] if isinstance(hosts, _ThisMachine) else [due] * bool(due):
                hosts.run(sweep, rounds, self._take)
                if not sweep.is_one_process:
                    self._note(self._tracker.upload(self._folder.path, sweep, self._folder.results))
            first, sweep.rounds = sweep.rounds, sweep.rounds + (self._more_rounds() if sweep.auto else 0)
            self._folder.save(sweep)
        return "failed" if self._lacking(0) or sweep.failed_passes else "ok"

    def close(self, status: str) -> Findings:
        sweep, path, results = self._sweep, self._folder.path, self._folder.results
        findings = Findings(path, sweep, results, compare(sweep, results), self._warnings())
        try:
            if not sweep.is_one_process:
                from strata.runner.report import write_report  # matplotlib is slow to import

                write_comparison(path / "comparison.json", findings.comparisons)
                write_report(findings)
        finally:
            self._note(self._tracker.close(findings, status))
        return replace(findings, results=self._folder.results)

    def _lacking(self, first: int) -> list[Round]:
        """The rounds from `first` on that not every arm has finished on one host."""
        results = {arm.name: finished(self._folder.results, arm.name) for arm in self._sweep.arms}
        rounds = (
            Round(repeat, {arm: own[repeat].host.get("name") for arm, own in results.items() if repeat in own})
            for repeat in range(first, self._sweep.rounds)
        )
        return [each for each in rounds if len(each.done) < len(results) or len(set(each.done.values())) > 1]

    def _more_rounds(self) -> int:
        sweep, spent_s = self._sweep, max(_time_at_work(self._folder.results), 1e-3)
        affordable = sweep.rounds * (60 * sweep.compare.minutes / spent_s - 1)
        return more_rounds(sweep.rounds, self._intervals(), sweep.compare.width, affordable)

    def _intervals(self) -> list[tuple[float, float]]:
        comparisons = compare(self._sweep, self._folder.results)
        return [each.interval for each in comparisons if each.interval and each.verdict != "baseline"]

    def _warnings(self) -> list[str]:
        sweep = self._sweep
        warnings = sweep.warnings + confounds(sweep, self._folder.results)
        if sweep.auto and any(high / low - 1 > sweep.compare.width for low, high in self._intervals()):
            warnings.append(
                f"repeats=auto ended before the intervals reached compare.width={sweep.compare.width:g}. "
                "Resume with more compare.minutes to narrow them."
            )
        return warnings

    def _take(self, result: Result) -> None:
        if self._keep(result):
            self._progress.show(self._sweep, result)

    def _keep(self, result: Result) -> bool:
        """False if it is on disk already."""
        identity = result.arm, result.repeat, result.started
        if any((other.arm, other.repeat, other.started) == identity for other in self._folder.results):
            return False
        with holding_interrupts():
            self._folder.add(result)
        return True

    def _note(self, run_ids: list[str | None]) -> None:
        self._folder.save(self._sweep)
        self._folder.set_run_ids(run_ids)


def _time_at_work(results: list[Result]) -> float:
    """The seconds during which some process ran, on any host."""
    total = end = 0.0
    for result in sorted(results, key=lambda result: result.started):
        total += max(0.0, result.ended - max(result.started, end))
        end = max(end, result.ended)
    return total
