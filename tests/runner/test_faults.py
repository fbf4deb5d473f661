"""Processes that fail, parents that are stopped, and stores that are down or shared."""

import contextlib
import fcntl
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
from hydra.core.utils import env_override
from mlflow import MlflowClient

from strata.errors import StrataError
from strata.runner.method.lock import machine_to_ourselves
from strata.runner.records.folder import SweepFolder
from tests.command import FAULTY, Command, free_port, has_ended, statuses, wait_until


@pytest.fixture(scope="module")
def failures(tmp_path_factory, mixed_file):
    """Six arms that fail, each in its own way, and then one that only talks too much."""
    arms = {fault: [f"+tier.fault={fault}"] for fault in ("raise", "segfault", "allocate", "kill", "exit")}
    arms |= {"refused": ["+tier.fault=none", "memory.ram=900TiB"], "chatter": ["+tier.fault=chatter"]}
    arms["raise"] += ["+hydra.job.env_set.FAULT_TEXT=planted", "+hydra.job.env_set.PYTHONPROFILEIMPORTTIME=1"]
    entries = ",".join(f"{{name:{name},overrides:{overrides}}}" for name, overrides in arms.items())
    command = Command(tmp_path_factory.mktemp("failures"), mixed_file)
    return command("-m", *FAULTY, f"arms=[{entries}]", "repeats=1", "workload.max_tokens=12", status=1)


def test_failing_arms_are_recorded_with_reason_and_log_and_the_others_run(failures):
    *failed, refused, _ = failures.results
    assert [result["status"] for result in failures.results] == ["failed"] * 6 + ["ok"]
    reasons = ["RuntimeError: planted", "signal 11", "MemoryError", "lack of memory", "status 0 and no result"]
    logs = ["Traceback", "in observe", "Traceback", "oom_score_adj 1000", ""]
    for result, reason, log in zip(failed, reasons, logs, strict=True):
        assert reason in result["error"] and log in (failures.sweep / result["log"]).read_text()
        run = failures.store.get_run(result["mlflow_run_id"])
        assert run.info.status == "FAILED" and reason in run.data.tags["error"]
    assert "impossible budget" in refused["error"] and refused["pid"] is None
    assert failures.statuses == ["FAILED"] * 7 + ["FINISHED"]
    assert [entry["verdict"] for entry in failures.comparison] == ["baseline"] + ["unclear"] * 6
    assert str(failures.folder) not in (failures.sweep / "summary.md").read_text()


def test_a_failure_is_shown_before_the_next_arm_ends(failures):
    shown = re.findall(r"^(?:error: |\[\d/7\] )(\w+)", failures.err, re.M)
    assert shown == [result["arm"] for result in failures.results for _ in range(2)][:-1]


def test_megabytes_of_result_and_of_log_stall_nothing(failures):
    result = failures.results[-1]
    assert len(json.dumps(result)) > 2e6 and (failures.sweep / result["log"]).stat().st_size > 2e6


def test_an_arm_s_environment_is_there_before_any_import_and_gone_for_the_next(failures):
    own, following = ((failures.sweep / result["log"]).read_text() for result in failures.results[:2])
    assert re.search(r"^import time:.* encodings$", own, re.M) and "import time:" not in following


