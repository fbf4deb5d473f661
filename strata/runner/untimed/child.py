"""One untimed pass, in a process of its own: generates or is fed tokens, and keeps or compares their logits."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.engine.engine import Engine
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.paths import replacing
from strata.runner.child import open_engine
from strata.runner.job import Job
from strata.runner.untimed.fidelity import Likeliest, divergence, likeliest
from strata.runner.untimed.task import KEPT_LOGITS, TASK, Task

_PR_SET_PDEATHSIG = 1


def run_pass(job: Job, task: Task, folder: Path) -> dict[str, Any]:
    requests = [(prompt, seed) for prompt in job.prompts.values() for seed in job.seeds]
    quotas = [len(range(index, task.score_tokens, len(requests))) for index in range(len(requests))]
    pack = Pack(Path(job.model_path))
    end_ids = () if job.ignore_eos else pack.tokenizer.end_ids
    tally = _Comparer(Path(task.reference)) if task.reference else _Keeper(folder / KEPT_LOGITS)
    answers: list[list[int]] = [[] for _ in requests]
    with open_engine(job, pack) as engine:
        if job.warmup_tokens:  # it moves experts, and what tail skip drops depends on where they are
            list(engine.generate(requests[0][0], job.warmup_tokens, job.sampler, job.seeds[0]))
        for index, ((prompt, seed), quota) in enumerate(zip(requests, quotas, strict=True)):
            answer = answers[index]
            if not (task.whole or quota):
                continue
            for token, logits in _decode(engine, job, prompt, seed, job.forced[index] if job.forced else None, end_ids):
                if 0 < len(answer) <= quota:  # the first token is the prompt's work, and not decode's
                    tally.add(logits)
                answer.append(token)
                if not task.whole and len(answer) > quota:
                    break
    return {"answers": answers, **tally.close()}


def _decode(
    engine: Engine, job: Job, prompt: list[int], seed: int, forced: list[int] | None, end_ids: Collection[int]
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Each token of an answer, with the logits before it."""
    engine.position = 0
    logits = engine.prefill(prompt)
    for count in range(1, job.max_tokens + 1):
        token = forced[count - 1] if forced else job.sampler.pick(logits, seed, engine.position)
        yield token, logits
        if count == len(forced) if forced else count == job.max_tokens or token in end_ids:
            return
        [logits] = engine.window([token])
        engine.commit(1)


class _Keeper:
    def __init__(self, path: Path) -> None:
        self._path, self._vocabulary = path, 0
        self._kept: list[Likeliest] = []

    def add(self, logits: NDArray[np.float32]) -> None:
        self._vocabulary = logits.size
        self._kept.append(likeliest(logits))

    def close(self) -> dict[str, Any]:
        ids, log_p = [each.ids for each in self._kept], [each.log_p for each in self._kept]
        np.savez(self._path, ids=ids, log_p=log_p, vocabulary=self._vocabulary)
        return {"scored_tokens": len(self._kept)}


class _Comparer:
    def __init__(self, path: Path) -> None:
        with np.load(path) as kept:
            self._references, self._vocabulary = map(Likeliest, kept["ids"], kept["log_p"]), int(kept["vocabulary"])
        self._scores: list[tuple[float, bool]] = []

    def add(self, logits: NDArray[np.float32]) -> None:
        if logits.size != self._vocabulary:
            raise StrataError(f"Its vocabulary has {logits.size:,} tokens, and the other's {self._vocabulary:,}.")
        if not np.isfinite(logits).all():
            raise StrataError("Its logits are not finite.")
        reference = next(self._references)
        self._scores.append((divergence(reference, logits), logits.argmax() == reference.ids[0]))

    def close(self) -> dict[str, Any]:
        kl, agreement = np.mean(self._scores, axis=0).tolist()
        return {"kl_divergence": kl, "top1_agreement": agreement, "scored_tokens": len(self._scores)}


def main(folder: Path, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        return
    job, task = (json.loads((folder / name).read_text()) for name in ("job.json", TASK))
    try:
        outcome = run_pass(Job.from_json(job), Task(**task), folder)
    except StrataError as error:
        outcome = {"error": str(error)}
    with replacing(folder / "outcome.json") as path:
        path.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
