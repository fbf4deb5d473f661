"""The shipped studies, replay, profiles and a user's own policy, through the command."""

import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from strata.config.compose import compose_request
from strata.errors import StrataError
from strata.pack.profile import Profile
from strata.planner.machine import Machine
from strata.runner.arm.prepare import prepare
from strata.runner.tune import search
from strata.runner.tune.trials import Trials
from tests.command import Command
from tests.models import TINY, tiny_model
from tests.runner.test_plans import with_gpu

ROOT = Path(__file__).parents[2]
ONCE = ["repeats=1", "compare.score_tokens=0"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "model.gguf", shape=replace(TINY, experts=32))


@pytest.fixture
def command(tmp_path, model):
    return Command(tmp_path, model)


@pytest.fixture
def job_of(model):
    def job_of(*overrides):
        [job] = prepare(
            compose_request([f"pack.path={model}", "device=cpu", *overrides], False).arms, Machine()
        ).values()
        if isinstance(job, StrataError):
            raise job
        return job

    return job_of


def by_arm(command):
    assert all(result["status"] == "ok" for result in command.results), command.results
    return {result["arm"]: result for result in command.results}


def test_the_ram_adapt_study(command):
    arms = by_arm(command.here("-m", "+experiment=ram_adapt", *ONCE))
    assert [entry["baseline_arm"] for entry in command.comparison] == ["fixed"] * 3 + ["skip-fixed"] * 3
    assert len({arms[name]["answer_hash"] for name in ("fixed", "adapt-8", "lru")}) == 1
    for name, result in arms.items():
        metrics, skips = result["metrics"], name.startswith("skip")
        assert (result["lossy"], metrics["skipped_per_token"] > 0) == (skips, skips)
        assert (metrics["ram_moves"] == 0) == name.endswith("fixed")
        assert result["decisions"]["tier"] == ("lru" if name.endswith("lru") else "adaptive")
        assert (metrics["vram_slots"], metrics["file_experts"]) == (15, 25) and metrics["lookahead_predictions"] > 0
        reads = (metrics[f"{kind}_reads_per_token"] for kind in ("demand", "prefetch", "promotion"))
        assert metrics["file_reads_per_token"] == pytest.approx(sum(reads))
        assert "no MTP head" in result["decisions"]["speculation"]


def test_the_lookahead_study(command):
    arms = by_arm(command.here("-m", "+experiment=lookahead", "workload.warmup_tokens=8", *ONCE))
    assert len(arms) == 6 and len({result["answer_hash"] for result in arms.values()}) == 1
    for name, result in arms.items():
        assert (result["metrics"]["lookahead_predictions"] > 0) == ("always" in name)
        assert ("lookahead_recall" in result["metrics"]) == ("always" in name)
        assert [request["seed"] for request in result["requests"]] == [101, 102, 103]
    assert arms["auto"]["decisions"]["lookahead_reason"] == "every expert is in VRAM or RAM"


@pytest.mark.parametrize(
    ("study", "ram", "need"), [("ram_adapt", "100%", "a file tier"), ("lookahead", "50%", "every expert")]
)
def test_a_study_stops_if_its_premise_fails(command, study, ram, need):
    with pytest.raises(StrataError, match=f"This study needs {need}"):
        command.here("-m", f"+experiment={study}", f"memory.ram={ram}")
    assert not list(command.folder.glob("runs/*/results.jsonl"))


def test_the_documented_policy_sweeps_against_ours(command):
    page, source = ((ROOT / path).read_text() for path in ("docs/how-to/write-a-policy.md", "examples/recent.py"))
    assert source[source.index("import numpy") :] in page
    [arguments] = re.findall(r"^strata-run (.* --config-dir examples/conf tier=.*)$", page, re.M)
    shutil.copytree(ROOT / "examples", command.folder / "examples")
    arms = by_arm(command(*arguments.split(), *ONCE))
    assert arms["tier=recent"]["metrics"]["ram_moves"] > 0 and len({each["answer_hash"] for each in arms.values()}) == 1


def test_a_trace_replays_with_no_model_and_other_budgets(command, model):
    live = ["memory.ram=50%", "lookahead=none", "tier=follow", "workload.warmup_tokens=9", "speculation=lookup"]
    [result] = command.here(*live, "trace=true").results
    [trace] = command.sweep.glob("*.trace.npz")
    replay = ["engine=replay", f"engine.trace={trace}", "pack.path=absent.gguf", "runs=runs"]
    arms = by_arm(command.here("-m", *replay, "tier=follow,optimal", "memory.ram=auto,75%", defaults=False))
    same, larger, optimal = (
        arms[f"tier={tier},memory.ram={ram}"]["metrics"]
        for tier, ram in [("follow", "auto"), ("follow", "75%"), ("optimal", "auto")]
    )
    for name in ("file_reads_per_token", "ram_hit_rate", "ram_moves", "tokens_per_window", "file_experts"):
        assert same[name] == result["metrics"][name]
    assert same["optimal_reads_per_token"] == optimal["file_reads_per_token"] < same["file_reads_per_token"]
    assert larger["file_reads_per_token"] < same["file_reads_per_token"]
    assert same["estimated_tok_s"] > 0 and not [name for name in same if "_ms" in name or name == "decode_tok_s"]


def test_tune_replays_the_vram_cache(command):
    """The plans are for a GPU, and a replay needs none."""
    command.here("trace=true", "lookahead=always")
    given = [*command.defaults, "device=cuda", "memory.vram=25%", "tier=static"]
    trials, [trace] = Trials(compose_request(given, False), None, with_gpu()), command.sweep.glob("*.trace.npz")
    replays = search.replays(trials, trace)
    assert list(replays) == [(), ("memory.vram_cache=50%",), ("memory.vram_cache=100%",)]
    locked, _, cached = replays.values()
    assert locked["vram_slots"] == cached["vram_slots"] and 0 < locked["vram_hit_rate"] != cached["vram_hit_rate"] > 0


