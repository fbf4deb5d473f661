"""tune: its candidates, its decisions on a simulated machine, and its result in every front end."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import strata
from strata.config.compose import compose_request
from strata.config.serving import everyday
from strata.engine.sampling import Sampler
from strata.errors import StrataError
from strata.planner.keys import EngineKeys
from strata.planner.machine import Machine
from strata.planner.plan import Plan
from strata.runner.arm.job import Job
from strata.runner.definition import define_sweep
from strata.runner.rounds import settled
from strata.runner.tune import search, sizing, trials
from strata.runner.tune.sizing import Pace, Size, Work
from strata.runner.tune.space import factors, name_of, placements
from strata.runner.tune.winner import write_experiment
from tests.converted import tiny, tiny_head
from tests.runner.test_plans import with_gpu
from tests.sweeps import findings_of, result_for

ROOT = Path(__file__).parents[2]
SHORT = "workload.requests=[{ids:[1,2]},{ids:[3]}]"


def trials_of(model, line, machine):
    return trials.Trials(compose_request([f"pack.path={model}", SHORT, *line.split()], False), None, machine)


def tried(model, line, machine):
    """Returns the placements and the other changes that tune would try, by name."""
    own = trials_of(model, line, machine)
    others = search.candidates(own, {"ram_experts": 1, "file_experts": int("memory.ram" in line)}).values()
    by_replay = own.planned((), placements(own.job, own.fixed))
    return "; ".join(map(name_of, [*by_replay][1:])), "; ".join(name_of(each) for choices in others for each in choices)


def test_on_a_cpu_it_tries_what_differs_from_the_plan_and_is_not_fixed(mixed_file):
    (machine := Machine()).simd = ["avx512", "avx2", "portable"]
    assert tried(mixed_file, "device=cpu threads=1 memory.ram=50% workload.prompt_tokens=3000", machine) == (
        "tier=follow; STRATA_RAM_ADAPT=8; tier=lru; tier=static",
        "speculation=lookup; prefill.chunk=4096; prefill.chunk=1024; lookahead=always; tier.adapt_async=true; "
        "simd=avx2",
    )
    line = f"device=cpu threads=1 simd=portable speculation.path={tiny_head('qwen35moe').path}"
    assert tried(tiny("qwen35moe").path, line, machine) == (
        "tier=follow speculation=mtp",
        "speculation=mtp speculation.window=2; speculation=mtp speculation.window=4",
    )


def test_on_a_gpu_it_tries_the_cache_the_link_and_the_cpu(mixed_file):
    assert tried(mixed_file, "threads=1 simd=portable memory.vram=25% speculation=none", with_gpu()) == (
        "tier=follow; tier=static; memory.vram_cache=0; memory.vram_cache=50%",
        "prefill.chunk=4096; lookahead=none; lookahead=foresight; memory.pcie_share=0.12; memory.pcie_share=0.52; "
        "device=cpu",
    )


def test_long_chunks_that_borrow_the_cache_are_set_against_none():
    job = Job(Sampler(), [0], 1, 0, False, plan=Plan("cuda", chunk=2048, long_chunk=8192), prompts={"": [1] * 3000})
    chunks = factors(job, {"ram_experts": 1, "file_experts": 0}, set(), [])["chunk"]
    assert chunks == [("prefill.chunk=2048",), ("prefill.chunk=1024",)]


def test_a_change_is_planned_with_the_budgets_that_it_would_get_in_use(mixed_file):
    jobs = trials_of(mixed_file, "threads=1", with_gpu()).planned((), [("prefill.chunk=256",)])
    assert jobs["prefill.chunk=256",].plan.vram.amount > jobs[()].plan.vram.amount


@given(st.lists(st.builds(Work, st.integers(1, 9000), st.integers(1, 900)), min_size=1, max_size=9), st.floats(-9, 999))
def test_a_workload_is_cut_no_more_than_its_time_needs(work, seconds):
    pace, longest = Pace(work, 2, 0.01, 0.1), max(each.answer for each in work)
    size = pace.fitting(seconds)
    assert pace.seconds(size) <= max(seconds, 3) + 1e-9 or size == (1, min(longest, sizing.FEWEST_TOKENS))
    assert size.tokens == longest or size.requests == 1
    assert size.requests == len(work) or pace.seconds(Size(size.requests + 1, longest)) > max(seconds, 3)


class Simulated:
    """Stands in for the sweeps. A process takes 10 s, times `factor(its arm's name, the sweep's number, the round)`."""

    def __init__(self, monkeypatch, folder, factor):
        self.folder, self.factor, self.now, self.sweeps = folder, factor, 0, []
        monkeypatch.setattr(trials, "run_sweep", self.run)
        monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self, request, quiet):
        sweep, results = settled(define_sweep(request, None)), []
        for repeat in range(sweep.rounds):
            for index, (name, job) in enumerate(sweep.jobs.items()):
                noise = 1 + 0.001 * index * (-1) ** repeat
                seconds = 5 * len(job.prompts) * self.factor(name, len(self.sweeps), repeat) * noise
                result = result_for(name, repeat, 10, list(job.prompts), started=self.now, ended=self.now + seconds)
                metrics = {"workload_s": seconds, "vram_slots": 0, "ram_experts": 1, "file_experts": 0}
                results.append(replace(result, metrics=result.metrics | metrics))
                self.now += seconds
        self.sweeps.append(sweep)
        return SimpleNamespace(findings=findings_of(self.folder / str(len(self.sweeps)), sweep, results))

    def tune(self, model, minutes):
        fixed = ["device=cpu", "threads=1", "simd=portable", "workload.prompt_tokens=600"]
        assert search.tune(compose_request([str(model), SHORT, *fixed, f"tune.minutes={minutes}"], False), None)
        return yaml.safe_load((self.folder / str(len(self.sweeps)) / "experiment/tuned.yaml").read_text())


def test_a_change_stays_only_if_its_own_fresh_rounds_confirm_it(mixed_file, tmp_path, monkeypatch, capsys):
    """Decode is the same in all arms. The large chunk wins the screening by luck, and later only on average."""

    def factor(name, sweep, repeat):
        luck = 0.5 if sweep == 1 else (0.7, 1.3)[repeat % 2]
        return (0.8 if "lookup" in name else 1) * (luck if "1024" in name else 0.9 if "256" in name else 1)

    machine = Simulated(monkeypatch, tmp_path, factor)
    tuned = machine.tune(mixed_file, 30)
    assert (tuned["defaults"], tuned["prefill"]) == ([{"override /speculation": "lookup"}], {"chunk": "256"})
    assert [arm.name for arm in machine.sweeps[-1].arms] == [
        "speculation=lookup",
        "speculation=lookup prefill.chunk=256",
    ]
    assert re.findall(r"(Kept|Dropped): (\S+), at ([\d.]+)x", capsys.readouterr().out) == [
        ("Dropped", "prefill.chunk=1024", "1.05"),
        ("Kept", "speculation=lookup", "1.25"),
        ("Kept", "prefill.chunk=256", "1.11"),
    ]
    assert machine.now <= 30 * 60


@pytest.mark.parametrize(("minutes", "sweeps", "warning"), [(3, 3, ""), (0.1, 1, "no time for.*4 s longer")])
def test_a_short_time_cuts_the_workload_and_then_the_search(
    mixed_file, tmp_path, monkeypatch, caplog, minutes, sweeps, warning
):
    machine = Simulated(monkeypatch, tmp_path, lambda name, *_: 0.8 if "lookup" in name else 1)
    tuned = machine.tune(mixed_file, minutes)
    assert len(machine.sweeps) == sweeps and ("defaults" in tuned) == (not warning)
    assert all(len(job.prompts) == 1 for sweep in machine.sweeps[1:] for job in sweep.jobs.values())
    assert re.fullmatch(f".*{warning}.*" if warning else "", " ".join(caplog.messages))


def test_conversations_are_tuned_as_they_are_served_and_the_result_works_anywhere(
    mixed_file, tmp_path, monkeypatch, capsys
):
    project = shutil.copytree(ROOT / "examples", tmp_path / "My%20Files #1 ${x}")
    shutil.copy(mixed_file, project / "model.gguf")
    more = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Go on."}]
    turns = [{"name": "a", "prompt": "Hello."}, {"follows": "a", "messages": more}]
    (project / "day.jsonl").write_text("\n".join(json.dumps(each | {"reply_tokens": 5}) for each in turns))
    (project / "conf/experiment").mkdir()
    (project / "conf/experiment/mine.yaml").write_text("# @package _global_\nmemory: {ram: 50%}\nthreads: 1")
    monkeypatch.chdir(project)
    monkeypatch.setattr("strata.runner.report.page.draw_all", lambda _: {})
    monkeypatch.setattr(search, "_SCREEN_ROUNDS", 1)
    monkeypatch.setattr(search, "_WORTHWHILE", 99)  # On a tiny model, timings are noise.
    fixed = "device=cpu simd=portable speculation=none lookahead=none tier=recent +tier.adapt_async=false"
    run = "workload.path=day.jsonl sampling.temperature=1 pack.save_profile=learnt.json +experiment=mine tune.minutes=9"
    assert search.tune(compose_request(["model.gguf", *fixed.split(), *run.split()], False, Path("conf")), Path("conf"))

    *_, tuned = shlex.split(re.findall("^Use it:  strata-serve (.*)$", capsys.readouterr().out, re.M)[0])
    results = [json.loads(line) for line in (Path(tuned).parents[1] / "results.jsonl").read_text().splitlines()]
    assert [result["arm"] for result in results] == ["defaults", "prefill.chunk=1024"]
    assert all(result["metrics"]["reused_share"] for result in results)
    assert yaml.safe_load(Path(tuned).read_text()).keys() <= {"defaults", "hydra", *EngineKeys.__annotations__}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not each.startswith(str(project))])
    sys.modules.pop("recent")
    with strata.load(config=tuned, max_context="auto") as model:
        plan = model._engine.plan
    assert (plan.tier["_target_"], plan.threads, plan.model_path) == (
        "recent.MostRecent",
        1,
        str(project / "model.gguf"),
    )
    measured = json.loads((Path(tuned).parents[1] / "sweep.json").read_text())["jobs"]["defaults"]["plan"]
    assert (measured["max_context"], measured["chunk"]) == (plan.max_context, plan.chunk) and plan.max_context > 8192


@pytest.fixture
def config_of(monkeypatch):
    """Returns what `strata.load` would open."""
    monkeypatch.setattr("strata.api.LoadedModel", lambda config: config)
    monkeypatch.setattr("strata.api.open_engine", lambda config: config)
    return strata.load


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["pack=synthetic", "pack.size=full", "STRATA_RAM_ADAPT=8", "++tier.adapt_async=true", "memory.cap=9GiB"],
        [r"./a \${b} \\${c}: #.gguf", "pack=flash_next", "tier=lru", "tier.pool=5%", "memory.pcie_share=0.3"],
        ["workload=briefs", "speculation=mtp", "speculation.window=2", "lookahead=foresight", "memory.vram_cache=0"],
    ],
)
def test_python_reads_a_tuned_file_as_the_commands_do(tmp_path, config_of, overrides):
    [arm] = compose_request(overrides, False).arms
    write_experiment(path := tmp_path / "tuned.yaml", arm, overrides, "A note\nof: two lines")
    assert {} not in yaml.safe_load(path.read_text()).values()
    served, _ = everyday(compose_request([], False, path))
    assert config_of(config=path, max_context="auto") == served == everyday(compose_request(overrides, False))[0]


def test_pythons_arguments_beat_its_config(tmp_path, config_of, caplog):
    text = "defaults: [{override /tier: lru}]\npack: {path: a.gguf}\nthreads: 3\nkv: {max_context: 32k}\nport: 80"
    (path := tmp_path / "mine.yaml").write_text(text, "utf-16")
    config = config_of("b.gguf", config=path, tier="static", threads=2)
    assert (config.source.path, config.threads, config.max_context) == ("b.gguf", 2, 32768)
    assert config.tier["_target_"].endswith("Static") and "port in" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[1]", "must hold keys and values"),
        ("a: [", "expected the node content"),
        ("kv: {dtpye: int8}", "no setting kv.dtpye"),
        ("kv: 3", "kv must hold keys"),
        ("tier: lru", "tier must hold keys"),
        ("threads: ${cores}", "only the commands can interpolate"),
        ("defaults: [other]", "only the commands can read other"),
        ("defaults: [{override /tier: lur}]", "tier=lur is unknown"),
        ("defaults: [{override /tier: null}]", "names no class"),
        ("threads: 0", "threads is 0"),
    ],
)
def test_a_bad_config_in_python_names_its_cause(tmp_path, text, message):
    if text:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(StrataError, match=message):
        strata.load("a.gguf", config=tmp_path / "mine.yaml")


@pytest.mark.parametrize("override", ["engine=server", "engine=llamacpp", "engine=replay", "threads=1,2"])
def test_it_refuses_what_is_not_one_arm_of_strata(override):
    with pytest.raises(StrataError, match="tune searches"):
        search.tune(compose_request([override, "+experiment=tune"], True), None)
