"""The real `strata-serve` with a port."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from strata.errors import StrataError
from tests.chat.scripted import model_file
from tests.command import PYTHONPATH, Command, has_ended, wait_until
from tests.serve.live import HI, Live, reply_of

KEY = "s3cret"


@contextmanager
def started(*arguments, stdin=subprocess.DEVNULL, **environment):
    command = [sys.executable, "-m", "strata.cli.serve", *map(str, arguments), "device=cpu", "threads=1"]
    environment = os.environ | {"PYTHONPATH": PYTHONPATH} | environment
    with subprocess.Popen(command, env=environment, stdin=stdin, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_it_serves_with_everyday_defaults_and_ends_cleanly_with_requests_in_flight(number, tmp_path):
    arguments = model_file("hermes"), "port=0", "sampling.temperature=0", f"record={tmp_path}/day.jsonl"
    with started(*arguments, "parallel=1", STRATA_API_KEY=KEY) as process, ExitStack() as resources:
        log = ""
        while not (url := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
            log += process.stderr.readline()
            assert process.poll() is None, log
        live = Live(SimpleNamespace(url=url[0], port=int(url[1])), None, KEY, resources)
        assert live.ask("/props", headers={"x-api-key": None}).status == 401
        assert live.ask("/props").json["default_generation_settings"]["n_ctx"] >= 32_768
        first, second = (live.ask("/v1/chat/completions", {"messages": HI, "max_tokens": 9}).json for _ in range(2))
        assert first["choices"] == second["choices"] and second["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        kept = (tmp_path / "day.jsonl").read_text()
        assert [json.loads(line)["messages"] for line in kept.splitlines()] == [HI, HI] and KEY not in kept

        endless = {"messages": HI, "ignore_eos": True}
        running = live.send("/v1/messages", endless | {"stream": True}).getresponse()
        queued, children = live.send("/v1/messages", endless), psutil.Process(process.pid).children()
        wait_until(lambda: live.ask("/status").json["queued"] == 1)
        process.send_signal(number)
        assert b"shutting down" in running.read().splitlines()[-2] and reply_of(queued).status == 503
        log += process.stderr.read()
        assert process.wait(60) == 0 and log.endswith("Stopped.\n") and all(has_ended(each.pid) for each in children)
        assert "Traceback" not in log and KEY not in log and "STRATA_API_KEY" not in log


def test_a_busy_port_is_refused_before_the_model_is_looked_for():
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        started("absent.gguf", f"port={busy.getsockname()[1]}") as process,
    ):
        assert re.fullmatch(
            r"error: Cannot listen on .*: Address already in use\. Choose another\.\n", process.stderr.read()
        )
        assert process.wait(60) == 1


def test_on_a_terminal_the_line_protocol_says_to_add_a_port():
    terminal, stdin = pty.openpty()
    with os.fdopen(terminal), os.fdopen(stdin), started("absent.gguf", stdin=stdin) as process:
        assert "add port=8080" in process.stderr.readline()


def test_the_key_stays_out_of_a_runs_records(tmp_path, mixed_file, monkeypatch, capfd):
    monkeypatch.setenv("STRATA_API_KEY", KEY)
    command = Command(tmp_path, mixed_file)
    with pytest.raises(StrataError, match="Set it in the shell"):
        command.here(f"+hydra.job.env_set.STRATA_API_KEY={KEY}")
    assert command.here("workload.max_tokens=2").is_complete and KEY not in "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
