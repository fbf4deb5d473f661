"""Builds the command that shows a store. It imports nothing slow, because `--help` prints it."""

from strata.platform import shell

# By default MLflow starts four workers and a job runner, which take gigabytes from a machine that is short of RAM.
_ENVIRONMENT = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def ui_command(uri: str) -> str:
    command = f"{shell.program('mlflow')} ui --backend-store-uri {shell.quote(uri)} --workers 1"
    return shell.with_variables(_ENVIRONMENT, command)
