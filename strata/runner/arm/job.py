"""A job has all that a child process needs to run one arm, with nothing left to decide."""

import dataclasses
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.backends.structs import Tier
from strata.engine.request import Request
from strata.engine.sampling import Sampler
from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.planner.plan import Plan
from strata.runner.arm.forcing import Forcing
from strata.runner.arm.stamps import agree, model_stamp

PREMISES = ("file_tier", "resident")


@dataclass(frozen=True)
class Turn:
    reply_tokens: int
    anchors: list[int] = field(default_factory=list)  # The server would save a recurrent state at these positions.
    follows: str | None = None  # It is not sent before the request of that name is answered.


@dataclass(frozen=True)
class ServerJob:
    command: list[str]  # It is empty for a server that is running already.
    environment: dict[str, str]
    folder: str  # The command runs there.
    url: str
    model: str
    bodies: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each request's has its messages or its prompt.


@dataclass(frozen=True)
class Job:
    sampler: Sampler
    seeds: list[int]
    max_tokens: int
    warmup_tokens: int
    ignore_eos: bool
    concurrency: int = 1
    premise: str | None = None
    trace: bool = False
    save_profile: str | None = None
    trace_path: str | None = None  # The arm replays this trace. It has no model then, and the stamp is the trace's.
    llamacpp_bin: str | None = None  # The programs in this folder run the arm in strata's place.
    llamacpp_flags: list[str] | None = None  # The user's flags take the place of trials.
    server: ServerJob | None = None  # It runs the arm in strata's place. Of the plan, it has the model at most.

    # The fields below need the model and the machine.
    plan: Plan = field(default_factory=Plan)
    explanation: str = ""  # It says what the planner chose, and why.
    predicts: bool | None = None  # The plan expects lookahead to be on. The fill may change that.
    model_stamp: str = ""
    prompts: dict[str, list[int]] = field(default_factory=dict)  # They are ids, since a template may write the date.
    turns: dict[str, Turn] = field(default_factory=dict)  # In a workload of conversations, each prompt has one.
    host: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    lossy: bool = False
    replay: bool = False  # `workload.replay` asks the sweep to fill in `forced`.
    forced: list[list[int]] | None = None  # Each measured request must emit these ids.
    vram_total: int | None = None  # This and the next two are in bytes.
    vram_reserve: int = 0
    memory_cap: int | None = None
    cap_prefix: list[str] = field(default_factory=list)  # It puts a server under the cap, anew for each process.

    @property
    def is_prompt_only(self) -> bool:
        return self.max_tokens == 1

    @property
    def is_foreign(self) -> bool:
        """Another engine gives no logits, and takes no tokens to emit."""
        return bool(self.llamacpp_bin or self.server)

    @cached_property
    def requests(self) -> list[tuple[str, int]]:
        """Returns the name and the seed of each measured request, in the order in which they run."""
        return [(name, seed) for name in self.prompts for seed in self.seeds]

    @property
    def follows(self) -> list[int | None]:
        """Returns, for each of `requests`, the index of the turn that it follows."""
        indices: dict[str | None, int] = {name: index for index, (name, _) in enumerate(self.requests)}
        return [indices.get(self.turns[name].follows) if self.turns else None for name, _ in self.requests]

    def tokens_of(self, name: str) -> int:
        """Returns the most tokens of that request's answer."""
        return min(self.turns[name].reply_tokens, self.max_tokens) if self.turns else self.max_tokens

    def length_of(self, index: int) -> int:
        """Returns the same for one of `requests`. A forced answer has its own length."""
        return len(self.forced[index]) if self.forced else self.tokens_of(self.requests[index][0])

    def warm_up(self) -> list[Request]:
        """Returns an unmeasured request for each stream, or none. All but the first have one token as their prompt."""
        first = next(iter(self.prompts.values()))
        prompts = [first, *[first[-1:]] * (self.concurrency - 1)] if self.warmup_tokens else []
        return [Request(ids, self.warmup_tokens, self.sampler, self.seeds[0], keep_state=False) for ids in prompts]

    def measured(self, end_ids: Collection[int]) -> Iterator[tuple[str, Request]]:
        """Yields each measured request with its name."""
        for index, (name, seed) in enumerate(self.requests):
            prompt, anchors = self.prompts[name], self.turns[name].anchors if self.turns else ()
            if forced := self.forced and self.forced[index]:
                sampler = Forcing(**asdict(self.sampler), tokens=tuple(forced), first_position=len(prompt))
                yield name, Request(prompt, len(forced), sampler, seed, anchors=anchors)
            else:
                ends = () if self.ignore_eos else end_ids
                yield name, Request(prompt, self.tokens_of(name), self.sampler, seed, ends, anchors=anchors)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Job":
        if "settings" in fields:  # Format 1 has the parts of a plan side by side.
            parts = ("model_path", "profile_path", "tier", "lookahead", "speculation")
            fields["plan"] = fields.pop("settings") | {key: fields.pop(key) for key in parts if key in fields}
            fields["plan"]["tier"].pop("adapt_async", None)
        typed: dict[str, Any] = {"plan": Plan.from_json(fields["plan"]), "sampler": Sampler(**fields["sampler"])}
        typed["turns"] = {name: Turn(**turn) for name, turn in fields.get("turns", {}).items()}
        typed["server"] = fields.get("server") and ServerJob(**fields["server"])
        return Job(**fields | typed)


def fields_of(record: Any) -> dict[str, Any]:
    """It is JSON's `default` for a dataclass. `asdict` would copy each of millions of ids."""
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}


def open_pack(job: Job) -> Pack:
    pack = Pack(Path(job.plan.model_path))
    check_unchanged(job, pack.path, model_stamp(pack))
    return pack


def check_unchanged(job: Job, path: Path, stamp: str) -> None:
    if not agree(stamp, job.model_stamp):
        raise StrataError(
            f"{path} has changed since this sweep began: its size or content differs. "
            "Put the old one back and resume, or start a new sweep."
        )


def check_premise(premise: str | None, tiers: NDArray[np.uint8]) -> None:
    on_file, in_ram = int((tiers == Tier.FILE).sum()), int((tiers == Tier.RAM).sum())
    if premise == "file_tier" and not on_file:
        raise StrataError("This study needs a file tier, but every expert is in VRAM or RAM. Lower memory.ram.")
    if premise == "file_tier" and not in_ram:
        raise StrataError("This study needs experts in RAM beside its file tier, and there are none. Raise memory.ram.")
    if premise == "resident" and on_file:
        raise StrataError(
            f"This study needs every expert in VRAM or RAM, but {on_file:,} are on file. "
            "Raise memory.ram, or use a smaller model."
        )


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that gains each of strata's warnings, for the record."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    log, collector = logging.getLogger("strata"), Collector(logging.WARNING)
    log.addHandler(collector)
    try:
        yield warnings
    finally:
        log.removeHandler(collector)