def test_a_learnt_profile_serves_the_next_start_and_not_this_sweep(command, job_of):
    profile = Path(shutil.copy(job_of().plan.profile_path, command.folder / "mine.json"))
    learning = [
        "memory.ram=30%",
        "tier=static",
        "lookahead=none",
        f"pack.profile={profile}",
        f"pack.save_profile={profile}",
    ]
    first, second = command.here(*learning, "repeats=2").results
    assert first["residency"] == second["residency"]
    [later] = command.here(*learning).results
    assert later["metrics"]["file_reads_per_token"] < first["metrics"]["file_reads_per_token"]


def ranked_file(path, pairs, shape=(TINY.layers, 32), version=1):
    ranks = np.full(shape, -1, "<i4")
    path.write_bytes(
        b"STRP"
        + struct.pack("<5I", version, *shape, len(pairs), len(pairs))
        + np.array(pairs, "<u2").tobytes()
        + ranks.tobytes()
    )
    return path


def test_the_reference_engines_ranked_file_sets_the_start(job_of, tmp_path):
    job = job_of(f"pack.profile={ranked_file(tmp_path / 'ranked.bin', [(2, 31), (0, 7), (1, 0)])}")
    assert Profile.load(Path(job.plan.profile_path), (TINY.layers, 32)).ranking()[:4].tolist() == [95, 7, 32, 0]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: ranked_file(path, [(3, 0)]), "an expert that the model lacks"),
        (lambda path: ranked_file(path, [(0, 0)], shape=(48, 512)), r"covers \(48, 512\)"),
        (lambda path: ranked_file(path, [(0, 0)], version=2), "version 2"),
        (lambda path: path.write_bytes(ranked_file(path, [(0, 0)] * 9).read_bytes()[:30]), "ends early"),
        (lambda path: path.write_text("0,1,2"), "neither"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_bad_profile_is_named(job_of, tmp_path, write, message):
    write(tmp_path / "profile")
    with pytest.raises(StrataError, match=f"Cannot use the expert profile .*{message}"):
        job_of(f"pack.profile={tmp_path / 'profile'}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tier=optimal"], "only with engine=replay"),
        (["engine=replay"], "needs engine.trace"),
        (["engine=replay", "engine.trace=absent.npz"], "Cannot read the trace"),
        (["tier=lru", "tier.pool=2"], "pool=2 is not a size"),
        (["STRATA_PIN_GUARD=3"], "0 or bulk"),
        (["STRATA_ROUTE_TAIL_SKIP=-1"], "a rank"),
        (["STRATA_LOOKAHEAD=2"], "from 0 to 1"),
        (["lookahead.device=npu"], "auto, cpu, gpu"),
        (["lookahead=foresight", "lookahead.device=cpu"], "host thread"),
        (["lookahead=preload", "lookahead.device=cpu"], "host thread"),
        (["lookahead=preload", "lookahead.experts=0"], "at least 1"),
        (["memory.file_io=aio"], "direct, mmap"),
        (["pack.save_profile=no/such/folder.json"], "a folder that exists"),
    ],
)
def test_bad_values_are_named(job_of, overrides, message):
    with pytest.raises(StrataError, match=message):
        job_of(*overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["tier=lru"],
        ["tier.adapt_async=true"],
        ["STRATA_ROUTE_TAIL_SKIP=9"],
        ["STRATA_ROUTE_TAIL_SKIP=2", "memory.vram=100%"],
        ["STRATA_PIN_GUARD=2"],
        ["memory.file_io=mmap"],
        ["lookahead.device=gpu", "lookahead=always"],
        ["lookahead=always", "STRATA_LOOKAHEAD=0"],
        ["lookahead=preload"],
        ["kv.resident=64"],
        ["conversations.dir=kept", "workload.prompt_cache=true"],
        ["speculation.window=3"],
    ],
    ids=" ".join,
)
def test_a_setting_without_effect_is_warned_about(job_of, overrides):
    job = job_of(*overrides)
    [warning] = job.warnings
    assert warning.startswith(overrides[0].partition("=")[0]) and "no effect" in warning and not job.lossy


def test_the_environment_sets_the_switches_and_an_override_beats_it(job_of, monkeypatch):
    for name, value in {"ROUTE_TAIL_SKIP": "3", "LOOKAHEAD": "0", "LOOKAHEAD_STATS": "1"}.items():
        monkeypatch.setenv(f"STRATA_{name}", value)
    job = job_of("STRATA_LOOKAHEAD=1")
    assert (job.plan.skip_rank, job.plan.lookahead["switch"], job.plan.lookahead["stats"], job.warnings) == (
        3,
        1,
        1,
        [],
    )


def test_the_plan_says_what_goes_where(job_of):
    plan = job_of("memory.vram=10slots", "memory.ram=60slots").explanation
    assert re.search(r"10 locked in VRAM, 60 in RAM, 26 on file\n +RAM +\d+ MiB of .* free .*KV cache", plan)


@pytest.mark.parametrize(
    ("override", "remedy"),
    [("experiment=tune", r"takes a plus: write \+experiment=tune$"), ("+tier=lru", "Write tier=lru with no plus")],
)
def test_a_missing_or_needless_plus_is_named(override, remedy):
    with pytest.raises(StrataError, match=remedy):
        compose_request([override], False)
