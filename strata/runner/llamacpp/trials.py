"""Finds llama.cpp's best flags by trying them, once for each build, model, machine and settings."""

import hashlib
import json
from pathlib import Path

from strata.errors import StrataError
from strata.paths import cached
from strata.runner.arm.job import Job
from strata.runner.llamacpp.build import Build
from strata.runner.llamacpp.completion import ask
from strata.runner.llamacpp.flags import Candidate, Flags, words
from strata.runner.llamacpp.server import Server
from strata.runner.method.page_cache import evict

FORMAT = 1
_SMALLER_BATCHES = (2048, 512)  # tokens, for when its buffers for strata's prompt chunk do not fit the GPU
_TOKENS, _PASSES = 48, 3  # the first pass fills the caches


def fastest(
    build: Build, job: Job, common: Flags, candidates: list[Candidate], files: list[Path]
) -> tuple[Candidate, str]:
    """The one that decodes fastest, and why. `files` are the model's."""
    batches = [job.settings.chunk, *(size for size in _SMALLER_BATCHES if size < job.settings.chunk)]
    if len(candidates) == len(batches) == 1:
        return candidates[0], "No other flags suit these budgets."

    def try_all(path: Path) -> None:
        for batch in batches:
            outcomes = [_trial(build, job, common | each.flags | {"--ubatch-size": str(batch)}) for each in candidates]
            if any(speeds := [0 if isinstance(outcome, str) else outcome for outcome in outcomes]):
                path.write_text(json.dumps({"batch": batch, "speeds": speeds}))
                evict(files)  # the timed load is to start as cold as any other
                return
        raise StrataError(str(outcomes[-1]))

    machine = [job.host.get(fact) for fact in ("name", "cpu", "gpu")]
    facts = [build.version, str(build.program), build.program.stat().st_mtime_ns, job.model_stamp, machine, common]
    key = json.dumps([*facts, [candidate.flags for candidate in candidates], max(map(len, job.prompts.values()))])
    path = cached(f"llamacpp-v{FORMAT}/{hashlib.sha256(key.encode()).hexdigest()[:24]}.json", try_all)
    stored = json.loads(path.read_text())
    batch, speeds = stored["batch"], stored["speeds"]
    best = candidates[speeds.index(max(speeds))]
    if batch < job.settings.chunk:
        warning = f"llama.cpp cannot run with a prompt chunk of {job.settings.chunk:,} tokens, so it has {batch:,}."
        best = Candidate(best.flags | {"--ubatch-size": str(batch)}, [*best.warnings, warning])
    trials = (
        f"{' '.join(words(candidate.flags))} ({f'{speed:.1f} tok/s' if speed else 'failed'})"
        for candidate, speed in zip(candidates, speeds, strict=True)
    )
    return best, f"The fastest of: {'; '.join(trials)}."


def _trial(build: Build, job: Job, flags: Flags) -> float | str:
    """Decode tokens per second, or why there are none."""
    prompts = sorted(job.prompts.values(), key=len, reverse=True)
    length = max(2, min(_TOKENS, job.settings.max_context - len(prompts[0])))
    try:
        with Server(build.program, flags) as server:
            # Another prompt each time, or an expert cache would hold just what comes next.
            answers = [ask(server, job, prompts[-number % len(prompts)], 0, length) for number in range(_PASSES)]
    except StrataError as error:
        return str(error)
    return sum(a.decode_tokens for a in answers[1:]) / sum(a.decode_s for a in answers[1:])