def test_a_process_that_hangs_is_ended_and_its_log_says_where(strata_run, tmp_path):
    marker = f"+hydra.job.env_set.HANG_MARKER={tmp_path / 'hanging'}"
    hung, fine = strata_run.here("-m", *FAULTY, "+tier.fault=hang,none", marker, "repeats=1", "timeout=10").results
    assert (hung["status"], fine["status"], strata_run.is_complete) == ("failed", "ok", False)
    assert "timeout=10" in hung["error"] and has_ended(hung["pid"])
    assert "faulty.py" in (strata_run.sweep / hung["log"]).read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_sweep_leaves_no_child_and_resumes(strata_run, tmp_path, how):
    """test_cluster.py sends SIGTERM."""
    marker, arguments = tmp_path / "hanging", ["-m", *FAULTY, "+tier.fault=none,hang", "repeats=1"]
    runner = strata_run.start(*arguments, HANG_MARKER=str(marker))
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        with pytest.raises(StrataError, match="Another strata-run"):
            strata_run.here(f"resume={strata_run.sweep}", defaults=False)
        with Path(os.environ["STRATA_LOCK_DIR"], "strata-timing.lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        runner.send_signal(how)
        runner.communicate(timeout=120)
    wait_until(lambda: has_ended(int(marker.read_text())))
    before, resume = strata_run.results, f"resume={strata_run.sweep}"

    if how == signal.SIGKILL:
        with (strata_run.sweep / "results.jsonl").open("a") as file:
            file.write('{"format": 1, "arm": "cut sho')
        strata_run.here(resume, defaults=False)
    else:
        assert [result["status"] for result in before] == ["ok", "interrupted"] and runner.returncode == 130
        assert strata_run.statuses == ["FINISHED", "KILLED", "KILLED"]
        with pytest.raises(StrataError, match="ran with threads=auto, not 1"):
            strata_run.here(*arguments, "threads=1", resume)
        strata_run.here(*arguments, resume)

    *kept, added = strata_run.results
    assert [old | {"mlflow_run_id": new["mlflow_run_id"]} for old, new in zip(before, kept, strict=True)] == kept
    assert (added["arm"], added["repeat"], added["status"]) == ("+tier.fault=hang", 0, "ok")
    assert strata_run.statuses.count("FINISHED") == 3 and "RUNNING" not in strata_run.statuses


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, a write is cut short, and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # Python would keep a compiled module that the limit has cut short.
        with mock.patch("sys.dont_write_bytecode", True), mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_explained_and_costs_no_recorded_result(strata_run, capsys):
    folder = strata_run.here("repeats=2").sweep
    files, recorded = set(folder.glob("*.*")), (folder / "results.jsonl").read_bytes()
    for room in (0, len(recorded) + 100):  # for nothing; for all but the next result
        with pytest.raises(StrataError) as refusal, files_limited_to(room):
            strata_run.here(f"resume={folder}", "repeats=3", defaults=False)
        assert re.fullmatch(rf"Cannot write to {folder}.*Make room, and run strata-run resume=.*", str(refusal.value))
        assert (folder / "results.jsonl").read_bytes() == recorded and set(folder.glob("*.*")) == files
    results = strata_run.here(f"resume={folder}", defaults=False).results
    assert [result["repeat"] for result in results] == [0, 1, 2] and strata_run.statuses == ["FINISHED"] * 4


def test_a_disk_that_is_too_full_for_the_report_too_says_that_the_sweep_stopped(strata_run, monkeypatch):
    add = SweepFolder.add

    def add_and_fill_the_disk(folder, result):
        add(folder, result)
        full.enter_context(files_limited_to(1000))

    monkeypatch.setattr(SweepFolder, "add", add_and_fill_the_disk)
    monkeypatch.setattr("strata.runner.sweep.write_comparison", lambda *_: None)  # its last block had room
    monkeypatch.setattr(SweepFolder, "save", lambda folder, sweep: (folder.path / "sweep.json").touch())
    with pytest.raises(StrataError) as refusal, contextlib.ExitStack() as full:
        strata_run.here("repeats=3")
    assert "The sweep has stopped, with 1 of 3 processes finished. No recorded result is lost." in str(refusal.value)
    assert str(refusal.value).endswith(f"Make room, and run strata-run resume={strata_run.sweep}")


def test_resume_notices_a_changed_model_and_another_host(strata_run, tmp_path, mixed_file):
    model = shutil.copy(mixed_file, tmp_path / "model.gguf")
    plan = strata_run.here(f"pack.path={model}").sweep / "sweep.json"
    plan.write_text(plan.read_text().replace('"cpu": "', '"cpu": "an older '))
    with Path(model).open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"\0")
    first, second = strata_run.here(f"resume={plan.parent}", "repeats=2", defaults=False).results
    assert "has changed since this sweep began" in second["error"]
    assert second["host"] == first["host"] and "cpu changed" in second["warnings"][0]


@pytest.mark.parametrize(("uri", "reason"), [("", "not a database"), ("file:mlruns", "filesystem|file store")])
def test_a_store_that_cannot_be_used_is_explained_before_loading(strata_run, tmp_path, monkeypatch, uri, reason):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mlflow.db").write_text("some text, which is long enough to be looked at")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(StrataError, match=f"Cannot open the MLflow store .*({reason}).* chooses another"):
        strata_run.here()
    assert not list(tmp_path.glob("runs/*/"))


def test_commands_wait_for_their_machines_and_then_share_a_new_store(strata_run, tmp_path):
    shared = {"MLFLOW_TRACKING_URI": "sqlite:///runs/mlflow.db"}
    with contextlib.ExitStack() as locks:  # so that both are ready to go at the same moment
        processes = []
        for host in "ab":
            with env_override({"STRATA_LOCK_DIR": str(tmp_path / host)}):
                locks.enter_context(machine_to_ourselves())
                processes.append(strata_run.start(f"runs={host}", **shared))
        greetings, released = [process.stderr.readline() for process in processes], time.time()
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert all(b"Waiting for another strata-run" in line for line in greetings)
    assert all(f"sqlite:///{tmp_path}/runs/mlflow.db" in out.decode() for out, _ in outputs)
    results = [json.loads(path.read_bytes()) for path in tmp_path.glob("?/*/results.jsonl")]
    assert min(result["started"] for result in results) > released and strata_run.statuses == ["FINISHED"] * 4
    assert len({strata_run.store.get_run(result["mlflow_run_id"]).info.run_id for result in results}) == 2


@contextlib.contextmanager
def mlflow_server(folder, port):
    folder.mkdir()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///server.db"],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def answers():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200

    try:
        wait_until(answers)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_that_is_down_loses_nothing_and_gets_all_later(strata_run, tmp_path, monkeypatch, capsys, caplog):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    before, resume = strata_run.here("-m", "threads=1,2", "repeats=1").results, f"resume={strata_run.sweep}"
    assert [(result["status"], result["mlflow_run_id"]) for result in before] == [("ok", None)] * 2
    assert strata_run.is_complete and "does not answer" in caplog.text
    assert f"Upload:  strata-run {resume}" in capsys.readouterr().out

    with mlflow_server(tmp_path / "server", port):
        uploaded, store = strata_run.here(resume, defaults=False).results, MlflowClient(uri)
        assert [result | {"mlflow_run_id": None} for result in uploaded] == before
        assert statuses(store) == ["FINISHED"] * 3
        for result in strata_run.here(resume, "repeats=2", "hydra/launcher=submitit_local", defaults=False).results:
            run = store.get_run(result["mlflow_run_id"])
            assert run.data.metrics["decode_tok_s"] == result["metrics"]["decode_tok_s"]
        assert statuses(store) == ["FINISHED"] * 5
        assert "report.html" in [file.path for file in store.list_artifacts(run.data.tags["mlflow.parentRunId"])]
    assert not (tmp_path / "runs" / "mlflow.db").exists()
