"""The real command, on a tiny model."""

import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.random_model import Shape
from strata.config.compose import compose_request
from strata.errors import StrataError
from strata.planner.machine import Machine
from strata.platform import shell
from strata.platform.paths import shipped
from strata.platform.terminal import escape_controls
from strata.runner.arm.prepare import prepare
from tests.command import Command, free_port, offline
from tests.models import tiny_model

CONTRACT_METRICS = {
    *("decode_tok_s", "prompt_tok_s", "first_token_ms", "token_ms_p50", "token_ms_p99", "load_s"),
    *(f"{kind}_reads_per_token" for kind in ("file", "demand", "prefetch", "promotion")),
    *("vram_hit_rate", "ram_hit_rate", "vram_moves", "ram_moves", "skipped_per_token"),
    *(f"{kind}_ms_per_token" for kind in ("host_pool", "cpu_expert", "file_wait")),
    *("lookahead_predictions", "tokens_per_window"),
    *("vram_slots", "ram_experts", "file_experts", "pinned_mib", "peak_rss_mib"),
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, mixed_file):
    folder = tmp_path_factory.mktemp("sweep")
    command = Command(folder, mixed_file, network_log=folder / "network")
    shared = ["memory.vram=10%", "memory.ram=65%", "tier.decay=0.2", "lookahead=none"]
    return command("-m", "STRATA_RAM_ADAPT=0,8", *shared, STRATA_RAM_ADAPT="2", STRATA_RAM_ADPT="1")


def test_a_plain_run_prints_its_answers_and_speed(strata_run):
    [result] = strata_run(PYTHONPROFILEIMPORTTIME="1").results
    assert (result["format"], result["arm"], result["status"], result["lossy"]) == (1, "default", "ok", False)
    assert result["synthetic"] is False and "synthetic" not in strata_run.out
    assert [(r["name"], r["seed"], len(r["output_ids"])) for r in result["requests"]] == [
        (name, 101, 24) for name in ("en", "ja", "zh", "de")
    ]
    assert all(escape_controls(request["text"]) in strata_run.out for request in result["requests"])
    assert f"{result['metrics']['decode_tok_s']:,.1f}" in strata_run.out
    assert (result["metrics"]["file_reads_per_token"], result["metrics"]["ram_hit_rate"]) == (0, 1)
    assert strata_run.statuses == ["FINISHED"] * 2
    assert strata_run.err.count("Plan:") == 1 and "Lookahead is" not in strata_run.err
    params = strata_run.store.get_run(result["mlflow_run_id"]).data.params
    chosen = [params[f"resolved.{group}._target_"].rpartition(".")[2] for group in ("tier", "lookahead", "speculation")]
    assert (params["tier._target_"], chosen) == ("auto", ["Static", "Auto", "Plain"])
    assert [path.name for path in strata_run.folder.iterdir()] == ["runs"]
    assert f"mlflow ui --backend-store-uri sqlite:///{strata_run.folder}/runs/mlflow.db" in strata_run.out
    in_child, in_parent = (
        {line.rpartition("|")[2].strip() for line in log.splitlines()}
        for log in [(strata_run.sweep / result["log"]).read_text(), strata_run.err]
    )
    assert "numpy" in in_child and not in_child & {"torch", "mlflow", "cupy"}
    assert "mlflow" in in_parent and not in_parent & {"torch", "cupy"}


def test_a_sweep_runs_interleaved_rounds_of_fresh_processes(sweep):
    off, on = "STRATA_RAM_ADAPT=0", "STRATA_RAM_ADAPT=8"
    assert [result["arm"] for result in sweep.results] in ([off, on, on, off] * 2, [off, on, on, off, on, off, off, on])
    assert [result["repeat"] for result in sweep.results] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len({result["pid"] for result in sweep.results}) == 8
    assert off in sweep.out and "1.000x" in sweep.out and "same" in sweep.out
    assert re.search(rf"^\[2/8\] {on} #0: [\d.]+ tok/s, about \d+ (s|min) left$", sweep.err, re.M)


