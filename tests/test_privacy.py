"""Nothing is sent anywhere. test_hub.py has the downloads."""

import os
import subprocess
import sys
from pathlib import Path

from strata.runner.records.mlflow_store import MlflowStore
from tests.command import COMMAND, PYTHONPATH, Command, free_port


def attempts_of(command, folder):
    """With none of the test's own environment, since MLflow sends nothing where it finds the variables of a CI."""
    kept = {name: os.environ[name] for name in os.environ if name.startswith(("PATH", "HOME", "CC", "XDG_", "STRATA_"))}
    own = {"PYTHONPATH": f"{Path(__file__).with_name('offline')}:{PYTHONPATH}", "NETWORK_LOG": str(folder / "network")}
    done = subprocess.run(command, cwd=folder, env=kept | own, capture_output=True, text=True, timeout=300)
    return done, (folder / "network").read_text().splitlines()


def test_a_run_on_a_local_store_opens_no_connection(tmp_path, mixed_file):
    done, noted = attempts_of([*COMMAND, *Command(tmp_path, mixed_file).defaults], tmp_path)
    assert done.returncode == 0, done.stderr
    assert noted == ["watching", "watching", "mlflow is imported with MLFLOW_DISABLE_TELEMETRY=true"]
    assert "MLFLOW_DISABLE_TELEMETRY=true mlflow ui " in done.stdout


def test_an_attempt_would_be_seen(tmp_path):
    connect = f"import socket; socket.socket().connect(('127.0.0.1', {free_port()}))"
    done, noted = attempts_of([sys.executable, "-c", connect], tmp_path)
    assert "out of bounds" in done.stderr and noted[-1].startswith("socket.connect")


def test_the_user_s_own_choice_of_telemetry_stands(tmp_path, monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "true")  # which MLflow obeys as well
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    MlflowStore(tmp_path).check(quickly=False)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "false"
