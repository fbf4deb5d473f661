"""`engine=server`, on a real llama-server, on strata's own server, and on one that misbehaves."""

import json
import shlex
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.config.compose import compose_request
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.planner.machine import Machine
from strata.runner.arm.prepare import prepare
from strata.runner.definition import define_sweep
from strata.runner.server import stream
from strata.runner.server.answers import metrics_from
from strata.runner.server.arm import run_job
from strata.runner.server.endpoint import Endpoint
from tests import fake_server
from tests.command import Command, has_ended, wait_until
from tests.fake_server import chunk
from tests.models import tiny_model
from tests.runner.test_llamacpp import PROGRAM, needs_llamacpp
from tests.serve.live import serving

FAKE = f"{shlex.join([sys.executable, '-S', fake_server.__file__])} {{port}}"
KEY = "s3cret-of-the-user"
SHORT = ["engine=server", "workload.max_tokens=4", "workload.ignore_eos=true", "workload.limit=2"]


def job_of(*overrides):
    [job] = prepare(compose_request([*SHORT, *overrides], False).arms, Machine()).values()
    if isinstance(job, StrataError):
        raise job
    return job


@contextmanager
def running(*flags):
    with fake_server.listening(0, *flags) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url = f"engine.url=http://127.0.0.1:{server.server_port}"
        try:
            yield server
        finally:
            server.shutdown()


