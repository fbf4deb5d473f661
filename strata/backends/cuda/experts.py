"""One layer's experts on the GPU."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from strata.backends.cuda.cache import Cache
from strata.backends.cuda.launches import MOST_THREADS, THREADS, Launch, thread_for_each
from strata.backends.cuda.modules import Module
from strata.backends.cuda.tiling import Tiling
from strata.backends.shapes import MAX_EXPERTS, MAX_WINDOW
from strata.backends.steps import Experts, Matrix, Route

DISPATCH, HANDOFF, FORESEE, LINE_UP = map(Module, ("dispatch.cu", "handoff.cu", "foresee.cu", "line_up.cu"))
TASK_BYTES, TASK_COUNTS, PAGEABLE = 48, 5, 1  # as in kernels/cuda/split.cuh
_IN_VRAM, _OVER_PCIE, _AHEAD = _LISTS = range(3)
_GATE_UP, _DOWN = 1, 2  # the pieces of an expert, as in kernels/cuda/handoff.cu
_LEAST_DISPATCHERS, _COLLECT_BLOCKS = 256, 16
_GATHER_BLOCKS, _AHEAD_BLOCKS = 48, 24  # copies for the next layer run beside dense kernels, which a full link slows


class TaskList(NamedTuple):
    """As TaskList in kernels/cuda/split.cuh."""

    tasks: int
    counted: int = 0


class Split(NamedTuple):
    """As Split in kernels/cuda/split.cuh."""

    vram: int = 0
    pinned: int = 0
    extents: int = 0
    tasks: int = 0
    task_counts: int = 0
    entries: int = 0
    on_host: int = 0
    hidden: int = 0
    staging: int = 0
    staging_slots: int = 0
    pcie_share: float = 0.0
    cache: Cache = Cache()
    next_cache: Cache = Cache()
    preloads: int = 0
    served: int = 0
    bell: int = 0
    host_x: int = 0
    host_ids: int = 0
    host_y: int = 0
    ring: int = 0
    timeout_ns: int = 0


Each = TypeVar("Each")  # a Launch, or what has been compiled from it


class ExpertLaunches(NamedTuple, Generic[Each]):
    """Each list is in order, and empty if the layer has no use for it. branches.py orders them."""

    dispatch: list[Each]
    ring: list[Each]
    resident: list[Each]
    gather_gate_up: list[Each]
    gather_down: list[Each]
    gathered_gate_up: list[Each]
    gathered_down: list[Each]
    collect: list[Each]  # the wait for the host
    foresee: list[Each]  # lists the copies for the next layer
    gather_ahead: list[Each]


def vram_buffers(moes: Sequence[Experts]) -> dict[str, tuple[int, int]]:
    """The shape of each of a Split's work buffers, which all of a pass's layers share."""
    sizes = [(step.tokens * step.used, step.parts[0].rows, step.experts) for step in moes]
    entries, inner, experts = np.max([(1, 1, 1), *sizes], axis=0).tolist()
    return {
        "tasks": (len(_LISTS) * experts, TASK_BYTES // 4),
        "task_counts": (1, TASK_COUNTS),
        "entries": (entries, 1),
        "on_host": (entries, 1),
        "hidden": (entries, inner),
    }


def host_buffers(tokens: int, used: int, width: int) -> dict[str, tuple[int, int]]:
    """The same in mapped memory, behind the doorbell."""
    return {"host_x": (tokens, width), "host_ids": (tokens * used, 1), "host_y": (tokens * used, width)}


def expert_launches(
    step: Experts, split: Split, route: Route, routes: bool, ahead: Route | None
) -> ExpertLaunches[Launch]:
    """Without a doorbell, every expert must be in VRAM. With `routes`, dispatch does that step too."""
    entries = step.tokens * step.used
    most, threads = min(step.experts, entries), max(thread_for_each(step.experts), _LEAST_DISPATCHERS)

    def tasks(which: int) -> TaskList:
        return TaskList(split.tasks + which * step.experts * TASK_BYTES, split.task_counts + 4 * which)

    def gather(which: int, blocks: int, cache: Cache, pieces: int) -> Launch:
        return Launch(HANDOFF, "gather", (blocks,), THREADS, (tasks(which), cache.slot_bytes, pieces))

    launches = ExpertLaunches[Launch](*([] for _ in ExpertLaunches._fields))
    launches.dispatch.append(Launch(DISPATCH, "dispatch", (1,), threads, (step, split, route, routes)))
    launches.resident.extend(_compute(step, split, tasks(_IN_VRAM), most, 2))
    if split.staging_slots:
        launches.gather_gate_up.append(gather(_OVER_PCIE, _GATHER_BLOCKS, split.cache, _GATE_UP))
        launches.gather_down.append(gather(_OVER_PCIE, _GATHER_BLOCKS, split.cache, _DOWN))
        gate_up, down = _compute(step, split, tasks(_OVER_PCIE), min(most, split.staging_slots), 2)
        launches.gathered_gate_up.append(gate_up)
        launches.gathered_down.append(down)
    if split.bell:
        movers = min(MOST_THREADS, max(thread_for_each(step.parts[2].rows // 4), THREADS))  # one load each, over PCIe
        launches.ring.append(Launch(HANDOFF, "ring", (1,), movers, (step, split)))
        launches.collect.append(Launch(HANDOFF, "collect", (min(entries, _COLLECT_BLOCKS),), movers, (step, split)))
    if ahead and (step.foresight or split.preloads):
        kernel = "invite" if step.foresight else "preload"
        launches.foresee.append(Launch(FORESEE, kernel, (1,), threads, (step, split, ahead)))
        launches.gather_ahead.append(gather(_AHEAD, _AHEAD_BLOCKS, split.next_cache, _GATE_UP | _DOWN))
    return launches


def line_up_launch(step: Experts, split: Split, places: int) -> Launch:
    return Launch(LINE_UP, "line_up", (1,), MAX_EXPERTS, (step, split, places))


def listed_launches(step: Experts, split: Split, first: int, count: int) -> list[Launch]:
    """Computes some of the tasks that `line_up` made. They are few, so one busy expert could keep the GPU waiting."""
    return _compute(step, split, TaskList(split.tasks + first * TASK_BYTES), count, 8)


def _compute(step: Experts, split: Split, listed: TaskList, tasks: int, busiest: int) -> list[Launch]:
    """In a prompt, an expert with `busiest` times the mean number of tokens still has a block for each tile."""
    gate, up, down = step.parts
    tokens = min(busiest * step.tokens * step.used // step.experts + 1, step.tokens)
    exact = next((part for part in step.parts if part.format_name == "F32"), None)  # its expert keeps its precision

    def launch(kernel: str, part: Matrix, **formats: str) -> Launch:
        tiling = Tiling.of(step.tokens, part._replace(format=(exact or part).format), step.used * part.rows, False)
        grid = tiling.bands(part.rows), tasks, tiling.tiles(tokens) if step.tokens > MAX_WINDOW else 1
        return Launch(tiling.module("experts.cu", **formats), kernel, grid, tiling.threads, (step, split, listed))

    return [
        launch("gate_and_up", gate, GATE_WEIGHTS=gate.format_name, UP_WEIGHTS=up.format_name),
        launch("down", down, DOWN_WEIGHTS=down.format_name),
    ]
