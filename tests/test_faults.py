"""Processes that fail, parents that are stopped, and stores that are down or shared."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from mlflow import MlflowClient

from strata.errors import StrataError
from strata.runner.method.lock import machine_to_ourselves
from tests.command import FAULTY, Command, free_port, has_ended, overlap, statuses, wait_until


@pytest.fixture
def strata_run(tmp_path, mixed_file):
    return Command(tmp_path, mixed_file)


def test_failing_arms_are_recorded_with_reason_and_log_and_the_others_run(strata_run):
    arms = ["+tier.fault=raise,segfault,allocate,kill,none", "memory.ram=50%,900TiB"]
    strata_run("-m", *FAULTY, *arms, "+hydra.job.env_set.FAULT_TEXT=planted", "repeats=1", status=1)
    *failed, fine = strata_run.results[::2]
    assert [result["status"] for result in [*failed, fine]] == ["failed"] * 4 + ["ok"]
    reasons = ["RuntimeError: planted", "signal 11", "MemoryError", "lack of memory"]
    logs = ["Traceback", "in observe", "Traceback", "oom_score_adj 1000"]
    for result, reason, log in zip(failed, reasons, logs, strict=True):
        assert reason in result["error"] and log in (strata_run.sweep / result["log"]).read_text()
    assert all("impossible budget" in each["error"] and each["pid"] is None for each in strata_run.results[1::2])
    assert strata_run.statuses == ["FAILED"] * 10 + ["FINISHED"]
    assert [entry["verdict"] for entry in strata_run.comparison] == ["baseline"] + ["unclear"] * 9


def test_a_process_that_hangs_is_ended_and_its_log_says_where(strata_run, tmp_path):
    marker = f"+hydra.job.env_set.HANG_MARKER={tmp_path / 'hanging'}"
    hung, fine = strata_run.here("-m", *FAULTY, "+tier.fault=hang,none", marker, "repeats=1", "timeout=10").results
    assert (hung["status"], fine["status"], strata_run.is_complete) == ("failed", "ok", False)
    assert "timeout=10" in hung["error"] and has_ended(hung["pid"])
    assert "faulty.py" in (strata_run.sweep / hung["log"]).read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_sweep_leaves_no_child_and_resumes(strata_run, tmp_path, how):
    """test_cluster.py sends SIGTERM."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job passes on that it ignores it
    marker, arguments = tmp_path / "hanging", ["-m", *FAULTY, "+tier.fault=none,hang", "repeats=2"]
    runner = strata_run.start(*arguments, HANG_MARKER=str(marker))
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        with pytest.raises(StrataError, match="Another strata-run"):
            strata_run.here(f"resume={strata_run.sweep}", defaults=False)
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

    after = strata_run.results
    assert [old | {"mlflow_run_id": new["mlflow_run_id"]} for old, new in zip(before, after, strict=False)] == after[
        :-3
    ]
    finished = [(result["arm"], result["repeat"]) for result in after if result["status"] == "ok"]
    assert sorted(finished) == [(f"+tier.fault={fault}", repeat) for fault in ("hang", "none") for repeat in (0, 1)]
    assert strata_run.statuses.count("FINISHED") == 5 and "RUNNING" not in strata_run.statuses


def test_a_sweep_stored_without_the_newer_fields_resumes(strata_run):
    strata_run.here("repeats=1")
    stored, [result] = json.loads((strata_run.sweep / "sweep.json").read_text()), strata_run.results
    stored = {key: stored[key] for key in ("format", "overrides", "rounds", "arms", "jobs", "mlflow_run_id")}
    result = dict(list(result.items())[: list(result).index("speed_over_time") + 1])
    [arm] = stored["arms"]
    del result["synthetic"], stored["jobs"]["default"]["synthetic"], arm["within"], arm["config"]["pack"]["size"]
    (strata_run.sweep / "sweep.json").write_text(json.dumps(stored))
    (strata_run.sweep / "results.jsonl").write_text(json.dumps(result) + "\n")
    old, new = strata_run.here(f"resume={strata_run.sweep}", "repeats=2").results
    assert old == result and (new["answer_hash"], new["repeat"], new["synthetic"]) == (old["answer_hash"], 1, False)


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


def test_a_store_that_cannot_be_used_is_explained_before_loading(strata_run, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mlflow.db").write_text("not a database, but long enough to be looked at")
    with pytest.raises(StrataError, match="Cannot open the MLflow store"):
        strata_run.here()
    assert not list(tmp_path.glob("runs/*/"))


def every_result(command):
    return [json.loads(line) for path in command.folder.glob("runs/*/results.jsonl") for line in path.open("rb")]


def test_two_hosts_share_a_new_store(strata_run, tmp_path):
    processes = [strata_run.start(STRATA_LOCK_DIR=str(tmp_path / host)) for host in "ab"]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    assert strata_run.statuses == ["FINISHED"] * 4
    assert len({strata_run.store.get_run(r["mlflow_run_id"]).info.run_id for r in every_result(strata_run)}) == 2


def test_two_sweeps_on_one_machine_take_turns(strata_run):
    with machine_to_ourselves():  # so that both are ready to go at the same moment
        processes = [strata_run.start(), strata_run.start()]
        greetings = [process.stderr.readline() for process in processes]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    assert all(b"Waiting for another strata-run" in line for line in greetings)
    assert len(every_result(strata_run)) == 2 and not overlap(every_result(strata_run))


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
