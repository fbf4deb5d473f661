"""The commands run where torch cannot be imported, in any of their processes."""

import os
import subprocess
import sys

import pytest

from tests.command import PYTHONPATH
from tests.models import needs_gpu


@pytest.fixture
def chat(tmp_path, mixed_file):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\", name='torch')")

    def chat(device):
        command = [sys.executable, "-m", "strata.cli.chat", mixed_file, f"device={device}", "kv.max_context=64"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), PYTHONPATH])}
        return subprocess.run([*command, "-p", "Hi"], env=environment, input=b"", capture_output=True, timeout=300)

    return chat


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_model_answers(chat, device):
    done = chat(device)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr


def test_the_reference_backend_says_what_it_lacks(chat):
    done = chat("reference")
    assert done.returncode and b"pip install torch" in done.stderr and b"Traceback" not in done.stderr
