"""The benchmarks' command lines. What they measure is not tested."""

import sys

import pytest

from benchmarks import false_verdicts, long_context, random_model, speculation
from benchmarks.runs import strata_run
from strata.planner.machine import Machine
from tests.sweeps import findings_of, results_of, sweep_of


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("mine.gguf", 2), ("absent/new.gguf", 2)])
def test_the_random_model_goes_only_into_a_new_file(tmp_path, monkeypatch, argument, status):
    (mine := tmp_path / "mine.gguf").write_text("weights")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["random_model", argument])
    with pytest.raises(SystemExit) as ending:
        random_model.main()
    assert (ending.value.code, list(tmp_path.iterdir()), mine.read_text()) == (status, [mine], "weights")


def test_with_no_gpu_the_long_context_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr(Machine, "gpu", "no driver")
    monkeypatch.setattr(sys, "argv", ["long_context"])
    with pytest.raises(SystemExit):
        long_context.main()
    assert "no driver. `--device cpu" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "pack"), [("threads=1", ["pack=synthetic"]), ("pack.path=a.gguf", [])])
def test_widths_needs_a_model_with_a_head(monkeypatch, given, pack):
    commands = []
    monkeypatch.setattr(speculation, "compare", lambda *arguments: commands.append(arguments[3:]) or [])
    speculation.widths(["2"], "speculation=none", [given])
    assert commands == [(*pack, given)]


def test_a_refused_command_ends_a_benchmark_with_no_traceback():
    with pytest.raises(SystemExit, match="strata-run failed"):
        strata_run("--no-such-option")


@pytest.mark.parametrize(("speed", "verdict"), [(10, "unclear"), (12, "faster"), (8, "slower")])
def test_false_verdicts_are_counted_as_a_sweep_gives_them(tmp_path, speed, verdict):
    results = results_of(sweep := sweep_of(["a", "b"]), [10, speed], rounds=4)
    for result in results:
        result.metrics["workload_s"] = 1 / result.metrics["decode_tok_s"]
    assert set(false_verdicts.verdicts_of(findings_of(tmp_path, sweep, results)).values()) == {verdict}
    assert false_verdicts.too_many(200) == 16
