"""MLflow: a parent run per sweep, and a child run per process."""

import contextlib
import logging
import os
import re
import sqlite3
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from strata.errors import StrataError, first_line
from strata.runner.compose import Arm, flatten
from strata.runner.folder import Sweep
from strata.runner.results import Result

EXPERIMENT = "strata"
_STATUS = {"ok": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_REQUEST_METRICS = ("decode_tok_s", "prompt_tok_s", "file_reads_per_token")
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#555555")  # by arm
_MAX_VALUE = 5000  # characters of a parameter or tag


class Tracker:
    def __init__(self, runs: Path) -> None:
        self._runs, self._database = runs, runs / "mlflow.db"
        self._is_default = not os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self._database}"
        self.shown_uri = re.sub(r"://[^/]*@", "://", self._uri)  # without a password

    def check(self, quickly: bool) -> None:
        """Fails now if the store will not take the results.

        Importing MLflow takes seconds, so `quickly` only makes sure that the default store can be written.
        """
        try:
            if self._is_default and re.search(r"\?|%[0-9a-fA-F]{2}", str(self._database)):
                raise StrataError("A database's address cannot hold ? or an escape such as %20.")
            self._runs.mkdir(parents=True, exist_ok=True)
            if quickly and self._is_default:
                with contextlib.closing(sqlite3.connect(self._database, timeout=60)) as database:
                    database.execute("BEGIN IMMEDIATE")
            else:
                _ = self._experiment
        except Exception as error:  # from the file system, SQLite, SQLAlchemy, HTTP or MLflow itself
            raise StrataError(
                f"Cannot open the MLflow store {self.shown_uri}: {first_line(error)} "
                "`runs` or MLFLOW_TRACKING_URI chooses another."
            ) from error

    def open_sweep(self, sweep: Sweep, folder: Path, started: float) -> str:
        """The parent run's id. A resumed sweep keeps its run, if this store has it."""
        if sweep.mlflow_run_id:
            with contextlib.suppress(Exception):
                self._client.update_run(sweep.mlflow_run_id, status="RUNNING")
                return sweep.mlflow_run_id
        host = next((job.host for job in sweep.jobs.values()), {})
        tags = {"sweep": folder.name, "folder": folder, "overrides": " ".join(sweep.overrides), **_host_tags(host)}
        tags["synthetic"] = any(job.synthetic for job in sweep.jobs.values())
        return self._create_run(f"sweep {folder.name}", started, tags)

    def close_sweep(self, sweep: Sweep, status: str, summary: str) -> None:
        self._client.set_tag(sweep.mlflow_run_id, "mlflow.note.content", summary[:_MAX_VALUE])
        self._client.set_terminated(sweep.mlflow_run_id, _STATUS[status])

    def record(self, sweep: Sweep, name: str, arm: Arm, result: Result, log: Path | None) -> str:
        client = self._client  # before any other import of MLflow
        from mlflow.entities import Metric, Param

        tags = {
            "mlflow.parentRunId": sweep.mlflow_run_id,
            "mlflow.runColor": _COLOURS[sweep.arms.index(arm) % len(_COLOURS)],
            "sweep": name,
            "answer_hash": result.answer_hash,
            "lossy": result.lossy,
            "synthetic": result.synthetic,
            "error": result.error,
            "warnings": "\n".join(result.warnings) or None,
            **_host_tags(result.host),
        }
        params = {"arm": arm.name, "repeat": result.repeat, **arm.config}
        if job := sweep.jobs.get(arm.name):
            params["resolved"] = asdict(job.settings) | {"vram": str(job.settings.vram), "ram": str(job.settings.ram)}
        points = [(key, value, 0) for key, value in (result.metrics | _request_metrics(result)).items()]
        points += [("decode_tok_s_over_time", speed, tokens) for tokens, speed in result.speed_over_time]

        ended = int(result.ended * 1000)
        run = self._create_run(_run_name(arm, result.repeat), result.started, tags)
        status = "failed"
        try:
            client.log_batch(
                run,
                metrics=[Metric(key, value, ended, step) for key, value, step in points],
                params=[Param(_key(key), str(value)[:_MAX_VALUE]) for key, value in flatten(params)],
            )
            if result.requests:
                answers = (f"[{r['name']}, seed {r['seed']}]\n{r['text']}\n" for r in result.requests)
                client.log_text(run, "\n".join(answers), "answers.txt")
            if log and log.stat().st_size:
                client.log_artifact(run, str(log))
            status = result.status
        finally:
            client.set_terminated(run, _STATUS[status], ended)
        return run

    def _create_run(self, name: str, started: float, tags: dict[str, Any]) -> str:
        tags = {key: str(value)[:_MAX_VALUE] for key, value in tags.items() if value is not None}
        run = self._client.create_run(self._experiment, int(started * 1000), tags, name[:250])
        return str(run.info.run_id)

    @cached_property
    def _client(self) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from filelock import FileLock
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        with FileLock(self._runs / "mlflow.db.lock"):  # the first to come creates the schema
            return MlflowClient(self._uri)

    @cached_property
    def _experiment(self) -> str:
        from_store = self._client.get_experiment_by_name
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if not from_store(name):
            artifacts = (self._runs / "artifacts").as_uri() if self._uri.startswith("sqlite:") else None
            try:
                # The kind tells the UI that this experiment has runs, and no traces.
                self._client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
            except Exception:
                if not from_store(name):  # unless another runner has just made it
                    raise
        experiment = from_store(name)
        if experiment.lifecycle_stage != "active":
            raise StrataError(f"Its experiment {name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
        return str(experiment.experiment_id)


def _run_name(arm: Arm, repeat: int) -> str:
    """The swept values come first, because the UI's table cuts a name off after about 16 characters."""
    values = ",".join(override.rpartition("=")[2].rpartition("/")[2] for override in arm.name.split(","))
    return f"{values} #{repeat}" + (f" {arm.name}" if values != arm.name else "")


def _host_tags(host: dict[str, Any]) -> dict[str, Any]:
    tags = {f"host.{key}": value for key, value in host.items()}
    return tags | {"mlflow.source.name": "strata-run", "mlflow.source.git.commit": host.get("git_commit")}


def _request_metrics(result: Result) -> dict[str, float]:
    several_seeds = len({request["seed"] for request in result.requests}) > 1
    metrics: dict[str, float] = {}
    for request in result.requests:
        label = _key(request["name"]).replace(".", "_") + (f"-{request['seed']}" if several_seeds else "")
        metrics |= {
            f"requests/{label}/{key}": value for key, value in request["metrics"].items() if key in _REQUEST_METRICS
        }
    return metrics


def _key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)[:180] or "_"
