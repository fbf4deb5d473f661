"""MLflow: a parent run per sweep, and under it a run per process and an aggregate run per arm.

The sweep's folder is the record, and the store a copy that can catch up with it at any time.
"""

import contextlib
import json
import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from strata.errors import StrataError, first_line
from strata.runner.config.compose import Arm, flatten
from strata.runner.records import run_fields
from strata.runner.records.findings import ArmFindings, Findings, printable
from strata.runner.records.folder import Sweep
from strata.runner.records.results import Result

_log = logging.getLogger(__name__)

EXPERIMENT = "strata"
_STATUS = {"ok": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_PARENT_FILES = ("report.html", "summary.md", "comparison.json", "plots/*.svg")
_MAX_VALUE = 5000  # characters of a parameter or tag
_INCOMPLETE = "incomplete"  # a tag that a process's run has until all of it is in the store
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow would retry for minutes. The next upload makes up for a failure instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
_REST_AFTER_FAILURE = 10  # times as long as the failure took, so that a silent server costs a sweep a tenth at most

Run = Any  # mlflow.entities.Run, which is slow to import


class Tracker:
    """Only `check` raises. Later, a store that fails costs a warning and no result."""

    def __init__(self, runs: Path) -> None:
        self._runs, self._database = runs, runs / "mlflow.db"
        self._is_default = not os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self._database}"
        self._is_server = self._uri.startswith(("http:", "https:"))
        self.shown_uri = _without_password(self._uri)
        self.is_behind = False  # whether the last call left something out
        self._has_warned, self._rests_until = False, 0.0
        self._children: dict[str, Run] | None = None  # of the parent run, by id. None until it is open.
        self._whole: set[str] = set()  # ids of the runs that need nothing more

    def check(self, quickly: bool) -> None:
        """Fails now if the store will not take the results. A server may be back by then, so it gets a warning.

        Importing MLflow takes seconds, so `quickly` skips a server, and only tries to write to the default store.
        """
        try:
            if self._is_default and re.search(r"\?|%[0-9a-fA-F]{2}", str(self._database)):
                raise StrataError("A database's address cannot hold ? or an escape such as %20.")
            self._runs.mkdir(parents=True, exist_ok=True)
            if quickly and self._is_default:
                with contextlib.closing(sqlite3.connect(self._database, timeout=60)) as database:
                    database.execute("BEGIN IMMEDIATE")
            elif not self._is_server:
                _ = self._experiment
            elif not quickly:
                with self._tolerating_the_store():
                    _ = self._experiment
        except Exception as error:  # from the file system, SQLite, SQLAlchemy or MLflow itself
            raise StrataError(
                f"Cannot open the MLflow store {self.shown_uri}: {_without_password(first_line(error))} "
                "`runs` or MLFLOW_TRACKING_URI chooses another."
            ) from error

    def upload(self, folder: Path, sweep: Sweep, results: list[Result]) -> list[str | None]:
        """Gives the store the results that it lacks, and returns each one's run id. Sets `sweep.mlflow_run_id`."""
        ids = [result.mlflow_run_id for result in results]
        if time.monotonic() >= self._rests_until:
            self.is_behind = False
            with self._tolerating_the_store():
                self._upload(folder, sweep, results, ids)
        return ids

    def close(self, findings: Findings, status: str) -> list[str | None]:
        """As `upload`. Then adds the arms, the table and the report, and leaves no run RUNNING."""
        ids = [result.mlflow_run_id for result in findings.results]
        self.is_behind = False
        with self._tolerating_the_store():
            children = self._upload(findings.folder, findings.sweep, findings.results, ids)
            for id, run in children.items():
                if run.info.status == "RUNNING" and id not in ids:  # its result never reached the disk
                    self._client.set_terminated(id, "KILLED")
            with self._tolerating_the_store():
                self._describe(findings, children)
            self._client.set_terminated(findings.sweep.mlflow_run_id, _STATUS[status])
        return ids

    def _upload(self, folder: Path, sweep: Sweep, results: list[Result], ids: list[str | None]) -> dict[str, Run]:
        """Fills in `ids` as it goes. Returns the parent's children."""
        children = self._open(folder, sweep, results) if self._children is None else self._children
        arms = {arm.name: arm for arm in sweep.arms}
        for index, result in enumerate(results):
            if result.mlflow_run_id in self._whole:
                continue
            arm, id = arms[result.arm], result.mlflow_run_id
            # A kill may have come between the run's creation and the note of its id.
            identity = run_fields.name(arm, f"#{result.repeat}"), _ms(result.started)
            namesakes = (run for run in children.values() if (run.info.run_name, run.info.start_time) == identity)
            run = children.get(id or "") or next(namesakes, None) or self._find(id)
            if run is None:
                run = self._create_run(
                    *identity, run_fields.process_tags(folder, sweep, arm, result) | {_INCOMPLETE: True}
                )
                children[run.info.run_id] = run
            ids[index] = run.info.run_id
            is_unfinished = run.info.status == "RUNNING" or _INCOMPLETE in run.data.tags
            if is_unfinished and _is_active(run) and run.info.run_id not in self._whole:
                self._fill_process(run, folder, sweep, arm, result)
        self._children = None if self.is_behind else children
        return children

    def _open(self, folder: Path, sweep: Sweep, results: list[Result]) -> dict[str, Run]:
        """Finds or makes the parent run, and returns its children, the deleted ones too."""
        started = _ms(results[0].started if results else time.time())
        parent = self._find(sweep.mlflow_run_id)
        if not (parent and _is_active(parent)):
            twins = self._search(f"attributes.start_time = {started} and tags.kind = 'sweep'")
            parent = next((run for run in twins if _is_active(run) and run.data.tags["sweep"] == folder.name), None)
        if parent is None:
            run = self._create_run(f"sweep {folder.name}", started, run_fields.sweep_tags(folder, sweep))
            sweep.mlflow_run_id = run.info.run_id
            return {}
        sweep.mlflow_run_id = parent.info.run_id
        self._client.update_run(sweep.mlflow_run_id, status="RUNNING")
        return {run.info.run_id: run for run in self._search(f"tags.`mlflow.parentRunId` = '{sweep.mlflow_run_id}'")}

    def _fill_process(self, run: Run, folder: Path, sweep: Sweep, arm: Arm, result: Result) -> None:
        """Can be repeated: the store drops a point or a parameter that it has already."""
        id, ended = run.info.run_id, _ms(result.ended)
        points = [(key, value, 0) for key, value in run_fields.process_metrics(result).items()]
        points += [("decode_tok_s_over_time", speed, tokens) for tokens, speed in result.speed_over_time]
        is_whole = False
        with self._tolerating_the_store():  # a store may refuse one run's files, and take all else
            self._log(run, points, ended, {"arm": arm.name, "repeat": result.repeat, **run_fields.params(sweep, arm)})
            if any("text" in request for request in result.requests):
                answers = (f"[{r['name']}, seed {r['seed']}]\n{r['text']}\n" for r in result.requests)
                self._client.log_text(id, "\n".join(answers), "answers.txt")
            if result.log and (log := folder / result.log).is_file() and log.stat().st_size:
                self._client.log_artifact(id, str(log))
            if _INCOMPLETE in run.data.tags:
                self._client.delete_tag(id, _INCOMPLETE)
            is_whole = True
        self._client.set_terminated(id, _STATUS[result.status], ended)
        if is_whole:
            self._whole.add(id)

    def _describe(self, findings: Findings, children: dict[str, Run]) -> None:
        from strata.runner.summary import markdown_table  # rich would delay the first token

        parent, note = findings.sweep.mlflow_run_id, markdown_table(findings, gap="&emsp;")
        if not findings.sweep.is_one_process:
            # The UI lists the newest first.
            arms = [self._record_arm(findings, arm, children) for arm in reversed(findings.arms)][::-1]
            runs, experiments = (quote(json.dumps(ids, separators=(",", ":"))) for ids in (arms, [self._experiment]))
            note = f"[Compare the arms](#/compare-runs?runs={runs}&experiments={experiments})\n\n{note}"
        self._client.set_tag(parent, "mlflow.note.content", note[:_MAX_VALUE])
        for path in (path for pattern in _PARENT_FILES for path in sorted(findings.folder.glob(pattern))):
            self._client.log_artifact(parent, str(path), None if path.parent == findings.folder else path.parent.name)

    def _record_arm(self, findings: Findings, arm: ArmFindings, children: dict[str, Run]) -> str:
        """A resumed sweep brings the arm's run up to date."""
        now, tags = _ms(time.time()), run_fields.arm_tags(findings, arm)
        stored = (run for run in children.values() if _is_active(run) and run.data.tags.get("kind") == "arm")
        run = next((run for run in stored if run.data.tags["arm"] == _value(arm.name)), None)
        if run is None:
            run = self._create_run(run_fields.name(arm.arm, f"median{arm.marks}"), now, tags)
            children[run.info.run_id] = run
        status = "failed"
        try:
            points = [
                (key, value, 0)
                for key, value in run_fields.arm_metrics(arm).items()
                if run.data.metrics.get(key) != value
            ]
            self._log(run, points, now, {"arm": arm.name, **run_fields.params(findings.sweep, arm.arm)}, tags)
            status = "ok" if arm.finished else arm.results[-1].status if arm.results else "interrupted"
        finally:
            self._client.set_terminated(run.info.run_id, _STATUS[status])
        return str(run.info.run_id)

    def _log(
        self,
        run: Run,
        points: list[tuple[str, float, int]],
        timestamp: int,
        params: dict[str, Any],
        tags: dict[str, Any] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        texts = {run_fields.valid_key(key): _value(value) for key, value in flatten(params)}
        self._client.log_batch(
            run.info.run_id,
            metrics=[Metric(key, value, timestamp, step) for key, value, step in points],
            params=[Param(key, text) for key, text in texts.items() if key not in run.data.params],
            tags=[RunTag(key, text) for key, text in _texts(tags or {}).items() if run.data.tags.get(key) != text],
        )

    def _create_run(self, name: str, started_ms: int, tags: dict[str, Any]) -> Run:
        return self._client.create_run(self._experiment, started_ms, _texts(tags), name)

    def _find(self, id: str | None) -> Run | None:
        try:
            return self._client.get_run(id) if id else None
        except Exception as error:
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _search(self, condition: str) -> Iterator[Run]:
        experiments, token = [self._experiment], None
        from mlflow.entities import ViewType

        while True:
            page = self._client.search_runs(experiments, condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return

    @contextlib.contextmanager
    def _tolerating_the_store(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            self.is_behind, self._children = True, None
            self._rests_until = time.monotonic() + _REST_AFTER_FAILURE * (time.monotonic() - start)
            if not self._has_warned:
                _log.warning(
                    f"MLflow did not take a record: {self._reason(error)} "
                    "The results are in the sweep's folder, and resuming the sweep uploads them."
                )
            self._has_warned = True
        except BaseException:  # after Ctrl-C, the store may hold a run that is not listed here
            self._children = None
            raise

    def _reason(self, error: Exception) -> str:
        if self._is_server and re.search("Max retries exceeded|failed with timeout", str(error)):
            causes = re.findall(r"\[(?:Errno -?\d+|SSL: \w+)\] ([\w ]+)", str(error))
            return f"{self.shown_uri} does not answer" + (f" ({causes[-1].strip()})." if causes else ".")
        return _without_password(first_line(error))

    @cached_property
    def _client(self) -> Any:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from filelock import FileLock
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        if self._uri.startswith(("postgresql", "mysql", "mssql")):
            import sqlalchemy

            # MLflow would wait minutes for a database that is down, and has no setting for that.
            sqlalchemy.create_engine(self._uri, poolclass=sqlalchemy.NullPool).connect().close()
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


def _is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


def _without_password(text: str) -> str:
    return re.sub(r"://[^/]*@", "://", text)


def _value(value: Any) -> str:
    return printable(str(value))[:_MAX_VALUE]


def _texts(tags: dict[str, Any]) -> dict[str, str]:
    return {key: _value(value) for key, value in tags.items() if value is not None}
