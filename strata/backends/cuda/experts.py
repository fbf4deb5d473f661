"""The launches and work buffers with which the GPU computes one layer's experts."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from strata.backends.cuda.launches import MOST_THREADS, THREADS, Launch, absent, thread_for_each
from strata.backends.cuda.modules import Module
from strata.backends.cuda.structs import Count, MoeArgs, Piece, Task, TaskList
from strata.backends.cuda.tiling import NARROW_PROMPT, STRIP, Tiling, suits_tensor_cores
from strata.backends.cuda.transfer import exact_pairs, longest_shared
from strata.backends.limits import MAX_EXPERTS, MAX_WINDOW, PROMPT_TOKENS
from strata.backends.steps import Experts, Matrix, Route
from strata.pack.experts import ExpertLayout
from strata.platform.structs import dtype_of

DISPATCH, HANDOFF, PREFETCH, GROUP = map(Module, ("dispatch.cu", "handoff.cu", "prefetch.cu", "group.cu"))
_TASK_BYTES = dtype_of(Task).itemsize
_LEAST_DISPATCHERS, _COLLECT_BLOCKS = 256, 16
_GATHER_BLOCKS, _AHEAD_BLOCKS = 48, 24  # The second is lower, since a full link slows the dense kernels beside it.


Each = TypeVar("Each")  # It is a Launch, or what has been compiled from one.


class ExpertLaunches(NamedTuple, Generic[Each]):
    """Each list is in order, and empty if the layer has no use for it. branches.py orders them."""

    dispatch: list[Each]
    call_host: list[Each]
    resident: list[Each]
    gather_gate_up: list[Each]
    gather_down: list[Each]
    gathered_gate_up: list[Each]
    gathered_down: list[Each]
    collect: list[Each]  # This needs the host's answer.
    prefetch: list[Each]  # This lists the copies for the next layer.
    gather_ahead: list[Each]


def vram_buffers(moes: Sequence[Experts]) -> dict[str, int]:
    """Returns the bytes of each work buffer in MoeArgs. All of a pass's layers share them."""
    sizes = [(step.tokens * step.top_k, step.parts[0].rows, step.experts) for step in moes]
    pairs, inner, experts = np.max([(1, 1, 1), *sizes], axis=0).tolist()
    tasks = Count.FOR_HOST * experts * _TASK_BYTES
    return {"tasks": tasks, "task_counts": 4 * len(Count), "pairs": 4 * pairs, "hidden": 4 * pairs * inner}


def host_tokens(layout: ExpertLayout, chunk: int) -> int:
    """Returns the most tokens of a pass in which the CPU pool helps."""
    return max(min(chunk, longest_shared(layout.experts, layout.top_k)), PROMPT_TOKENS - 1)


def host_buffers(layout: ExpertLayout, chunk: int) -> dict[str, int]:
    """Returns the bytes of each of MoeArgs' buffers in mapped host memory."""
    tokens, top_k, width = host_tokens(layout, chunk), layout.top_k, layout.width
    return {"host_x": 4 * tokens * width, "host_ids": 4 * tokens * top_k, "host_y": 4 * tokens * top_k * width}


