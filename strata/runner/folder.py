"""A sweep's folder: what it is to run (sweep.json), its results, and a folder for each process."""

import contextlib
import fcntl
import itertools
import json
import os
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from strata.errors import StrataError
from strata.paths import replacing
from strata.runner.compose import Arm
from strata.runner.job import Job
from strata.runner.results import Result, append_result, recover_results

FORMAT = 1


@dataclass
class Sweep:
    overrides: list[str]
    rounds: int
    arms: list[Arm]
    jobs: dict[str, Job]  # by arm. Kept, so that a resumed sweep has the same budgets, threads and prompt ids.
    mlflow_run_id: str | None = None
    fidelity: dict[str, dict[str, Any]] = field(default_factory=dict)  # by lossy arm

    def baseline_of(self, arm: Arm) -> Arm:
        return next(other for other in self.arms if other.within == arm.within)

    def is_lossy(self, arm: Arm) -> bool:
        job, baseline = self.jobs.get(arm.name), self.jobs.get(self.baseline_of(arm).name)
        return bool(job and (job.lossy or (baseline and fingerprint(job) != fingerprint(baseline))))


def fingerprint(job: Job) -> str:
    """Of its model. Unlike the stamp, it is the same for a copy of the file."""
    return job.model_stamp.partition("-")[0]


class SweepFolder:
    """Locked for the life of this process, so that no two runners fill one sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StrataError(f"Another strata-run is working on {path}.") from error
        except OSError:
            pass  # some network file systems cannot lock a folder
        self.results = recover_results(path / "results.jsonl")

    @staticmethod
    def create(runs: Path) -> "SweepFolder":
        return SweepFolder(_new_folder(runs, f"{datetime.now():%Y-%m-%d_%H-%M-%S}"))

    @staticmethod
    def reopen(path: Path) -> "SweepFolder":
        if not (path / "sweep.json").is_file():
            raise StrataError(f"resume={path} is not a sweep's folder: it has no sweep.json.")
        return SweepFolder(path)

    def save(self, sweep: Sweep) -> None:
        with replacing(self.path / "sweep.json") as path:
            path.write_text(json.dumps({"format": FORMAT, **asdict(sweep)}))

    def load(self) -> Sweep:
        path = self.path / "sweep.json"
        try:
            fields = json.loads(path.read_text())
            if (found := fields.pop("format")) != FORMAT:
                raise StrataError(f"{path} has format {found}, and this strata reads format {FORMAT}. Upgrade strata.")
            fields["arms"] = [Arm(**arm) for arm in fields["arms"]]
            fields["jobs"] = {name: Job.from_json(job) for name, job in fields["jobs"].items()}
            return Sweep(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StrataError(f"{path} is damaged ({error}). Start a new sweep.") from error

    def add(self, result: Result) -> None:
        append_result(self.path / "results.jsonl", result)
        self.results.append(result)

    def next_process_folder(self) -> Path:
        return _new_folder(self.path / "processes", f"{len(self.results):03}")


def _new_folder(parent: Path, name: str) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            path = parent / (name if attempt == 1 else f"{name}_{attempt}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    except OSError as error:
        raise StrataError(f"Cannot write to {parent}: {error.strerror}. `runs` sets the output folder.") from error
    return path
