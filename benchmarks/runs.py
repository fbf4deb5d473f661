"""Runs the real command for a benchmark, and reads back what it measured."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

COMMAND = [sys.executable, "-m", "strata.cli"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def strata_run(*overrides: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as runs:
        subprocess.run([*COMMAND, *overrides, f"runs={runs}"], check=True, stdout=subprocess.DEVNULL)
        [results] = Path(runs).glob("*/results.jsonl")
        return [json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]
