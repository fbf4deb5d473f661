"""The real command, on a tiny model."""

import json
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from benchmarks.random_model import Shape
from benchmarks.runs import COMMAND
from strata.engine.machine import Machine
from strata.runner.compose import compose_request
from strata.runner.prepare import prepare
from tests.models import tiny_model

CONTRACT_METRICS = {
    *("decode_tok_s", "prompt_tok_s", "first_token_ms", "token_ms_p50", "token_ms_p99", "load_s"),
    *(f"{kind}_reads_per_token" for kind in ("file", "demand", "prefetch", "promotion")),
    *("vram_hit_rate", "ram_hit_rate", "vram_moves", "ram_moves", "skipped_per_token"),
    *(f"{kind}_ms_per_token" for kind in ("host_pool", "cpu_expert", "file_wait")),
    *("lookahead_predictions", "tokens_per_window"),
    *("vram_slots", "ram_experts", "file_experts", "pinned_mib", "peak_rss_mib"),
}
FAULTY = ["tier=static", "tier._target_=tests.faulty.Faulty"]


class Command:
    def __init__(self, folder, model):
        self.folder = folder
        self.defaults = [f"pack.path={model}", "device=cpu", "workload.max_tokens=24", "workload.ignore_eos=true"]

    def start(self, *arguments, defaults=True, **environment):
        return subprocess.Popen(
            [*COMMAND, *(self.defaults if defaults else []), *arguments],
            cwd=self.folder,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
                **environment,
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def __call__(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        self.out, self.err = (text.decode() for text in process.communicate(timeout=300))
        assert process.returncode == status and "Traceback" not in self.err, self.err
        return self

    @property
    def sweep(self):
        return max(self.folder.glob("runs/*/sweep.json")).parent

    @property
    def results(self):
        return [json.loads(line) for line in (self.sweep / "results.jsonl").read_text(encoding="utf-8").splitlines()]

    @property
    def store(self):
        return MlflowClient(f"sqlite:///{self.folder}/runs/mlflow.db")

    @property
    def statuses(self):
        runs = self.store.search_runs([self.store.get_experiment_by_name("strata").experiment_id])
        return sorted(run.info.status for run in runs)


@pytest.fixture
def strata_run(tmp_path, mixed_file):
    return Command(tmp_path, mixed_file)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, mixed_file):
    command = Command(tmp_path_factory.mktemp("sweep"), mixed_file)
    return command(
        "-m", "STRATA_RAM_ADAPT=0,8", "memory.vram=10%", "memory.ram=65%", "tier.decay=0.2", STRATA_RAM_ADAPT="2"
    )


def test_a_plain_run_prints_its_answers_and_speed(strata_run):
    [result] = strata_run().results
    assert (result["format"], result["arm"], result["status"], result["lossy"]) == (1, "default", "ok", False)
    assert result["synthetic"] is False and "synthetic" not in strata_run.out
    assert [(r["name"], r["seed"], len(r["output_ids"])) for r in result["requests"]] == [
        (name, 101, 24) for name in ("en", "ja", "zh", "de")
    ]
    assert all(request["text"] in strata_run.out for request in result["requests"])
    assert f"{result['metrics']['decode_tok_s']:,.1f}" in strata_run.out
    assert (result["metrics"]["file_reads_per_token"], result["metrics"]["ram_hit_rate"]) == (0, 1)
    assert strata_run.statuses == ["FINISHED"] * 2
    assert [path.name for path in strata_run.folder.iterdir()] == ["runs"]


def test_a_sweep_runs_interleaved_rounds_of_fresh_processes(sweep):
    off, on = "STRATA_RAM_ADAPT=0", "STRATA_RAM_ADAPT=8"
    assert [result["arm"] for result in sweep.results] == [off, on, on, off] * 2
    assert [result["repeat"] for result in sweep.results] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len({result["pid"] for result in sweep.results}) == 8
    assert off in sweep.out and "1.000x" in sweep.out and "same" in sweep.out


def test_ram_adaptation_moves_experts_and_changes_nothing_else(sweep):
    off, on = (result["metrics"] for result in sweep.results[:2])
    assert off["ram_moves"] == 0 < on["ram_moves"]
    assert [on[key] for key in ("vram_slots", "ram_experts")] == [off[key] for key in ("vram_slots", "ram_experts")]
    assert len({result["answer_hash"] for result in sweep.results}) == 1


def test_metrics_are_complete_and_add_up(sweep):
    result = sweep.results[1]
    metrics = result["metrics"]
    assert metrics.keys() >= CONTRACT_METRICS and "gpu_reach_ms_per_token" not in metrics
    assert metrics["vram_slots"] + metrics["ram_experts"] + metrics["file_experts"] == 48
    assert metrics["decode_tokens"] == 4 * 23
    on_file = 1 - metrics["vram_hit_rate"] - metrics["ram_hit_rate"]
    assert metrics["demand_reads_per_token"] == pytest.approx(on_file * 3 * 4)
    assert metrics["ram_moves"] == sum(request["metrics"]["ram_moves"] for request in result["requests"])


def test_mlflow_has_a_parent_and_a_child_per_process(sweep):
    assert sweep.statuses == ["FINISHED"] * 9
    result, store = sweep.results[1], sweep.store
    run = store.get_run(result["mlflow_run_id"])
    assert run.info.run_name == "8 #0 STRATA_RAM_ADAPT=8"
    assert store.get_run(run.data.tags["mlflow.parentRunId"]).data.tags["sweep"] == sweep.sweep.name
    assert run.data.params.items() >= {"STRATA_RAM_ADAPT": "8", "memory.ram": "65%", "tier.ram_moves": "8"}.items()
    assert run.data.metrics.items() >= result["metrics"].items()
    assert run.data.metrics["requests/ja/decode_tok_s"] == result["requests"][1]["metrics"]["decode_tok_s"]
    assert run.data.tags["host.cpu"] == result["host"]["cpu"]
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.data.tags.get("mlflow.source.git.commit", "") == commit.stdout.strip() * (commit.returncode == 0)
    history = store.get_metric_history(run.info.run_id, "decode_tok_s_over_time")
    assert sorted(point.step for point in history) == [16, 23, 39, 46, 62, 69, 85, 92]
    answers = Path(store.download_artifacts(run.info.run_id, "answers.txt")).read_bytes().decode()
    assert result["requests"][2]["text"] in answers


def test_sampled_answers_follow_the_seed_and_nothing_else(strata_run):
    arms = ["tier=static,adaptive", "threads=1,3", "memory.ram=30%", "memory.vram=5slots"]
    results = strata_run("-m", *arms, "repeats=1", "sampling.temperature=0.9", "workload.seeds=[1,2]").results
    assert results[1]["arm"] == "tier=static,threads=3"
    assert len(results) == 4 and len({result["answer_hash"] for result in results}) == 1
    first, second = results[0]["requests"][:2]
    assert (first["seed"], second["seed"]) == (1, 2) and first["output_ids"] != second["output_ids"]


def test_own_requests_and_config_groups_on_the_reference_backend(strata_run, tmp_path):
    (tmp_path / "own" / "workload").mkdir(parents=True)
    (tmp_path / "own" / "workload" / "mine.yaml").write_text("warmup_tokens: 3\n")
    (tmp_path / "私の prompts.jsonl").write_text('{"name": "a/../b [x]", "ids": [5, 6]}\n')
    arguments = ["--config-dir", "own", "workload=mine", "workload.path=私の prompts.jsonl", "workload.max_tokens=1"]
    [result] = strata_run(*arguments, "device=reference").results
    assert (result["requests"][0]["prompt_ids"], result["host"]["device"]) == ([5, 6], "reference")
    assert [len(request["output_ids"]) for request in result["requests"]] == [1]  # the warm-up is in no record
    assert "decode_tok_s" not in result["metrics"] and result["mlflow_run_id"]


def test_an_environment_variable_counts_and_idle_settings_are_recorded(strata_run):
    arms = ["tier=static,adaptive", "repeats=1"]
    static, adaptive = strata_run("-m", *arms, STRATA_RAM_ADAPT="3", STRATA_RAM_ADPT="1").results
    assert "STRATA_RAM_ADAPT=3 has no effect: this tier policy" in static["warnings"][0]
    assert "STRATA_RAM_ADAPT=3 has no effect: there is no file tier" in adaptive["warnings"][0]
    assert strata_run.err.count("STRATA_RAM_ADPT has no effect") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pack.path=absent.gguf", "absent.gguf does not exist"),
        ("pack.path=cut.gguf", "cut.gguf is truncated"),
        ("pack.path=mamba.gguf", "architecture 'mamba' is unsupported"),
        ("-m pack.path=ternary.gguf threads=1,2", "unsupported type TQ2_0"),
        ("pack=synthetic", "takes no pack.path"),
        ("pack=flash_next pack.path=null", "This pack needs pack.path"),
        ("pack=synthetic pack.path=null pack.size=huge", "pack=synthetic has: small, full"),
        ("memory.ram=150%", "impossible budget"),
        ("memory.ram=900TiB", "impossible budget"),
        ("memory.rma=50%", "no config key memory.rma here. Did you mean memory.ram?"),
        ("+memory.rma=50%", "no config key memory.rma"),
        ("-m tier=adaptive,adaptiv", "Choose from: adaptive, static"),
        ("-m threads=1,0", "threads is 0"),
        ("sampling.top_k=many", "Bad value for sampling.top_k"),
        ("tier.decay=2", "decay from 0 to 1"),
        ("threads=1,2", "Add -m"),
        ("kv.max_context=100", "exceeds kv.max_context=100"),
        ("+hydra.job.env_set.STRATA_RAM_ADAPT=8", "Set the key STRATA_RAM_ADAPT itself"),
        ("pack.path=~nobody-at-all/m.gguf", "does not exist"),
        ("runs=what?", "cannot hold ?"),
        ("hydra.run.dir=x", "has no effect"),
        ("resume=.", "not a sweep's folder"),
    ],
)
def test_bad_input_gets_one_message_and_starts_nothing(strata_run, tmp_path, mixed_file, arguments, message):
    (tmp_path / "cut.gguf").write_bytes(mixed_file.read_bytes()[:-100])
    tiny_model(tmp_path / "mamba.gguf", metadata={"general.architecture": "mamba"})
    tiny_model(tmp_path / "ternary.gguf", {"blk.0.ffn_up": "TQ2_0", "": "Q8_0"}, Shape(layers=1, width=256))
    [line] = [line for line in strata_run(*arguments.split(), status=1).err.splitlines() if "Calibrating" not in line]
    assert line.startswith("error: ") and message in line
    assert not (tmp_path / "runs").exists()