def expert_launches(step: Experts, moe: MoeArgs, route: Route | None) -> ExpertLaunches[Launch]:
    """Without a doorbell, every expert must be in VRAM. Given a `route`, dispatch does that step too."""
    most, threads = min(step.experts, step.tokens * step.top_k), max(thread_for_each(step.experts), _LEAST_DISPATCHERS)

    def tasks(which: Count) -> TaskList:
        return TaskList(moe.tasks + which * step.experts * _TASK_BYTES, moe.task_counts + 4 * which)

    def gather(which: Count, blocks: int, slot_bytes: int, pieces: int) -> Launch:
        return Launch(HANDOFF, "gather", (blocks,), THREADS, (tasks(which), slot_bytes, pieces))

    launches = ExpertLaunches[Launch](*([] for _ in ExpertLaunches._fields))
    arguments = step, moe, route or absent(Route), bool(route)
    launches.dispatch.append(Launch(DISPATCH, "dispatch", (1,), threads, arguments))
    launches.resident.extend(_compute(step, moe, tasks(Count.IN_VRAM), most, 2))
    if moe.staging_slots:
        launches.gather_gate_up.append(gather(Count.OVER_PCIE, _GATHER_BLOCKS, step.cache.slot_bytes, Piece.GATE_UP))
        launches.gather_down.append(gather(Count.OVER_PCIE, _GATHER_BLOCKS, step.cache.slot_bytes, Piece.DOWN))
        gate_up, down = _compute(step, moe, tasks(Count.OVER_PCIE), min(most, moe.staging_slots), 2)
        launches.gathered_gate_up.append(gate_up)
        launches.gathered_down.append(down)
    if moe.bell:
        launches.call_host.append(Launch(HANDOFF, "call_host", (1,), _movers(step), (step, moe)))
        launches.collect.extend(collect_launches(step, moe))
    if step.ahead.scores and step.ahead.cache.slot_count and (step.policy.foresight_budget or step.policy.preloads):
        kernel = "foresight" if step.policy.foresight_budget else "preload"
        launches.prefetch.append(Launch(PREFETCH, kernel, (1,), threads, (step, moe)))
        launches.gather_ahead.append(gather(Count.AHEAD, _AHEAD_BLOCKS, step.ahead.cache.slot_bytes, sum(Piece)))
    return launches


def collect_launches(step: Experts, moe: MoeArgs) -> list[Launch]:
    grid = (min(step.tokens * step.top_k, _COLLECT_BLOCKS),)
    waits = [Launch(HANDOFF, "await_host", (1,), 1, (moe,))] if moe.timeout_ns else []
    return [*waits, Launch(HANDOFF, "collect", grid, _movers(step), (step, moe))]


def _movers(step: Experts) -> int:
    """Returns enough threads for each to make one PCIe load of a row."""
    return min(MOST_THREADS, max(thread_for_each(step.parts[2].rows // 4), THREADS))


def group_launch(step: Experts, moe: MoeArgs, places: int) -> Launch:
    return Launch(GROUP, "group_by_expert", (1,), MAX_EXPERTS, (step, moe, places))


def listed_launches(step: Experts, moe: MoeArgs, first: int, count: int) -> list[Launch]:
    """Returns the launches for a range of grouped tasks. So few tasks need more blocks for a busy expert."""
    return _compute(step, moe, TaskList(moe.tasks + first * _TASK_BYTES), count, 8)


def _compute(step: Experts, moe: MoeArgs, listed: TaskList, tasks: int, busiest: int) -> list[Launch]:
    """In a prompt, an expert with `busiest` times the mean number of tokens still has a block for each tile."""
    gate, up, down = step.parts
    tokens = min(busiest * step.tokens * step.top_k // step.experts + 1, step.tokens)
    is_wide = suits_tensor_cores(step.tokens, step.parts)
    pairs = step.tokens * step.top_k  # A routing table may list one expert at several of a token's ranks.
    listed = listed._replace(exact_pairs=exact_pairs(step.tokens, step.experts, step.top_k) if is_wide else pairs)

    def launches(kernel: str, part: Matrix, rows: int, **formats: str) -> Iterator[Launch]:
        exact = Tiling.of_experts(step.tokens, part.cols, rows), min(tokens, listed.exact_pairs)
        rounded = NARROW_PROMPT._replace(team_rows=STRIP * rows), tokens  # Gate and up take a strip each.
        for tiling, most in [exact] * bool(listed.exact_pairs) + [rounded] * is_wide:
            grid = tiling.bands(part.rows), tasks, tiling.tiles(most) if step.tokens > MAX_WINDOW else 1
            module = tiling.module("experts.cu", BIASED=int(part.bias > 0), **formats)
            yield Launch(module, kernel, grid, tiling.threads, (step, moe, listed))

    return [
        *launches("gate_and_up", gate, 1, GATE_WEIGHTS=gate.format_name, UP_WEIGHTS=up.format_name),
        *launches("down", down, 2, DOWN_WEIGHTS=down.format_name),
    ]