def test_a_sweep_compares_its_arms_under_recorded_conditions(sweep):
    baseline, other = sweep.comparison
    speeds = {(result["arm"], result["repeat"]): result["metrics"]["decode_tok_s"] for result in sweep.results}
    ratios = [speeds[other["arm"], repeat] / speeds[baseline["arm"], repeat] for repeat in range(4)]
    assert (baseline["verdict"], baseline["ratio"], other["baseline_arm"]) == ("baseline", 1, baseline["arm"])
    assert other["ratio"] == pytest.approx(statistics.geometric_mean(ratios))
    assert other["interval"][0] < other["ratio"] < other["interval"][1] and other["same_answer"] is True
    report = (sweep.sweep / "report.html").read_text()
    assert other["arm"] in report and len(re.findall(r"<pre>Plan:[^<]*tier +adaptive", report)) == 2
    for conditions in (result["conditions"] for result in sweep.results):
        assert conditions["page_cache"] == "cold"
        assert conditions.keys() >= {"cached_mib", "disk_read_mib", "other_cpu_cores", "pin_mode", "threads"}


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
    params = {"STRATA_RAM_ADAPT": "8", "memory.ram": "65%", "resolved.tier.ram_moves": "8"}
    assert run.data.params.items() >= params.items()
    assert run.data.metrics.items() >= result["metrics"].items()
    assert run.data.metrics["requests/ja/decode_tok_s"] == result["requests"][1]["metrics"]["decode_tok_s"]
    assert run.data.tags["host.cpu"] == result["host"]["cpu"]
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.data.tags.get("mlflow.source.git.commit", "") == commit.stdout.strip() * (commit.returncode == 0)
    history = store.get_metric_history(run.info.run_id, "decode_tok_s_over_time")
    assert sorted(point.step for point in history) == [16, 23, 39, 46, 62, 69, 85, 92]
    answers = Path(store.download_artifacts(run.info.run_id, "answers.txt")).read_bytes().decode()
    assert result["requests"][2]["text"] in answers


def test_a_sweep_on_a_local_store_opens_no_connection(sweep):
    noted = (sweep.folder / "network").read_text().splitlines()
    assert noted.count("watching") > len(sweep.results)
    assert set(noted) == {"watching", "mlflow is imported with MLFLOW_DISABLE_TELEMETRY=true"}
    assert f"MLFLOW_DISABLE_TELEMETRY=true {shell.program('mlflow')} ui " in sweep.out


def test_a_connection_would_be_seen(tmp_path):
    connect = f"import socket; socket.socket().connect(('127.0.0.1', {free_port()}))"
    done = subprocess.run([sys.executable, "-c", connect], env=offline(tmp_path / "network"), capture_output=True)
    assert b"out of bounds" in done.stderr and "socket.connect" in (tmp_path / "network").read_text()


def test_sampled_answers_follow_the_seed_and_nothing_else(strata_run):
    arms = ["arms=[{name:a,overrides:['tier=static','threads=1']},{name:b,overrides:['threads=3']}]"]
    arms += ["memory.ram=30%", "memory.vram=5slots"]
    results = strata_run.here("-m", *arms, "repeats=1", "sampling.temperature=0.9", "workload.seeds=[1,2]").results
    assert results[0]["metrics"]["vram_moves"] == 0 < results[1]["metrics"]["vram_moves"]
    assert len(results) == 2 and len({result["answer_hash"] for result in results}) == 1
    first, second = results[0]["requests"][:2]
    assert (first["seed"], second["seed"]) == (1, 2) and first["output_ids"] != second["output_ids"]


def test_own_requests_and_config_groups_on_the_reference_backend(strata_run, tmp_path):
    (tmp_path / "own" / "workload").mkdir(parents=True)
    (tmp_path / "own" / "workload" / "mine.yaml").write_text("warmup_tokens: 3\n")
    (tmp_path / "私の prompts.jsonl").write_text('{"name": "a/../b [x]", "ids": [5, 6]}\n')
    arguments = ["workload=mine", "workload.path=私の prompts.jsonl", "workload.max_tokens=1"]
    [result] = strata_run.here(*arguments, "device=reference", config_dir=Path("own")).results
    assert (result["requests"][0]["prompt_ids"], result["host"]["device"]) == ([5, 6], "reference")
    assert [len(request["output_ids"]) for request in result["requests"]] == [1]  # the warm-up is in no record
    assert "decode_tok_s" not in result["metrics"] and result["mlflow_run_id"]


