"""strata-models check, with faults planted on one side, and a real llama-server if there is one on PATH."""

import json
import logging
import platform
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.runs import GRANITE
from strata.check import checks
from strata.check.probe import probe_for
from strata.errors import StrataError
from strata.pack.locate import locate
from strata.pack.pack import Pack
from strata.platform import progress
from tests.cli.models_command import strata_models
from tests.models import tiny_model
from tests.runner.test_llamacpp import PROGRAM, needs_llamacpp

SHORT = {"granitemoe.context_length": 384}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("private") / "tiny.gguf", "F16", metadata=SHORT)


@pytest.fixture
def fluent(monkeypatch):
    """Random weights recall nothing."""
    monkeypatch.setattr(checks, "LEAST_RECALL", 0)


def check(model, *overrides):
    status, text = strata_models("check", model, "threads=1", *overrides)
    return status, dict(re.findall(r"^\| ([\w.]+) \| (\w+) \|", text, re.M)[1:]), text


def test_nonsense_fails_without_a_gpu_or_a_second_engine(model):
    status, results, text = check(model, "device=cpu")
    assert results == {"recall": "FAIL", "kernels": "pass", "GPU": "skipped", "llama.cpp": "skipped"}
    assert status == 1 and text.startswith("**FAIL** (recall).")
    assert all(f"- {label}: " in text for label in ("Model", "Machine", "Disk", "Software")) and "tiny.gguf" in text
    assert model.parent.name not in text and f" {platform.node()} " not in text


def test_recall_counts_the_paragraphs_tokens_alone(model):
    probe = probe_for(Pack(model))
    rows = list(np.eye(301, dtype=np.float32)[[*probe.recalled[:48], *[0] * 100]])
    assert checks.recall_of(probe, rows) == 48 / 64


def test_the_prompt_is_longer_than_a_sliding_window(mixed_file):
    (pack := Pack(mixed_file)).metadata["granitemoe.attention.sliding_window"] = 3000
    assert 3000 < len(probe_for(pack).prompt) < 3300
    del pack.metadata["tokenizer.chat_template"]
    assert 3000 < len(probe_for(pack).prompt) < 3300


@pytest.mark.parametrize(
    ("plant", "outcomes"),
    [
        (lambda plan: plan, ("pass", "pass")),
        (lambda plan: replace(plan, skip_rank=1) if plan.simd == "portable" else plan, ("FAIL", "pass")),
        (lambda plan: replace(plan, skip_rank=1) if plan.device == "reference" else plan, ("pass", "FAIL")),
        (lambda plan: replace(plan, max_context=64) if plan.device == "reference" else plan, ("pass", "error")),
    ],
)
def test_a_fault_on_one_path_fails_that_check(model, fluent, monkeypatch, plant, outcomes):
    """The reference backend takes the GPU's place."""
    monkeypatch.setattr(checks, "Engine", lambda plan, facts, real=checks.Engine: real(plant(plan), facts))
    status, results, text = check(model, "device=reference")
    assert (results["kernels"], results["reference"]) == outcomes
    verdict = "FAIL" if "FAIL" in outcomes else "INCOMPLETE" if "error" in outcomes else "PASS"
    assert text.startswith(f"**{verdict}**") and status == (verdict != "PASS")


@needs_llamacpp
def test_every_step_says_that_it_goes_on(model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "strata")
    monkeypatch.setattr(progress, "_FIRST_S", 1e-4)
    check(model, "device=cpu", f"engine.bin={PROGRAM.parent}")
    steps = [line for line in caplog.messages if line.startswith("Running") and "so far" not in line]
    assert len(steps) == 3 and all(f"{step[:-1]}: 0 s so far." in caplog.messages for step in steps)


@needs_llamacpp
def test_llamacpp_agrees_until_strata_misreads_the_file(model, fluent, monkeypatch):
    status, results, text = check(model, "device=cpu", f"engine.bin={PROGRAM.parent}")
    assert (status, results["llama.cpp"], results["tokenizer"]) == (0, "pass", "pass") and "- llama.cpp: " in text

    def misread(path):
        (pack := Pack(path)).metadata.update({"granitemoe.expert_used_count": 2, "tokenizer.ggml.merges": ["t h"]})
        return pack

    monkeypatch.setattr("strata.engine.opening.Pack", misread)
    status, results, _ = check(model, "device=cpu", f"engine.bin={PROGRAM.parent}")
    assert (status, results["kernels"], results["llama.cpp"], results["tokenizer"]) == (1, "pass", "FAIL", "FAIL")


@needs_llamacpp
@pytest.mark.granite
def test_the_text_avoids_the_one_known_difference_between_the_tokenizers():
    text = probe_for(pack := Pack(locate(GRANITE))).text
    flags = ["--model", pack.path, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    theirs = subprocess.check_output([PROGRAM.with_name("llama-tokenize"), *flags], input=text.encode())
    assert json.loads(theirs) == pack.tokenizer.encode(text)


@needs_llamacpp
def test_a_file_that_llamacpp_cannot_load_is_no_pass(tmp_path, fluent):
    model = tiny_model(tmp_path / "odd.gguf", metadata=SHORT | {"general.name": 3})
    status, results, text = check(model, "device=cpu", f"engine.bin={PROGRAM.parent}")
    assert (
        (status, results["llama.cpp"]) == (1, "error") and "llama-server exited" in text and str(tmp_path) not in text
    )


@pytest.mark.parametrize(("override", "message"), [("engine.bin=absent", "holds no"), ("kv.dtype=int8", "lossless")])
def test_bad_settings_are_refused_before_the_model_is_looked_for(override, message):
    with pytest.raises(StrataError, match=message):
        strata_models("check", "absent.gguf", override)
