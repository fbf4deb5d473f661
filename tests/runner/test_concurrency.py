"""`workload.concurrency`, on each engine."""

import threading
import time
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.config.compose import compose_request
from strata.engine.request import Progress, Tokens
from strata.errors import StrataError
from strata.planner.machine import Machine
from strata.planner.plan import Plan
from strata.runner.arm import child
from strata.runner.arm.in_flight import keep_in_flight
from strata.runner.arm.measure import Reading, as_they_arrive, metrics_of
from strata.runner.arm.prepare import prepare
from strata.runner.llamacpp.flags import common_flags
from strata.runner.server.answers import Answer, metrics_from
from strata.runner.summary import as_markdown
from strata.runner.tune.sizing import Pace, Work
from tests.models import tiny_model
from tests.runner import test_server
from tests.runner.test_llamacpp import NEW, PROGRAM, needs_llamacpp, trial_file
from tests.sweeps import findings_of, job_for, results_of, sweep_of


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model") / "plain.gguf", "F32")
    short = [f"pack.path={model}", "device=cpu", "threads=1", "workload.max_tokens=12", "workload.ignore_eos=true"]

    def job_of(*overrides):
        [job] = prepare(compose_request([*short, *overrides], False).arms, Machine()).values()
        return job

    return job_of


@given(st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=12), st.integers(1, 5))
def test_each_request_runs_once_after_the_one_it_follows_and_among_no_more_than_asked(draws, concurrency):
    follows = [None if draw is None or not index else draw % index for index, draw in enumerate(draws)]
    flying, ended = set(), []

    def ask(index):
        flying.add(index)
        time.sleep(index % 3 / 1e4)
        assert len(flying) <= concurrency and follows[index] in (None, *ended)
        flying.remove(index)
        ended.append(index)
        return -index

    answers, together_s = keep_in_flight(ask, follows, concurrency)
    assert answers == [-index for index in sorted(ended)] and len(ended) == len(follows)
    assert (together_s is None) == (concurrency == 1)


def test_a_long_request_and_a_turn_that_waits_for_it_hold_up_no_other():
    last_has_run = threading.Event()
    asks = [lambda: last_has_run.wait(30), last_has_run.is_set, bool, last_has_run.set]
    assert keep_in_flight(lambda index: asks[index](), [None, 0, None, None], 2)[0] == [True, True, False, None]


def test_a_failure_is_raised_while_others_hang_and_nothing_more_is_sent():
    release, asked = threading.Event(), []

    def ask(index):
        asked.append(index)
        return release.wait(30) if index == 0 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        keep_in_flight(ask, [None] * 9, 2)
    release.set()
    assert set(asked) <= {0, 1}


def test_the_readers_clock_has_the_waits_that_the_engines_lacks(monkeypatch):
    monkeypatch.setattr("strata.runner.arm.measure.time", type("", (), {"perf_counter": iter([10, 15, 17]).__next__}))
    events = [Progress(3, 0, 1), Tokens([1], 1, 0), Tokens([2, 3], 1, 0)]
    assert [event.seconds for event in as_they_arrive(events)] == [1, 5, 2]


def test_every_engine_gets_the_same_figures_from_the_same_times():
    first_token_s = [1] * 99 + [3, 9]
    readings = [Reading(5, [7, 7, 7], first, [0.5, 0.5], {"windows": 2}) for first in first_token_s]
    answers = [Answer(tokens=3, prompt_tokens=5, reused_tokens=0, first_token_s=s, decode_s=1) for s in first_token_s]
    expected = {"total_tok_s": 10.1, "decode_tok_s": 2, "first_token_ms": 1e3, "first_token_ms_p99": 3e3}
    for metrics in (metrics_of(readings, 30), metrics_from(answers, 30)):
        assert metrics.items() >= (expected | {"workload_s": 30}).items()
    assert metrics_of(readings)["total_tok_s"] == metrics_from(answers)["total_tok_s"] == 303 / 212


@pytest.fixture
def together_s(monkeypatch):
    """The time of any requests that are kept in flight together. A real clock would show how busy the machine is."""
    monkeypatch.setattr("strata.runner.arm.in_flight.time", SimpleNamespace(perf_counter=count(0, 1000).__next__))
    return 1000


def test_streams_on_strata_give_the_answers_and_counts_of_one(job_of, together_s, tmp_path, capfd):
    alone = child.run_job(job_of("workload.warmup_tokens=2", "workload.max_tokens=48"), tmp_path)
    shown = capfd.readouterr().out
    streams = job_of("workload.warmup_tokens=2", "workload.max_tokens=48", "workload.concurrency=3")
    together = child.run_job(streams, tmp_path)
    assert together["answer_hash"] == alone["answer_hash"] and capfd.readouterr().out == shown
    assert together["metrics"]["workload_s"] == together_s != alone["metrics"]["workload_s"] and not streams.warnings
    assert all(together["metrics"][key] == alone["metrics"][key] for key in ("decode_tokens", "prompt_tokens"))
    assert together["metrics"]["tokens_per_window"] > 1.5 > alone["metrics"]["tokens_per_window"]