def files_with(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def pids_in(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


@needs_llamacpp
def test_a_sweep_of_a_real_llama_servers_flags(tmp_path, monkeypatch):
    """It fails an answer that is not UTF-8, so this model writes only ASCII."""
    tokenizer = Pack(tiny_model(tmp_path / "any.gguf")).tokenizer

    def ascii_only(weights):
        rows = weights["output.weight"]
        rows[[id for id in range(len(rows)) if not tokenizer.bytes_of(id).isascii()]] = 0
        return weights

    monkeypatch.setenv("STRATA_API_KEY", KEY)
    model = tiny_model(tmp_path / "model.gguf", "F32", edit=ascii_only)
    turns = [{"name": "a", "prompt": "Hello there. " * 8, "reply_tokens": 9}]
    turns += [{"follows": "a", "messages": [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "?"}]}]
    (tmp_path / "day.jsonl").write_text("\n".join(map(json.dumps, turns)))
    command = Command(tmp_path, None).here(
        *["-m", str(model), "engine=server", "workload.path=day.jsonl", "workload.max_tokens=12", "repeats=2"],
        f"engine.command={PROGRAM} -m {{model}} --port {{port}} --api-key {{key}} -t 1 -c 512 -np 1",
        "engine.flags=--flash-attn on,--flash-attn off",
        defaults=False,
    )
    assert command.is_complete and not files_with(tmp_path, KEY), [result["error"] for result in command.results]
    for result in command.results:
        first, second = (request["metrics"] for request in result["requests"])
        assert (first["decode_tokens"], second["decode_tokens"]) == (8, 11)
        assert second["reused_share"] * second["prompt_tokens"] >= first["prompt_tokens"] - 0.5
        assert min(result["metrics"][key] for key in ("decode_tok_s", "reported_decode_tok_s", "peak_rss_mib")) > 0
        assert result["decisions"]["server"].endswith(result["arm"].split()[-1].strip("'"))
    found = command.comparison[1]
    assert (found["metric"], found["rounds_paired"]) == ("workload_s", 2) and found["interval"]


def test_variables_are_swept_and_a_bad_server_fails_only_its_arm_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_API_KEY", KEY)
    arms = {"a": "STRATA_RAM_ADAPT=0", "b": "STRATA_RAM_ADAPT=8", "die": "engine.flags=--die"}
    arms |= {"hang": "engine.flags=--hang", "absent": "engine.command=no-such-server {port}"}
    listed = {name: [f"engine.command={FAKE}", own] for name, own in arms.items()}
    (tmp_path / "arms.yaml").write_text(json.dumps({"arms": [{"name": n, "overrides": o} for n, o in listed.items()]}))
    command = Command(tmp_path, None).here(
        "-m", *SHORT, "repeats=1", "timeout=12", defaults=False, config_dir=tmp_path / "arms.yaml"
    )
    results = {result["arm"]: result for result in command.results}
    assert [results[name]["requests"][0]["text"] for name in "ab"] == ["0 " * 4, "8 " * 4]
    assert command.comparison[1]["same_answer"] is False and "threads" not in results["a"]["host"]
    assert "exited with status 3" in results["die"]["error"] and "timeout=12" in results["hang"]["error"]
    assert "no such program" in results["absent"]["error"]
    assert len(pids_in(tmp_path)) == 8
    wait_until(lambda: all(map(has_ended, pids_in(tmp_path))))
    assert not files_with(tmp_path, KEY) and files_with(tmp_path, "authorization: Bearer [key]")


def test_all_that_a_server_has_started_ends_when_its_owner_is_killed(tmp_path):
    script = f"""
import os
from strata.runner.server.process import ServerProcess
process = ServerProcess("It", {shlex.split(FAKE.format(port=0))!r}, os.environ, {str(tmp_path)!r})
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as owner:
        wait_until(lambda: (tmp_path / "pids").exists() and len(pids_in(tmp_path)) == 2)
        assert not any(map(has_ended, pids_in(tmp_path)))
        owner.kill()
    wait_until(lambda: all(map(has_ended, pids_in(tmp_path))))


def test_stratas_own_server_is_an_arm_at_its_address(monkeypatch, caplog, capfd):
    monkeypatch.setenv("STRATA_API_KEY", KEY)
    with serving("A long answer, for the length to cut.", key=KEY) as live:
        outcome = run_job(job_of(f"engine.url={live.url}/v1/", "workload.prompt_cache=true"))
        prompts = [len(request.prompt) for request in live.engine.requests[1:]]
    assert [request["text"] for request in outcome["requests"]] == ["A lo"] * 2
    assert [request["metrics"]["prompt_tokens"] for request in outcome["requests"]] == prompts
    assert outcome["metrics"]["decode_tokens"] == 6 and outcome["metrics"]["reused_share"] > 0
    assert "not started afresh" in caplog.text and "load_s" not in outcome["metrics"]


@pytest.mark.parametrize(
    ("flag", "tokens", "warnings"),
    [("--strict", 2, ["refuses a request with ignore_eos", "did not write as many"]), ("--no-usage", 6, ["no usage"])],
)
def test_what_could_not_be_made_equal_is_said(flag, tokens, warnings, caplog, capfd):
    with running(flag) as server:
        job = job_of(server.url, "threads=3", "STRATA_RAM_ADAPT=8")
        assert run_job(job)["metrics"]["decode_tokens"] == tokens
    assert all(warning in caplog.text for warning in warnings)
    assert [warning.split()[0] for warning in job.warnings] == ["threads", "STRATA_RAM_ADAPT"]
    path, key, body = server.requests[-1]
    assert (path, key, body["model"], body["temperature"]) == ("/v1/chat/completions", None, "one", 0)


def test_a_server_that_cannot_be_used_says_why_and_never_quotes_the_key(monkeypatch):
    monkeypatch.setenv("STRATA_API_KEY", KEY)
    with running("--locked") as server, pytest.raises(StrataError, match=r"401.*Bearer \[key\].*Set STRATA_API_KEY"):
        run_job(job_of(server.url))
    with running("--two-models") as server:
        with pytest.raises(StrataError, match=r"engine\.model: one, two"):
            run_job(job := job_of(server.url))
        with pytest.raises(StrataError, match=r"before engine\.command has run"):
            run_job(job_of(server.url, "engine.command=true"))
    with pytest.raises(StrataError, match="Nothing answers"):
        run_job(job)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("engine.command=true --port {port} --api-key hunter22", "value of --api-key"),
        ("engine.command=true --port {port} --hf-token=hunter22", "value of --hf-token"),
        ("engine.command=VLLM_API_KEY=hunter22 true {port}", "value of VLLM_API_KEY"),
        ("engine.command=true {port} -k hunter22", "would put STRATA_API_KEY"),
        ("engine.url=http://me:hunter22@127.0.0.1/v1", "may put a key"),
        ("+hydra.job.env_set.HF_TOKEN=hunter22", "would put HF_TOKEN"),
    ],
)
def test_a_key_in_the_config_is_refused(override, message, monkeypatch):
    monkeypatch.setenv("STRATA_API_KEY", "hunter22")
    with pytest.raises(StrataError, match=message) as raised:
        define_sweep(compose_request(["engine=server", override], False), None)
    assert "hunter22" not in str(raised.value)


def test_a_command_is_read_as_a_shell_would_and_may_only_look_as_if_it_had_a_key():
    command = "engine.command=HOST=127.0.0.1:{port} true ~/m --api-key-file k --max-tokens 9 -ot 'a=CPU,b c'"
    command += " --override-kv tokenizer.ggml.add_bos_token=bool:false"
    define_sweep(compose_request(["engine=server", command], False), None)
    server = job_of(command).server
    assert server.environment == {"HOST": "127.0.0.1:{port}"}
    assert server.command[:2] == ["true", str(Path.home() / "m")] and "a=CPU,b c" in server.command


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("engine.model=m", "needs engine.command"),
        ("engine.command=true --port 80", "has no {port}"),
        ("engine.command=cd x && true {port}", "no shell runs it"),
        ("engine.url=localhost:8080", "is no address"),
    ],
)
def test_a_bad_key_of_a_server_is_refused(override, message):
    with pytest.raises(StrataError, match=message):
        job_of(override)


def timed(events, monkeypatch):
    """The request leaves at the time 0."""
    endpoint = Endpoint("It", "http://127.0.0.1", "")
    endpoint.stream = lambda *_: iter(events)
    monkeypatch.setattr(stream, "time", SimpleNamespace(perf_counter=float))
    return stream.ask(endpoint, "/v1", {"messages": [], "max_tokens": 99}).answer


CALL = {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}
PIECES = st.lists(st.sampled_from([{"content": "a"}, {"reasoning_content": "b"}, {"reasoning": "c"}, CALL]), min_size=2)


@given(PIECES, st.integers(0, 50))
def test_tokens_come_from_the_usage_and_times_from_the_pieces(pieces, unseen):
    tokens, end = len(pieces) + unseen, 4 + len(pieces)
    usage = {"prompt_tokens": 100, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 60}}
    events = [(1, chunk({"role": "assistant", "content": ""})), (2, chunk())]
    events += [(4 + index, chunk(piece)) for index, piece in enumerate(pieces)]
    with pytest.MonkeyPatch.context() as patch:
        answer = timed([*events, (end, chunk(finish="stop")), (end + 9, {"choices": [], "usage": usage})], patch)
    metrics = metrics_from([answer])
    assert (metrics["first_token_ms"], metrics["prompt_tok_s"], metrics["reused_share"]) == (4000, 10, 0.6)
    assert (metrics["decode_tok_s"], metrics["workload_s"]) == ((tokens - 1) / len(pieces), end)


def test_an_answer_in_one_piece_has_a_whole_time_and_no_speed(monkeypatch):
    answer = timed([(5, chunk({"content": "all"}, "stop", usage={"completion_tokens": 50}))], monkeypatch)
    times = {"first_token_ms": 5000, "first_token_ms_p99": 5000, "workload_s": 5}
    assert metrics_from([answer]) == times | {"total_tok_s": 10, "decode_tokens": 49}


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([chunk({"content": "a"})], "broke off"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([["no", "object"]], "unknown event"),
        ([chunk({"content": "a"})] * 2000, "does not stop"),
    ],
)
def test_a_broken_stream_is_no_result(events, message, monkeypatch):
    with pytest.raises(StrataError, match=message):
        timed(list(enumerate(events, 1)), monkeypatch)
