"""The real `strata-serve`, through pipes."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.engine.sampling import Penalised, Penalties, Sampler
from strata.errors import StrataError
from strata.planner.plan import Plan
from strata.policies.speculation import Plain
from strata.runner.workload.requests import read_requests
from strata.serve.lines import LineServer
from strata.serve.protocol import Parser
from strata.serve.recording import Recorder
from tests.decoding import files_of, speculating
from tests.engine.test_file_faults import unreadable
from tests.models import TINY, loaded, random_ids, tiny_model

COMMAND = [sys.executable, "-m", "strata.cli.serve", "device=cpu", "threads=1"]
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}
CONTEXT = 60_000
DONE = "generated prompt prompt_ms decode_ms reason accepted offered reused hits lookups ram files mb read offloaded"


def gen(ids, max_new, *keys):
    return " ".join(["GEN", str(max_new), *keys, ",".join(map(str, ids))])


def reply_of(lines):
    """Up to DONE or ERR."""
    reply = SimpleNamespace(lines=[], tokens=[])
    for kind, *words in map(str.split, lines):
        reply.lines.append([kind, *words])
        reply.tokens += map(int, words * (kind == "T"))
        if kind == "DONE":
            values = (word if word.isalpha() else float(word) for word in words)
            vars(reply).update(zip(DONE.split(), values, strict=True))
        if kind in ("DONE", "ERR"):
            return reply
    raise AssertionError(f"The server has left after {reply.lines[-3:]}")


class Client:
    def __init__(self, process, log):
        self.process, self.log = process, log
        self.lines = (line.decode() for line in process.stdout)
        self.info, self.ready = next(self.lines, "").split(), next(self.lines, "").split()
        assert self.ready, log.read_text()

    def send(self, *lines):
        self.process.stdin.write(b"".join(line.encode("latin-1") + b"\n" for line in lines))
        self.process.stdin.flush()

    def ask(self, *lines):
        self.send(*lines)
        return reply_of(self.lines)


@contextmanager
def serving(folder, *overrides):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (log := folder / "log").open("wb") as errors,
        subprocess.Popen([*COMMAND, *overrides], env=os.environ | ENVIRONMENT, stderr=errors, **pipes) as process,
    ):
        (watchdog := threading.Timer(240, process.kill)).start()
        try:
            yield Client(process, log)
        finally:
            watchdog.cancel()
            process.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Of a recurrent model that speculates, with experts in all three tiers."""
    path, _ = files_of("qwen35moe", tmp_path_factory)
    keys = f"kv.max_context={CONTEXT} prefill.chunk=32 memory.vram=25% memory.ram=50% speculation=mtp"
    keys += " speculation.window=3 workload.prompt_cache=true workload.ignore_eos=true workload.max_tokens=3"
    keys += " STRATA_PIN_GUARD=2"
    with serving(tmp_path_factory.mktemp("serve"), f"pack.path={path}", *keys.split()) as client:
        yield client
        client.send("QUIT")
        assert client.process.wait(60) == 0 and not list(client.lines)
        assert "Traceback" not in client.log.read_text()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with speculating(files_of("qwen35moe", tmp_path_factory)[0], Plain()) as engine:
        yield lambda *arguments: list(engine.generate(*arguments))


def test_the_greeting(client):
    facts = dict(word.split("=") for word in client.info[1:])
    assert client.info[0] == "INFO" and client.ready == ["READY", str(CONTEXT), "stop"]
    assert [facts[key] for key in ("context", "kv", "spec", "mtp_max", "lookup")] == [str(CONTEXT), "fp16", *"330"]
    assert int(facts["expert_slots"]) > 0
    log = client.log.read_text()
    assert all(log.count(each) == 1 for each in ("max_tokens has no effect", "PIN_GUARD has no effect", "Plan:"))


def served(engine, *lines, recorder=None):
    """Returns the INFO line, and the lines after READY, of a server in this process."""
    LineServer(engine, Sampler(), True, replies := BytesIO(), recorder).serve(BytesIO("\n".join(lines).encode()))
    info, _, *lines = replies.getvalue().decode().splitlines()
    return info, iter(lines)


def test_answered_requests_are_recorded(mixed_file, tmp_path):
    with loaded(mixed_file) as engine, Recorder(tmp_path / "day") as recorder:
        served(engine, gen([1, 2], 5), "GEN what", gen([3], 2), recorder=recorder)
    requests = read_requests({"path": str(tmp_path / "day")})
    assert [(each.ids, each.reply_tokens) for each in requests] == [([1, 2], 5), ([3], 2)]


