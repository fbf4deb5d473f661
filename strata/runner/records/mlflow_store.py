"""Opens an MLflow store, and makes the calls to it that need care. MLflow is imported on first use."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from strata.errors import StrataError, first_line
from strata.paths import cached, replacing
from strata.runner.config.compose import flatten
from strata.runner.records.findings import printable
from strata.runner.records.run_fields import valid_key

EXPERIMENT = "strata"
_SQLITE = "sqlite:///"
_MAX_VALUE = 5000  # characters of a parameter or tag
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow would retry for minutes. The next upload makes up for a failure instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}

Run = Any  # mlflow.entities.Run, which is slow to import
Point = tuple[str, float, int]  # a metric's key, value and step


class MlflowStore:
    """The one at MLFLOW_TRACKING_URI, or else a database in `runs`."""

    def __init__(self, runs: Path) -> None:
        chosen = os.environ.get("MLFLOW_TRACKING_URI")
        self._runs, self._is_default = runs, not chosen
        self._uri = chosen or f"{_SQLITE}{runs / 'mlflow.db'}"
        self.is_server = self._uri.startswith(("http:", "https:"))
        self._database = None  # if it is a file that needs no more than its path
        if self._uri.startswith(_SQLITE) and not re.search(r"\?|%[0-9a-fA-F]{2}|:memory:$", self._uri):
            self._database = Path(self._uri.removeprefix(_SQLITE)).absolute()
            self._uri = f"{_SQLITE}{self._database}"
        self.shown_uri = _without_password(self._uri)

    @property
    def viewer(self) -> str:
        """The address or the command that shows it."""
        if self.is_server:
            return self.shown_uri
        return f"MLFLOW_DISABLE_TELEMETRY=true mlflow ui --backend-store-uri {shlex.quote(self.shown_uri)}"

    def check(self, quickly: bool) -> None:
        """Asks no server. Importing MLflow takes seconds, so `quickly` only tries to write to the default store."""
        try:
            if self._is_default and not self._database:
                raise StrataError("A database's address cannot hold ? or an escape such as %20.")
            self._runs.mkdir(parents=True, exist_ok=True)
            if quickly and self._is_default and self._database:
                if _has_schema(self._database):
                    _execute(self._database, "BEGIN IMMEDIATE")
            elif not self.is_server:
                _ = self.experiment
        except Exception as error:  # from the file system, SQLite, SQLAlchemy or MLflow itself
            raise StrataError(
                f"Cannot open the MLflow store {self.shown_uri}: {self.reason(error)} "
                "`runs` or MLFLOW_TRACKING_URI chooses another."
            ) from error

    def reason(self, error: Exception) -> str:
        if self.is_server and re.search("Max retries exceeded|failed with timeout", str(error)):
            causes = re.findall(r"\[(?:Errno -?\d+|SSL: \w+)\] ([\w ]+)", str(error))
            return f"{self.shown_uri} does not answer" + (f" ({causes[-1].strip()})." if causes else ".")
        return _without_password(first_line(error))

    @cached_property
    def client(self) -> Any:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from filelock import FileLock
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        logging.getLogger("mlflow.store.db").setLevel(logging.CRITICAL)  # it logs a traceback for what it then raises
        if self._uri.startswith(("postgresql", "mysql", "mssql")):
            import sqlalchemy

            # MLflow would wait minutes for a database that is down, and has no setting for that.
            sqlalchemy.create_engine(self._uri, poolclass=sqlalchemy.NullPool).connect().close()
        if not self._database:
            with FileLock(self._runs / "mlflow.db.lock"):  # the first to come creates the schema
                return MlflowClient(self._uri)
        if not _has_schema(self._database):
            with FileLock(f"{self._database}.lock"):
                if not _has_schema(self._database):
                    _create_database(self._database.resolve(), self._runs / "artifacts" / "0")
        return MlflowClient(self._uri)

    @cached_property
    def experiment(self) -> str:
        from_store = self.client.get_experiment_by_name
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if not from_store(name):
            artifacts = (self._runs / "artifacts").as_uri() if self._uri.startswith("sqlite:") else None
            try:
                # The kind tells the UI that this experiment has runs, and no traces.
                self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
            except Exception:
                if not from_store(name):  # unless another runner has just made it
                    raise
        experiment = from_store(name)
        if experiment.lifecycle_stage != "active":
            raise StrataError(f"Its experiment {name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
        return str(experiment.experiment_id)

    def create_run(self, name: str, started_ms: int, tags: dict[str, Any]) -> Run:
        return self.client.create_run(self.experiment, started_ms, _texts(tags), name)

    def find(self, id: str | None) -> Run | None:
        try:
            return self.client.get_run(id) if id else None
        except Exception as error:
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def search(self, condition: str) -> Iterator[Run]:
        """The deleted runs too."""
        experiments, token = [self.experiment], None
        from mlflow.entities import ViewType

        while True:
            page = self.client.search_runs(experiments, condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def log(self, run: Run, points: list[Point], timestamp: int, params: dict[str, Any], tags: dict[str, Any]) -> None:
        """Can be repeated: a point, a parameter or a tag that the run has already is dropped."""
        from mlflow.entities import Metric, Param, RunTag

        texts = {valid_key(key): stored_text(value) for key, value in flatten(params)}
        self.client.log_batch(
            run.info.run_id,
            metrics=[Metric(key, value, timestamp, step) for key, value, step in points],
            params=[Param(key, text) for key, text in texts.items() if key not in run.data.params],
            tags=[RunTag(key, text) for key, text in _texts(tags).items() if run.data.tags.get(key) != text],
        )


def is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def stored_text(value: Any) -> str:
    return printable(str(value))[:_MAX_VALUE]


def _has_schema(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def _create_database(path: Path, default_artifacts: Path) -> None:
    """From a cached one. MLflow makes a schema in place, over seconds, and cannot go on if that was cut short."""
    import mlflow

    def build(empty: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            mlflow.MlflowClient(f"{_SQLITE}{scratch}/empty.db")
            shutil.copyfile(f"{scratch}/empty.db", empty)

    with replacing(path) as partial:
        shutil.copyfile(cached(f"mlflow/empty-{mlflow.__version__}.db", build), partial)
        _execute(partial, "UPDATE experiments SET artifact_location = ?", default_artifacts.as_uri())


def _execute(database: Path, statement: str, *values: str) -> None:
    with contextlib.closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
        connection.execute(statement, values)


def _without_password(text: str) -> str:
    return re.sub(r"://[^/]*@", "://", text)


def _texts(tags: dict[str, Any]) -> dict[str, str]:
    return {key: stored_text(value) for key, value in tags.items() if value is not None}
