"""Runs a sweep: rounds of fresh processes, each recorded as it ends."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from strata.engine.machine import Machine
from strata.errors import StrataError, first_line
from strata.runner.compose import Arm, SweepRequest, flatten
from strata.runner.folder import Sweep, SweepFolder
from strata.runner.job import Job
from strata.runner.prepare import prepare, rehost
from strata.runner.process import LOG, run_process
from strata.runner.results import Result
from strata.runner.schema import Config
from strata.runner.tracking import Tracker

_log = logging.getLogger(__name__)
_RESUME_ALONE = "Give resume= alone to go on with it."


def run_sweep(request: SweepRequest) -> bool:
    """True if every arm has a finished process in every round."""
    folder = SweepFolder.reopen(request.resume) if request.resume else None
    sweep = _resumed(request, folder.load()) if folder else Sweep(request.overrides, request.rounds, request.arms, {})
    machine = Machine()
    prepared = prepare([arm for arm in sweep.arms if arm.name not in sweep.jobs], machine)
    sweep.jobs = {name: rehost(job, machine) for name, job in sweep.jobs.items()}
    sweep.jobs |= {name: job for name, job in prepared.items() if isinstance(job, Job)}
    refusals = {name: str(error) for name, error in prepared.items() if isinstance(error, StrataError)}
    if not sweep.jobs:
        raise StrataError("\n".join(dict.fromkeys(refusals.values())))

    tracker = Tracker(folder.path.parent if folder else request.runs)
    tracker.check(quickly=len(sweep.arms) * sweep.rounds == 1)
    folder = folder or SweepFolder.create(request.runs)
    for warning in (warning for job in sweep.jobs.values() for warning in job.warnings):
        _log.warning(warning)
    folder.save(sweep)
    return _Runner(sweep, refusals, folder, tracker).run()


def schedule(arms: list[Arm], rounds: int) -> list[tuple[Arm, int]]:
    """A round runs every arm once. Every other round goes backwards, so that steady drift favours none."""
    return [(arm, repeat) for repeat in range(rounds) for arm in (arms[::-1] if repeat % 2 else arms)]


def _resumed(request: SweepRequest, stored: Sweep) -> Sweep:
    if request.resume and request.runs not in (request.resume.parent, Path(Config.runs).absolute()):
        _log.warning(f"runs has no effect: a resumed sweep stays in {request.resume.parent}.")
    if request.names_arms:
        names, asked = [arm.name for arm in stored.arms], [arm.name for arm in request.arms]
        if names != asked:
            raise StrataError(f"{request.resume} has the arms {names}, not {asked}. {_RESUME_ALONE}")
        for old, new in zip(stored.arms, request.arms, strict=True):
            now = dict(flatten(new.config))
            for key, value in flatten(old.config):
                if now.get(key) != value:
                    raise StrataError(f"{request.resume} ran with {key}={value}, not {now.get(key)}. {_RESUME_ALONE}")
    return replace(stored, rounds=request.repeats or stored.rounds)


class _Runner:
    def __init__(self, sweep: Sweep, refusals: dict[str, str], folder: SweepFolder, tracker: Tracker) -> None:
        self._sweep, self._refusals, self._folder, self._tracker = sweep, refusals, folder, tracker
        self._schedule = schedule(sweep.arms, sweep.rounds)
        self._started = time.time()
        self._parent_is_open = False

    def run(self) -> bool:
        status = "failed"
        try:
            for arm, repeat in self._lacking():
                self._run_one(arm, repeat)
            status = "failed" if self._lacking() else "ok"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            self._close(status)
        return status == "ok"

    def _lacking(self) -> list[tuple[Arm, int]]:
        finished = {(result.arm, result.repeat) for result in self._folder.results if result.status == "ok"}
        return [(arm, repeat) for arm, repeat in self._schedule if (arm.name, repeat) not in finished]

    def _run_one(self, arm: Arm, repeat: int) -> None:
        alone, log = len(self._schedule) == 1, None
        if job := self._sweep.jobs.get(arm.name):
            place = self._folder.next_process_folder()
            if job.synthetic:
                _log.info("The model is synthetic: it has Flash-Next's routing statistics, and its text means nothing.")
            if alone:
                _log.info(f"Running {Path(job.model_path).name} on {job.settings.device}.\n")
            result, log = run_process(arm, job, repeat, place, show_text=alone), place / LOG
        else:
            now, synthetic = time.time(), arm.config["pack"].get("size") is not None
            result = Result(
                arm.name, repeat, None, error=self._refusals[arm.name], synthetic=synthetic, started=now, ended=now
            )
        self._announce(arm, result)
        try:
            with _tolerating_the_store():
                self._open_parent()
                run = self._tracker.record(self._sweep, self._folder.path.name, arm, result, log)
                result = replace(result, mlflow_run_id=run)
        finally:
            self._folder.add(result)
        if result.status == "interrupted":
            raise KeyboardInterrupt

    def _announce(self, arm: Arm, result: Result) -> None:
        for warning in result.warnings:
            _log.warning(warning)
        if result.status == "failed":
            _log.error(f"{arm.name}: {result.error}" if len(self._sweep.arms) > 1 else result.error)
        if len(self._schedule) > 1:
            speed = result.metrics.get("decode_tok_s")
            number = self._schedule.index((arm, result.repeat)) + 1
            figure = f"{speed:.1f} tok/s" if speed else result.status
            _log.info(f"[{number}/{len(self._schedule)}] {arm.name} #{result.repeat}: {figure}{result.label}")

    def _close(self, status: str) -> None:
        from strata.runner.summary import markdown_summary, print_summary  # rich would delay the first token

        arms, results, path = [arm.name for arm in self._sweep.arms], self._folder.results, self._folder.path
        with _tolerating_the_store():
            self._open_parent()
            self._tracker.close_sweep(self._sweep, status, markdown_summary(arms, results))
        print_summary(arms, results)
        print(f"Results: {path / 'results.jsonl'}")
        print(f"MLflow:  mlflow ui --backend-store-uri {shlex.quote(self._tracker.shown_uri)}")
        if status != "ok":
            print(f"Resume:  strata-run {shlex.quote(f'resume={path}')}")

    def _open_parent(self) -> None:
        if not self._parent_is_open:
            self._sweep.mlflow_run_id = self._tracker.open_sweep(self._sweep, self._folder.path, self._started)
            self._folder.save(self._sweep)
            self._parent_is_open = True


@contextmanager
def _tolerating_the_store() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a store that fails in mid-sweep must cost no result
        _log.warning(f"MLflow did not take a record: {first_line(error)} The results are in the sweep's folder.")
