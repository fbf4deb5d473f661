"""The first seeds of tests/fuzz.py. It runs as a process, for its caps and because a fault may be a crash."""

import json
import subprocess
import sys
from pathlib import Path

from tests.converted import tiny_head

CASES = {"gguf": 80, "head": 30, "checkpoint": 30, "profile": 150, "trace": 100, "protocol": 15}


def test_damaged_input_works_or_is_refused_in_a_line():
    tiny_head("qwen4exp")  # made here, outside the caps
    command = [sys.executable, "-m", "tests.fuzz", *(f"{target}={count}" for target, count in CASES.items())]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    for target, outcomes in json.loads(done.stdout).items():
        assert sum(outcomes.values()) == CASES[target]
        assert outcomes["worked"], "no case reaches the end"
        assert target == "protocol" or outcomes["refused"], "no case does any damage"
