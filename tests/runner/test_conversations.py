"""Conversations as a workload, and `workload=agent`."""

import gc
import json
import os
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from strata.config.compose import compose_request
from strata.errors import StrataError
from strata.pack.synthetic.script import SPELLINGS, Script
from strata.planner.machine import Machine
from strata.runner.arm import child
from strata.runner.arm.prepare import prepare
from strata.runner.records.comparison import unequal_work
from strata.runner.records.folder import Sweep, load_sweep, save_sweep
from strata.runner.records.results import Result
from strata.runner.summary import as_markdown
from strata.runner.sweep import run_sweep
from strata.runner.workload.requests import read_requests
from strata.runner.workload.turns import stand_ins
from tests.chat.scripted import model_file
from tests.runner.test_llamacpp import PROGRAM, needs_llamacpp
from tests.sweeps import findings_of

MORE = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
TURNS = [
    {"name": "first", "system": "Be brief. " * 9, "prompt": "Hello.", "reply_tokens": 5},
    {"name": "side", "text": "A title:", "reply_tokens": 2},
    {"name": "second", "follows": "first", "messages": MORE, "reply_tokens": 200},
]


@pytest.fixture
def saved(tmp_path):
    def save(turns):
        (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, turns)))
        return tmp_path / "turns.jsonl"

    return save


def prepared(model, *overrides):
    arms = compose_request([str(model), "device=cpu", "threads=1", *overrides], True).arms
    return arms, list(prepare(arms, Machine()).values())


@pytest.fixture(scope="module")
def agent():
    return read_requests(compose_request(["workload=agent"], False).arms[0].config["workload"])


def test_no_garbage_collection_during_a_turn_walks_the_engine(saved, tmp_path, monkeypatch, capfd):
    answers, walked = child._answers, []

    def watched(engine, job):
        walked.extend(each for each in gc.get_objects() if each is engine)
        return answers(engine, job)

    monkeypatch.setattr(child, "_answers", watched)
    _, [job] = prepared(model_file("hermes"), f"workload.path={saved(TURNS[:1])}")
    assert child.run_job(job, tmp_path)["requests"] and not walked


def test_a_turn_reuses_the_one_before_it_across_a_side_request(saved, tmp_path, capfd):
    arms, jobs = prepared(model_file("hermes"), f"workload.path={saved(TURNS)}", "workload.prompt_cache=false,true")
    cold, warm = outcomes = [child.run_job(job, tmp_path) for job in jobs]
    first, _, second = warm["requests"]
    assert [len(request["output_ids"]) for request in warm["requests"]] == [5, 2, 200]
    assert second["metrics"]["prompt_cache_tokens"] >= len(first["prompt_ids"])
    assert cold["metrics"]["reused_share"] == 0 and cold["answer_hash"] == warm["answer_hash"]
    assert warm["metrics"]["workload_s"] == pytest.approx(sum(r["metrics"]["workload_s"] for r in warm["requests"]))

    sweep = Sweep([], 1, arms, {arm.name: job for arm, job in zip(arms, jobs, strict=True)})
    save_sweep(tmp_path / "sweep.json", sweep)
    assert load_sweep(tmp_path / "sweep.json").jobs == sweep.jobs
    results = [Result(arm.name, 0, 1, "ok", **outcome) for arm, outcome in zip(arms, outcomes, strict=True)]
    summary = as_markdown(findings_of(tmp_path, sweep, results))
    assert all(text in summary for text in ("reused share", "verdict is on workload_s", "3 turns, 207 tokens in all"))
    shorter = replace(results[1], metrics=warm["metrics"] | {"decode_tokens": 9})
    assert not unequal_work(sweep, results) and "9 decode_tokens" in unequal_work(sweep, [results[0], shorter])[0]