@needs_llamacpp
def test_llamacpp_gets_a_slot_for_each_stream(job_of, together_s, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("strata.runner.llamacpp.trials.cached", lambda name, build: trial_file(tmp_path, name, build))
    job = job_of("workload.warmup_tokens=2", "workload.concurrency=3")
    theirs, ours = child.run_job(replace(job, llamacpp_bin=str(PROGRAM.parent)), tmp_path), child.run_job(job, tmp_path)
    assert theirs["answer_hash"] == ours["answer_hash"] and theirs["metrics"]["workload_s"] == together_s
    assert "--parallel 3" in theirs["decisions"]["flags"] and "at 3 streams" in theirs["decisions"]["flags_reason"]


@pytest.mark.parametrize(("concurrency", "context"), [(1, 1024), (2, 1024), (8, 4096)])
def test_each_slot_of_llamacpp_holds_the_longest_request(concurrency, context):
    job = replace(job_for(plan=Plan(max_context=1024, parallel=concurrency)), prompts={"a": [1], "b": [1] * 300})
    assert common_flags(NEW, job).items() >= {"--parallel": str(concurrency), "--ctx-size": str(context)}.items()


def test_a_server_has_that_many_requests_at_once(together_s, tmp_path, capfd):
    with test_server.running() as server:
        server.together = threading.Barrier(2)
        job = test_server.job_of(server.url, "workload.limit=4", "workload.concurrency=2", "workload.warmup_tokens=2")
        outcome = child.run_job(job, tmp_path)
    assert [each["name"] for each in outcome["requests"]] == ["en", "ja", "zh", "de"]
    assert outcome["metrics"].items() >= {"workload_s": together_s, "total_tok_s": 16 / together_s}.items()


def test_a_server_that_dies_under_several_streams_gives_its_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = test_server.job_of(f"engine.command={test_server.FAKE} --die", "workload.concurrency=2")
    with pytest.raises(StrataError, match="exited with status 3"):
        child.run_job(job, tmp_path)


def test_a_turn_waits_for_the_one_it_follows(job_of):
    turns = "[{name:a,prompt:x,reply_tokens:2},{name:b,prompt:y},{follows:a,messages:[{role:user,content:z}]}]"
    job = job_of(f"workload.requests={turns}", "workload.concurrency=3")
    assert job.follows == [None, None, 0]
    assert job.warnings == ["workload.concurrency=3 is never reached: only 2 can be in flight."]


def test_the_streams_get_slots_and_room_unless_the_user_has_set_them(job_of):
    streams = ["workload.concurrency=3", "workload.prompt_tokens=3000"]
    free, held = job_of(*streams), job_of(*streams, "parallel=2", "kv.max_context=4096")
    assert (free.plan.parallel, free.plan.max_context, held.plan.parallel, held.plan.max_context) == (3, 10240, 2, 4096)
    assert [any("may make requests wait" in each for each in job.warnings) for job in (free, held)] == [False, True]


def test_streams_of_equal_tokens_are_warned_about(job_of):
    [warning] = job_of("workload.concurrency=8", "workload.seeds=[1,2]").warnings
    assert "flatters total_tok_s" in warning
    assert not job_of("workload.concurrency=8", "workload.seeds=[1,2]", "sampling.temperature=1").warnings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("workload.concurrency=0", "workload.concurrency is 0"),
        ("workload.concurrency=257", "256"),
        ("workload.concurrency=2 trace=true", "trace records the routing of one request"),
        ("workload.concurrency=2 pack.save_profile=mine.json", "pack.save_profile records"),
    ],
)
def test_bad_values_are_named(job_of, overrides, message):
    with pytest.raises(StrataError, match=message):
        job_of(*overrides.split())


def test_a_sweep_with_streams_is_judged_on_their_total(tmp_path):
    sweep = sweep_of("ab")
    sweep.jobs["b"] = replace(sweep.jobs["b"], concurrency=4)
    figures = {"a": {"total_tok_s": 50}, "b": {"total_tok_s": 100, "first_token_ms_p99": 777}}
    results = [replace(r, metrics=r.metrics | figures[r.arm]) for r in results_of(sweep, [50, 25])]
    findings = findings_of(tmp_path, sweep, results)
    found, summary = findings.comparisons[1], as_markdown(findings)
    assert (found.metric, found.ratio, found.verdict) == ("total_tok_s", pytest.approx(2), "faster")
    assert all(text in summary for text in ("| total tok/s |", "| 777.0 |", "4 at a time", "is each stream's"))


def test_tune_cuts_answers_and_never_the_streams():
    pace = Pace([Work(10, 100)] * 9, 0, 0.1, 1, concurrency=4)
    assert (pace.fitting(204), pace.fitting(510)) == ((4, 50), (5, 100))