def test_an_environment_variable_counts_and_idle_settings_are_recorded(sweep, mixed_file, monkeypatch):
    assert all("STRATA_RAM_ADPT has no effect" in result["warnings"][0] for result in sweep.results)
    assert sweep.err.count("STRATA_RAM_ADPT has no effect") == 1
    monkeypatch.setenv("STRATA_RAM_ADAPT", "3")
    arms = compose_request([f"pack.path={mixed_file}", "device=cpu", "tier=static,adaptive"], multirun=True).arms
    static, adaptive = prepare(arms, Machine()).values()
    assert "STRATA_RAM_ADAPT=3 has no effect: this tier policy" in static.warnings[0]
    assert "STRATA_RAM_ADAPT=3 has no effect: there is no file tier" in adaptive.warnings[0]


@pytest.fixture(scope="module")
def bad_models(tmp_path_factory, mixed_file):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "cut.gguf").write_bytes(mixed_file.read_bytes()[:-100])
    tiny_model(folder / "mamba.gguf", metadata={"general.architecture": "mamba"})
    tiny_model(folder / "ternary.gguf", {"blk.0.ffn_up": "TQ2_0", "": "Q8_0"}, Shape(layers=1, width=256))
    return folder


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
        ("-m tier=adaptive,adaptiv", "Choose from: adaptive, "),
        ("-m threads=1,0", "threads is 0"),
        ("sampling.top_k=many", "Bad value for sampling.top_k"),
        ("tier.decay=2", "decay from 0 to 1"),
        ("threads=1,2", "Add -m"),
        ("kv.max_context=100", "exceeds kv.max_context=100"),
        ("+hydra.job.env_set.STRATA_RAM_ADAPT=8", "Set the key STRATA_RAM_ADAPT itself"),
        ("pack.path=~nobody-at-all/m.gguf", "does not exist"),
        ("hydra.run.dir=x", "has no effect"),
        ("resume=.", "not a sweep's folder"),
        ("repeats=0", "it must be auto, or a whole number"),
        ("repeats=auto", "needs two arms"),
        ("timeout=0", "timeout is 0"),
        ("compare.score_tokens=-1", "or 0 for no scoring"),
        ("-m hydra/launcher=ray,submitit_local", "takes one value"),
        ("hydra/launcher=submitit_local threads=0", "threads is 0"),
    ],
)
def test_bad_input_gets_one_message_and_starts_nothing(strata_run, tmp_path, bad_models, arguments, message):
    shutil.copytree(bad_models, tmp_path, dirs_exist_ok=True)
    with pytest.raises(StrataError) as refusal:
        strata_run.here(*arguments.split())
    [line] = str(refusal.value).splitlines()
    assert message in line and not (tmp_path / "runs").exists()


def test_the_help_lists_every_shipped_choice(strata_run):
    listed = re.findall(r"(\w+)=(\w+(?:\|\w+)+)", strata_run("--help").out)
    for group in (path for path in shipped("conf").iterdir() if path.is_dir()):
        choices = {choice for name, text in listed if name == group.name for choice in text.split("|")}
        assert choices == {path.stem for path in group.glob("*.yaml")}


def test_a_refusal_is_one_line_on_the_terminal(strata_run):
    assert strata_run("threads=1,2", status=1).err == "error: threads has several values. Add -m to sweep over them.\n"


def test_arms_share_their_automatic_budgets(mixed_file):
    overrides = [f"pack.path={mixed_file}", "device=cpu", "prefill.chunk=8,4096", "tier.swaps=3"]
    small, large = prepare(compose_request(overrides, multirun=True).arms, Machine()).values()
    assert small.plan == replace(large.plan, chunk=8)
    assert "tier.swaps has no effect" in small.warnings[0]


def test_a_request_past_the_trained_context_is_warned_about(tmp_path):
    paths = [tiny_model(tmp_path / f"模型{n}.gguf", metadata={"granitemoe.context_length": n}) for n in (64, 4096)]
    arms = compose_request([f"pack.path={paths[0]},{paths[1]}", "device=cpu"], multirun=True).arms
    short, long = prepare(arms, Machine()).values()
    assert "past the 64 tokens" in short.warnings[0] and not long.warnings