@needs_llamacpp
def test_llamacpp_runs_the_same_turns_and_reuses_them(saved, mixed_file, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("strata.runner.llamacpp.trials.cached", lambda _, make: make(tmp_path / "t") or tmp_path / "t")
    overrides = [f"workload.path={saved(TURNS)}", "workload.max_tokens=9", f"engine.bin={PROGRAM.parent}"]
    _, jobs = prepared(mixed_file, "engine=llamacpp,strata", *overrides)
    theirs, ours = (child.run_job(job, tmp_path) for job in jobs)
    for key in ("prompt_tokens", "decode_tokens"):
        assert [r["metrics"][key] for r in theirs["requests"]] == [r["metrics"][key] for r in ours["requests"]]
    assert theirs["requests"][2]["metrics"]["reused_share"] > 0.5
    assert "fastest at the turns" in theirs["decisions"]["flags_reason"]


@pytest.mark.parametrize(("mode", "is_shared"), [(0o600, False), (0o644, True)])
def test_a_sweeps_files_are_as_private_as_its_prompts(saved, mixed_file, tmp_path, monkeypatch, mode, is_shared):
    def note_a_file(*_):
        (tmp_path / "runs/new").touch()
        raise KeyboardInterrupt

    (prompts := saved(TURNS)).chmod(mode)
    monkeypatch.setattr("strata.runner.sweep._Runner", note_a_file)
    monkeypatch.setattr("strata.runner.sweep.Tracker", lambda _: SimpleNamespace(check=lambda quickly: None))
    usual = os.umask(0o022)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(compose_request([str(mixed_file), f"workload.path={prompts}", f"runs={tmp_path}/runs"], False))
    assert os.umask(usual) == 0o022
    assert {bool(path.stat().st_mode & 0o044) for path in (tmp_path / "runs").iterdir()} == {is_shared}


def test_a_turn_that_goes_on_asks_another_server_for_no_new_one(saved):
    [request] = read_requests(
        compose_request(
            [f"workload.path={saved([{'messages': MORE[::-1], 'reply_tokens': 2, 'continue_final_message': True}])}"],
            False,
        )
        .arms[0]
        .config["workload"]
    )
    assert request.body["add_generation_prompt"] is False and request.as_chat().continues


def test_the_workload_sets_what_the_user_has_not(saved, mixed_file):
    path = f"workload.path={saved([*TURNS, {'ids': [1] * 9000, 'reply_tokens': 1}])}"
    _, [job] = prepared(mixed_file, path)
    assert (job.plan.prompt_cache, job.ignore_eos, job.max_tokens, job.plan.max_context) == (True, True, 200, 9216)
    _, [job] = prepared(mixed_file, path, "workload.max_tokens=128", "workload.ignore_eos=false", "workload.limit=3")
    assert (list(map(job.tokens_of, job.prompts)), job.ignore_eos, job.plan.max_context) == ([5, 2, 128], False, 8192)
    _, [refusal] = prepared(mixed_file, path, "kv.max_context=8192")
    assert "Request request-4" in str(refusal) and "kv.max_context=8192" in str(refusal)
    for override in ("workload.seeds=[1,2]", "workload.prompt_tokens=9"):
        with pytest.raises(StrataError, match="Conversations cannot run with"):
            prepared(mixed_file, path, override)


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        (TURNS[1:], "line 2: it follows 'first', and no earlier request"),
        ([*TURNS[:2], TURNS[2] | {"follows": "side"}], "only messages can follow"),
        *(([TURNS[0] | {"reply_tokens": bad}], "must be a whole number") for bad in (0, -1, 1.5, True, "many")),
        (
            [{"name": 0, "prompt": "a" * 7_000_000}, *[{"follows": 0, "prompt": "b"}] * 20],
            r"line 11: .*over the limit.*workload\.limit=10",
        ),
    ],
)
def test_a_bad_turn_is_refused_with_its_line(saved, turns, message):
    with pytest.raises(StrataError, match=message):
        read_requests({"path": str(saved(turns))})


@pytest.mark.parametrize("family", ["granite", "hermes", "xml"])
def test_the_agents_session_renders_in_each_format_of_calls_and_grows(family, agent):
    _, [job] = prepared(model_file(family), "workload=agent")
    main = [job.prompts[request.name] for request in agent if request.tools]
    assert len(main) == len(agent) - 2 and all(len(job.turns[request.name].anchors) > 1 for request in agent)
    assert list(map(len, main)) == sorted(set(map(len, main)))
    assert all(ids[: (shared := len(main[0]) * 9 // 10)] == main[0][:shared] for ids in main)


def test_on_the_synthetic_model_turns_run_along_the_script_and_share_their_starts(agent):
    script = Script(32, 500)
    prompts = stand_ins(agent, script)
    main = [prompts[request.name] for request in agent if request.tools]
    for before, after in pairwise(main):
        assert after.ids[: len(before.ids)] == before.ids and after.anchors[0] == before.anchors[0]
    for prompt in prompts.values():
        steps = [id // SPELLINGS for id in prompt.ids]
        assert steps == [(steps[0] + index) % (32 * 500) for index in range(len(steps))]
    assert len({prompt.ids[0] // SPELLINGS for prompt in prompts.values()}) == 3