def test_a_store_that_cannot_be_used_is_explained_before_loading(strata_run, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mlflow.db").write_text("not a database, but long enough to be looked at")
    assert "Cannot open the MLflow store" in strata_run(status=1).err
    assert not list(tmp_path.glob("runs/*/"))


def test_failing_arms_are_recorded_and_the_others_run(strata_run):
    arms = ["+tier.fault=raise,kill,none", "memory.ram=50%,900TiB", "+hydra.job.env_set.FAULT_TEXT=planted"]
    raised, refused, killed, _, fine, _ = strata_run("-m", *FAULTY, *arms, "repeats=1", status=1).results
    assert "RuntimeError: planted" in raised["error"] and "signal 9" in killed["error"]
    assert "impossible budget" in refused["error"] and refused["pid"] is None
    assert [each["status"] for each in (raised, killed, fine)] == ["failed", "failed", "ok"]
    assert "Traceback" in (strata_run.sweep / "processes" / "000" / "stderr.log").read_text()
    assert strata_run.statuses == ["FAILED"] * 6 + ["FINISHED"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_sweep_leaves_no_child_and_resumes(strata_run, tmp_path, how):
    marker, arguments = tmp_path / "hanging", ["-m", *FAULTY, "+tier.fault=none,hang", "repeats=2"]
    runner = strata_run.start(*arguments, HANG_MARKER=str(marker))
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        assert "Another strata-run" in strata_run(f"resume={strata_run.sweep}", defaults=False, status=1).err
    finally:
        runner.send_signal(how)
        runner.communicate(timeout=120)
    wait_until(lambda: has_ended(int(marker.read_text())))
    before, resume = strata_run.results, f"resume={strata_run.sweep}"

    if how == signal.SIGTERM:
        assert [result["status"] for result in before] == ["ok", "interrupted"]
        assert strata_run.statuses == ["FINISHED", "KILLED", "KILLED"]
        assert "ran with threads=auto, not 1" in strata_run(*arguments, "threads=1", resume, status=1).err
        strata_run(*arguments, resume)
    else:
        with (strata_run.sweep / "results.jsonl").open("a") as file:
            file.write('{"format": 1, "arm": "cut sho')
        strata_run(resume, defaults=False)

    assert strata_run.results[: len(before)] == before
    finished = [(result["arm"], result["repeat"]) for result in strata_run.results if result["status"] == "ok"]
    assert sorted(finished) == [(f"+tier.fault={fault}", repeat) for fault in ("hang", "none") for repeat in (0, 1)]
    assert strata_run.statuses.count("FINISHED") == 5 and "RUNNING" not in strata_run.statuses


def test_a_sweep_stored_without_the_newer_fields_resumes(strata_run):
    strata_run("repeats=1")
    stored, [result] = json.loads((strata_run.sweep / "sweep.json").read_text()), strata_run.results
    pack = stored["arms"][0]["config"]["pack"]
    del result["synthetic"], stored["jobs"]["default"]["synthetic"], pack["size"], pack["mix"]
    (strata_run.sweep / "sweep.json").write_text(json.dumps(stored))
    (strata_run.sweep / "results.jsonl").write_text(json.dumps(result) + "\n")
    old, new = strata_run(f"resume={strata_run.sweep}", "repeats=2").results
    assert (new["answer_hash"], new["repeat"], new["synthetic"]) == (old["answer_hash"], 1, False)


def test_resume_notices_a_changed_model_and_another_host(strata_run, tmp_path, mixed_file):
    model = shutil.copy(mixed_file, tmp_path / "model.gguf")
    plan = strata_run(f"pack.path={model}").sweep / "sweep.json"
    plan.write_text(plan.read_text().replace('"cpu": "', '"cpu": "an older '))
    with Path(model).open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"\0")
    first, second = strata_run(f"resume={plan.parent}", "repeats=2", defaults=False, status=1).results
    assert "has changed since this sweep began" in second["error"]
    assert second["host"] == first["host"] and "cpu changed" in second["warnings"][0]


def test_arms_share_their_automatic_budgets(mixed_file):
    overrides = [f"pack.path={mixed_file}", "device=cpu", "prefill.chunk=8,4096", "tier.swaps=3"]
    small, large = prepare(compose_request(overrides, multirun=True).arms, Machine()).values()
    assert small.settings == replace(large.settings, chunk=8)
    assert "tier.swaps has no effect" in small.warnings[0]


def test_a_request_past_the_trained_context_is_warned_about(tmp_path):
    paths = [tiny_model(tmp_path / f"模型{n}.gguf", metadata={"granitemoe.context_length": n}) for n in (64, 4096)]
    arms = compose_request([f"pack.path={paths[0]},{paths[1]}", "device=cpu"], multirun=True).arms
    short, long = prepare(arms, Machine()).values()
    assert "past the 64 tokens" in short.warnings[0] and not long.warnings


def test_two_first_runs_share_a_new_store(strata_run):
    processes = [strata_run.start(), strata_run.start()]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    assert strata_run.statuses == ["FINISHED"] * 4


def test_a_cpu_child_imports_neither_torch_nor_mlflow(strata_run):
    strata_run("+hydra.job.env_set.PYTHONPROFILEIMPORTTIME=1")
    log = (strata_run.sweep / "processes" / "000" / "stderr.log").read_text()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "mlflow", "cupy"}
