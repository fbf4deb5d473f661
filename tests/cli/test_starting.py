"""A start imports only what it needs, says that its long steps go on, and names commands that the user can run."""

import logging
import os
import subprocess
import sys
import threading

import pytest

from strata.platform import progress, shell
from tests.command import PYTHONPATH, wait_until


def test_one_answer_imports_neither_the_editor_nor_markdown_nor_the_hub(mixed_file):
    command = [sys.executable, "-Ximporttime", "-m", "strata.cli.chat", mixed_file, "device=cpu", "-n", "1", "-p", "Hi"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": PYTHONPATH}, input=b"", capture_output=True)
    imported = {line.rpartition(b"|")[2].strip().decode() for line in done.stderr.splitlines() if b"|" in line}
    assert done.returncode == 0 and "hydra" in imported
    assert not imported & {"prompt_toolkit", "markdown_it", "pygments", "huggingface_hub", "gguf", "fastapi", "scipy"}


@pytest.mark.parametrize(("has_bar", "is_terminal"), [(False, True), (True, False)])
def test_a_long_step_is_reported_until_it_ends_and_a_short_one_is_not(monkeypatch, caplog, has_bar, is_terminal):
    caplog.set_level(logging.INFO, "strata")
    monkeypatch.setattr(os, "isatty", lambda _: is_terminal)
    with progress.in_progress("Blinking"):
        pass
    monkeypatch.setattr(progress, "_FIRST_S", 0.001)
    with pytest.raises(KeyboardInterrupt), progress.in_progress("Reading", lambda: 0.25, has_bar):
        wait_until(lambda: len(caplog.messages) > 1)
        raise KeyboardInterrupt
    assert all(line.startswith("Reading: ") and line.endswith(" s so far, 25% done.") for line in caplog.messages)
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_a_dependencys_command_is_named_so_that_it_runs(monkeypatch, tmp_path):
    own, other = tmp_path / "my tools" / "hf", tmp_path / "hf"
    own.parent.mkdir()
    for file, word in [(own, "own"), (other, "other")]:
        file.write_text(f"#!/bin/sh\necho {word}\n")
        file.chmod(0o700)
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(own.parent))
    for folder in (tmp_path / "absent", other.parent, own.parent):
        monkeypatch.setenv("PATH", str(folder))
        assert subprocess.check_output(shell.program("hf"), shell=True) == b"own\n"
    assert shell.program("hf") == "hf" and shell.program("mlflow") == "mlflow"