def test_the_vram_cache_counts_as_vram(mixed_file):
    with loaded(mixed_file, vram="50%", memory__vram_cache="100%") as engine:
        info, lines = served(engine, gen([1, 2], 5))
        counts = engine.call(lambda scheduler: scheduler.counters())
        half_mib = int(engine.facts.model.experts.slot_bytes.sum()) * TINY.experts // 2 >> 20
    assert f"expert_slots={TINY.layers * TINY.experts // 2} expert_cache_mib={half_mib} " in info and half_mib
    reply, pairs = reply_of(lines), 4 * TINY.layers * TINY.used
    assert 0 < reply.hits == counts["cached_pairs"] and 0 < reply.offloaded == counts["pcie_pairs"]
    assert (reply.ram, reply.lookups) == (pairs - reply.hits, pairs - reply.offloaded)


def test_a_failed_read_is_one_error_and_the_server_goes_on(mixed_file):
    with loaded(mixed_file, ram="0") as engine:
        file = engine.call(lambda scheduler: scheduler.executor.store.file)
        executor, faults = (
            engine.call(lambda scheduler: scheduler.executor),
            [nullcontext(), unreadable(file), nullcontext()],
        )
        sound = executor.prefill

        def prefill(*arguments):
            with faults.pop():
                return sound(*arguments)

        executor.prefill = prefill
        _, lines = served(engine, *[gen([1, 2], 5)] * 3)
    before, failed, after = (reply_of(lines) for _ in range(3))
    assert " ".join(failed.lines[-1]).startswith("ERR Cannot read an expert") and not failed.tokens
    assert (after.reason, after.tokens) == ("length", before.tokens)


def test_a_request_gets_the_commands_warning(tmp_path, caplog):
    with loaded(tiny_model(tmp_path / "m.gguf", metadata={"granitemoe.context_length": 8})) as engine:
        assert reply_of(served(engine, gen([1, 2], 7))[1]).generated == 7
    assert "past the 8 tokens that the model was trained on" in caplog.text


def test_a_request_and_then_a_cache_hit(client, plain):
    prompt = random_ids(70, 200, seed=1)
    first, again = client.ask(gen(prompt, 12) + "\r"), client.ask(gen(prompt, 12))
    assert first.tokens == again.tokens == plain(prompt, 12, Sampler(), 0)
    kinds = [line[0] for line in first.lines]
    assert kinds == ["RESUME", *["PP"] * kinds.count("PP"), "REUSED", *"T" * 12, "DONE"]
    positions = [int(line[1]) for line in first.lines if line[0] == "PP" and line[2] == "70"]
    assert positions == sorted(set(positions)) and 32 in positions and positions[-1] == 70
    assert (first.generated, first.prompt, first.reason, first.reused, first.read) == (12, 70, "length", 0, 70)
    assert min(first.prompt_ms, first.decode_ms, first.offered, first.hits, first.ram, first.files) > 0
    assert first.lookups > first.hits + first.ram
    assert (again.reused, again.read) == (62, 8)
    assert ["RESUME", "62"] in again.lines and ["REUSED", "62"] in again.lines


def test_queued_requests_run_one_at_a_time(client):
    """Together they would be in each other's times, and the second could not go on from the first."""
    prompt = [7, 7, 9, 7, 9, 9]
    answer = client.ask(gen(prompt, 20, "ckpt=0")).tokens
    client.send(gen(prompt, 20), gen([*prompt, *answer, 5], 1))
    first, second = reply_of(client.lines), reply_of(client.lines)
    assert first.tokens == answer and second.reused >= len(prompt) + 19


def test_ckpt_0_keeps_no_state(client):
    prompt = [199, *random_ids(30, 200, seed=2)]
    assert [client.ask(gen(prompt, 2, f"ckpt={keep}")).reused > 0 for keep in (0, 1, 1)] == [False, False, True]


def test_sampling_keys(client, plain):
    prompt, keys = random_ids(9, 200), "temperature=3 top_p=0.95 min_p=0.05 seed=5 top_k=0"
    keys += " penalty_last_n=6 penalty_repeat=1.3 penalty_freq=0.5 penalty_present=0.2"
    sampler = Penalised(3, 0.95, 64, 0.05, Penalties(6, 1.3, 0.5, 0.2), list(prompt))
    assert client.ask(gen(prompt, 20, keys)).tokens == plain(prompt, 20, sampler, 5)
    assert client.ask(gen(prompt, 20, "temperature=3")).tokens != client.ask(gen(prompt, 20, "temperature=3")).tokens
    assert [client.ask(gen(prompt, 9, *key)).offered > 0 for key in (["spec_min_p=7"], [])] == [False, True]
    assert client.ask(gen(prompt, 1, "pcie_frac=0.3", "colour=red")).generated == 1
    assert all(f"{key} has no effect" in client.log.read_text() for key in ("pcie_frac", "'colour'"))


