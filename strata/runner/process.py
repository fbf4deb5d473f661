"""Runs a job in a fresh interpreter, and sleeps meanwhile. Results come back in files, so no pipe can fill."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from strata.runner.compose import Arm
from strata.runner.job import Job
from strata.runner.results import Result

LOG = "stderr.log"


def run_process(arm: Arm, job: Job, repeat: int, folder: Path, show_text: bool) -> Result:
    """The parent owns the status: `ok` only with a complete outcome."""
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    started = time.time()
    with (folder / LOG).open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "strata.runner.child", str(folder), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=None if show_text else subprocess.DEVNULL,
            stderr=log,
            # NumPy's BLAS would start threads that spin beside the pool's.
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **arm.environment},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which ends the child and records that
        )
    result = Result(
        arm.name,
        repeat,
        child.pid,
        lossy=job.lossy,
        synthetic=job.synthetic,
        host=job.host,
        warnings=job.warnings,
        started=started,
    )
    try:
        child.wait()
    except KeyboardInterrupt:
        child.kill()
        child.wait()
        return replace(result, status="interrupted", error="The sweep was interrupted.", ended=time.time())

    result = replace(result, ended=time.time())
    if child.returncode or not (folder / "outcome.json").exists():
        return replace(result, error=f"{_cause(child.returncode, folder / LOG)} Its log is {folder / LOG}.")
    outcome = json.loads((folder / "outcome.json").read_text())
    outcome["warnings"] = job.warnings + outcome["warnings"]
    return replace(result, **outcome, status="failed" if "error" in outcome else "ok")


def _cause(code: int, log: Path) -> str:
    if code < 0:
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"The process was ended by signal {-code} ({signal.strsignal(-code)}){hint}."
    last_lines = log.read_text(errors="replace").strip().splitlines()[-1:]
    return f"The process exited with status {code} and no result" + (f": {last_lines[0][:300]}." if last_lines else ".")
