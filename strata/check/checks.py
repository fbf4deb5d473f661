"""Runs the checks, and judges each. docs/strata-models.md gives the measurements behind the limits."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from strata.check.llamacpp import ask_llamacpp
from strata.check.probe import Probe, Rows, answer, probe_for
from strata.engine.engine import Engine
from strata.engine.opening import read_model
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.pack.synthetic.script import is_synthetic
from strata.planner.config import EngineConfig
from strata.planner.machine import Machine
from strata.planner.plan import ModelFacts, Plan
from strata.planner.planner import check_machine, propose
from strata.platform.progress import in_progress
from strata.runner.llamacpp.build import Build, probe
from strata.runner.untimed.fidelity import Likeliest, divergence, likeliest
from strata.tiers.budget import Budget

_log = logging.getLogger(__name__)
LEAST_RECALL, MOST_NATS = 0.7, 0.07
_SHORT_PROMPT, _SHORT_ANSWER = 12, 4  # The portable kernels are slow.
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Literal["pass", "FAIL", "error", "skipped"]
    detail: str


@dataclass(frozen=True)
class Checked:
    pack: Pack
    probe: Probe
    plans: list[Plan]  # The last is on the GPU, if that has run.
    findings: list[Finding]
    llamacpp: str | None  # It is the version.

    @property
    def passes(self) -> bool:
        return all(each.outcome in ("pass", "skipped") for each in self.findings)


def check_model(config: EngineConfig, llamacpp: Path | None, machine: Machine) -> Checked:
    """Whatever fails on the CPU raises, since all else is compared with that."""
    if config.tail_skip.amount or config.kv.dtype != "f16":
        raise StrataError("A check needs lossless settings. Leave out kv.dtype and STRATA_ROUTE_TAIL_SKIP.")
    build = probe(llamacpp) if llamacpp else None  # A wrong folder must not wait for a download.
    checks = _Checks(config, read_model(config, machine), machine)
    findings = [checks.recall(), *_attempt("kernels", checks.kernels), *_attempt(checks.other, checks.gpu)]
    if build:
        findings += _attempt("llama.cpp", lambda: checks.llamacpp(build))
    else:
        findings.append(Finding("llama.cpp", "skipped", "engine.bin names no folder with llama-server"))
    return Checked(checks.facts.pack, checks.probe, checks.plans, findings, build.version if build else None)


def recall_of(probe: Probe, rows: Rows) -> float:
    return float(np.mean([row.argmax() == id for id, row in zip(probe.recalled, rows, strict=False)]))


def distance(theirs: list[Likeliest], rows: Rows) -> tuple[float, float]:
    """Returns the mean KL divergence in nats, and the share of positions with the same likeliest token."""
    pairs = list(zip(theirs, rows, strict=True))
    nats = np.mean([divergence(other, row) for other, row in pairs])
    return float(nats), float(np.mean([other.ids[0] == row.argmax() for other, row in pairs]))


class _Checks:
    def __init__(self, config: EngineConfig, facts: ModelFacts, machine: Machine) -> None:
        self.facts, self._machine, self.probe, self.plans = facts, machine, probe_for(facts.pack), list[Plan]()
        context = (len(self.probe.prompt) + self.probe.answer_tokens) // _CONTEXT_STEP * _CONTEXT_STEP + _CONTEXT_STEP
        self._config = replace(config, max_context=context, prompt_cache=False, archive_dir=None)
        self.other = "reference" if config.device == "reference" else "GPU"  # The former takes a GPU's place.
        self._on_cpu = replace(self._config, device="cpu", vram=None, vram_cache=None, pcie_share=None)
        with self._open("Running the model on the CPU", self._on_cpu) as engine:
            self.plans.append(engine.plan)
            self._answer, self._rows = answer(engine, self.probe.prompt, self.probe.recalled, self.probe.answer_tokens)
            self._short = answer(engine, self.probe.prompt[:_SHORT_PROMPT], (), _SHORT_ANSWER)

    def recall(self) -> Finding:
        if is_synthetic(self.facts.pack):
            return Finding("recall", "skipped", "the model is synthetic")
        share = recall_of(self.probe, self._rows)
        detail = f"it repeats {share:.0%} of the tokens of a paragraph, and at least {LEAST_RECALL:.0%} are needed"
        return _judged("recall", share >= LEAST_RECALL, detail)

    def kernels(self) -> Iterator[Finding]:
        plain = replace(self._on_cpu, simd="portable", ram=Budget(0, "slots"), on_file=None)
        with self._open("Running it from its file, with the portable kernels", plain) as engine:
            _, rows = answer(engine, self.probe.prompt[:_SHORT_PROMPT], self._short[0], _SHORT_ANSWER)
        are_equal = np.array_equal(rows, self._short[1])
        detail = f"{self.plans[0].simd} gives {'the' if are_equal else 'other'} bits {'of' if are_equal else 'than'}"
        yield _judged("kernels", are_equal, f"{detail} portable C with every expert on file")

    def gpu(self) -> Iterator[Finding]:
        device = self._config.device or ("cuda" if check_machine(self._config, self._machine) else "cpu")
        if device == "cpu":
            yield Finding("GPU", "skipped", "device=cpu" if self._config.device else str(self._machine.gpu))
            return
        if propose(self._config, self.facts, self._machine).plan.device == "cpu":
            yield Finding("GPU", "skipped", "the model is dense, and does not fit the GPU")
            return
        with self._open(f"Running it on {device}", self._config) as engine:
            self.plans.append(engine.plan)
            _, rows = answer(engine, self.probe.prompt, self._answer, len(self._answer))
        yield self._compared(self.other, list(map(likeliest, rows)))

    def llamacpp(self, build: Build) -> Iterator[Finding]:
        with _step("Running it in llama.cpp"):
            theirs = ask_llamacpp(build, self.plans[0], self.probe, self._answer, self.facts)
        yield self._compared("llama.cpp", theirs.distributions)
        are_equal = theirs.text_ids == self.facts.pack.tokenizer.encode(self.probe.text)
        detail = f"llama.cpp cuts the prompt into {'the same' if are_equal else 'other'} tokens"
        yield _judged("tokenizer", are_equal, detail)

    def _compared(self, check: str, theirs: list[Likeliest]) -> Finding:
        nats, agreement = distance(theirs, self._rows)
        detail = f"KL divergence from the CPU {nats:.2g}, of at most {MOST_NATS}; same top token {agreement:.0%}"
        return _judged(check, nats <= MOST_NATS, detail)

    @contextmanager
    def _open(self, doing: str, config: EngineConfig) -> Iterator[Engine]:
        with _step(doing), Engine(propose(config, self.facts, self._machine).plan, self.facts) as engine:
            yield engine


def _step(doing: str) -> AbstractContextManager[None]:
    """With a large model, each takes minutes."""
    _log.info(f"{doing}.")
    return in_progress(doing)


def _judged(check: str, passes: bool, detail: str) -> Finding:
    return Finding(check, "pass" if passes else "FAIL", detail)


def _attempt(check: str, run: Callable[[], Iterator[Finding]]) -> list[Finding]:
    """An error is just what a report is for, so the other checks go on."""
    try:
        return list(run())
    except StrataError as error:
        return [Finding(check, "error", str(error))]