def test_stop_in_mid_generation(client, plain):
    prompt = random_ids(20, 200, seed=3)
    client.send("STOP", gen(prompt, CONTEXT - 100))  # the first has nothing to stop
    begun = [int(next(line for line in client.lines if line.startswith("T "))[2:]) for _ in range(5)]
    stopped = client.ask("STOP")
    assert (stopped.reason, stopped.generated) == ("cancel", 5 + len(stopped.tokens))
    assert begun == plain(prompt, 5, Sampler(), 0)
    after = client.ask(gen(prompt + begun, 4))
    assert (after.reason, after.tokens) == ("length", plain(prompt + begun, 4, Sampler(), 0)) and after.reused


def test_stop_in_a_prompt_spares_the_next_request(client, plain):
    long = random_ids(CONTEXT - 100, 200, seed=4)
    stopped = client.ask(gen(long, 5), gen(long[:40], 5), "STOP")
    assert (stopped.reason, stopped.generated, stopped.decode_ms) == ("cancel", 0, 0) and stopped.read < len(long)
    assert reply_of(client.lines).tokens == plain(long[:40], 5, Sampler(), 0)


BAD_LINES = {
    "": "unknown",
    "HELLO 1 2": "unknown",
    "\xff\xfe\x00": "unknown",
    "STOP now": "unknown",
    "GEN": "max_new",
    "GEN 0 1": "max_new",
    "GEN 4": "no token ids",
    "GEN 4 seed=1": "no token ids",
    "GEN 4 1,,2": "no token id",
    "GEN 4 1,-2": "no token id",
    "GEN 4 1,2 seed=1": "no token id",
    "GEN 4 " + "9" * 5000: "no token id",
    "GEN 4 1,999999": "vocabulary",
    "GEN 4 temperature=nan 1": "temperature",
    "GEN 4 top_k=1.5 1": "top_k",
    "GEN 4 penalty_repeat=0 1": "penalty_repeat",
    f"GEN 4 seed={2**64} 1": "seed",
    f"GEN {CONTEXT - 8} 1": "kv.max_context",
    "GEN 4 " + "1," * 2_000_000: "bytes",
}


def test_a_bad_line_gets_one_error_and_the_server_goes_on(client):
    for line, cause in BAD_LINES.items():
        [[kind, *words]] = client.ask(line).lines
        assert kind == "ERR" and cause in " ".join(words) and len(" ".join(words)) < 200
    assert client.ask(gen([1, 2], 3)).generated == 3


def test_queued_requests_end_at_an_end_token_and_before_the_exit(tmp_path, mixed_file):
    every_token = gen([5], 400, "penalty_last_n=400", "penalty_present=1000")
    with serving(tmp_path, f"pack.path={mixed_file}", "kv.max_context=512") as client:
        client.process.stdin.write(f"{every_token}\n{gen([5], 1)}".encode())  # the last line is not even ended
        client.process.stdin.close()
        first, second = reply_of(client.lines), reply_of(client.lines)
        assert client.process.wait(60) == 0
    assert (first.reason, first.tokens[-1], len(set(first.tokens))) == ("stop", 0, first.generated)
    assert (second.generated, second.reused, second.offered) == (1, 0, 0)


def test_a_config_that_cannot_be_served_is_one_line_of_the_log(mixed_file):
    command = [*COMMAND, f"pack.path={mixed_file}", "speculation=mtp"]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, input="", timeout=240)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("error: speculation=mtp cannot run")


@pytest.mark.parametrize(("key", "top_k"), [("", 20), ("top_k=0", 64), ("top_k=65", 64), ("top_k=3", 3)])
def test_top_k_follows_the_reference(key, top_k):
    assert Parser(Plan(), Sampler(), (), drafts=False).request(f"GEN 1 {key} 1").sampler.top_k == top_k


KEYS = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "penalty_last_n",
    "penalty_repeat",
    "penalty_freq",
    "seed",
    "ckpt",
    "spec_min_p",
]
VALUES = st.sampled_from(["0", "1", "-1", "0.5", "1e-320", "1e30", "inf", "", "=", "999"])


@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES).map("=".join), max_size=3))
def test_a_request_that_is_accepted_can_be_sampled(keys):
    try:
        request = Parser(Plan(), Sampler(1.0), (), drafts=False).request(gen([1, 2], 1, *keys))
    except StrataError as error:
        assert any(str(error).startswith(f"{key} is") for key in KEYS)
    else:
        assert 0 <= request.sampler.pick(np.arange(10, dtype=np.float32), request.seed, 2) < 10
