"""Chooses the kernels and the grid for each step. experts.py does that for the experts."""

from functools import cache
from typing import NamedTuple

from strata.backends import steps
from strata.backends.cuda.modules import Module
from strata.backends.cuda.tiling import WARP, Tiling, blocks, prompt_tiling, suits_tensor_cores
from strata.backends.limits import ATTENTION_SPLITS, HEAD_PART, KV_GROUP, MAX_WINDOW, PROMPT_TOKENS
from strata.platform.structs import dtype_of

THREADS, MOST_THREADS = 256, 1024
_QUERY_ROWS, _ATTENTION_THREADS, _STAGING_BLOCKS = 16, 128, 512  # The first two must match attention.cu and latent.cu.
_SCORERS, _CHOOSERS, _SCORED_HEADS = 128, 1024, 32  # The first two must match indexer.cu.

ROWS, CONVOLVE, STREAMS = Module("rows.cu"), Module("convolve.cu"), Module("streams.cu")


class Launch(NamedTuple):
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[object, ...]  # Each is a struct or a number, as `packed` takes it.


@cache
def absent(kind: type[steps.Step]) -> tuple[int, ...]:
    """Returns a struct of zeros, which tells a kernel that no such step is fused into it."""
    return (0,) * (dtype_of(kind).itemsize // 8)


def launches_of(step: steps.Step, multiprocessors: int) -> list[Launch]:
    match step:
        case steps.Embed():
            module = Module("embed.cu", (("WEIGHTS", step.table.format_name),))
            return [Launch(module, "embed", (step.tokens,), THREADS, (step,))]
        case steps.Norm():
            return [norm_launch(step, absent(steps.GatedBroadcast))]
        case steps.Add():
            return [Launch(ROWS, "add", (blocks(step.values, THREADS),), THREADS, (step,))]
        case steps.Activate():
            return [Launch(ROWS, "activate", (blocks(step.values, THREADS),), THREADS, (step,))]
        case steps.Concat():
            return [Launch(ROWS, "concat", (blocks(step.rows * sum(step.widths), 4 * THREADS),), THREADS, (step,))]
        case steps.GatedBroadcast():
            grid = blocks(step.width, THREADS), step.tokens, step.streams
            return [Launch(ROWS, "gated_broadcast", grid, THREADS, (step,))]
        case steps.GatedSum():
            return [Launch(ROWS, "gated_sum", (blocks(step.width, THREADS), step.tokens), THREADS, (step,))]
        case steps.StreamDot():
            return [Launch(ROWS, "stream_dot", (step.rows,), THREADS, (step,))]
        case steps.ReadStreams():
            slices = blocks(step.width, 4 * THREADS) + bool(step.weights)
            return [Launch(STREAMS, "read_streams", (slices, step.tokens), THREADS, (step,))]
        case steps.WriteStreams():
            return [Launch(STREAMS, "write_streams", (blocks(step.width, 4 * THREADS), step.tokens), THREADS, (step,))]
        case steps.Compress():
            grid = (blocks(step.size, WARP), blocks(step.tokens, step.history_length), step.batch.sequences)
            return [Launch(CONVOLVE, "compress", grid, WARP, (step,))]
        case steps.Convolve():
            grid = (blocks(step.channels, 8 * WARP), blocks(step.tokens, step.history_length), step.batch.sequences)
            return [Launch(CONVOLVE, "convolve", grid, 2 * WARP, (step,))]
        case steps.DeltaNet():
            return [deltanet_launch(step)]
        case steps.Select():
            return _select_launches(step)
        case steps.Route():
            return [Launch(ROWS, "route", (step.tokens,), thread_for_each(step.experts), (step,))]
        case steps.Combine():
            return [Launch(ROWS, "combine", (blocks(step.width, THREADS), step.tokens), THREADS, (step,))]
        case steps.Matmul():
            return [matmul_launch(step, absent(steps.Activate), multiprocessors)]
        case steps.GroupedMatmul():
            return [matmul_launch(step.first, absent(steps.Activate), multiprocessors, step.groups)]
        case steps.Attention():
            return _attention_launches(step)
        case steps.LatentAttention():
            return _latent_launches(step)
    raise TypeError(f"no kernel for {type(step).__name__}")


def thread_for_each(count: int) -> int:
    return WARP * blocks(count, WARP)


def norm_launch(step: steps.Norm, before: tuple[object, ...]) -> Launch:
    return Launch(ROWS, "norm_rows", (step.rows,), min(MOST_THREADS, thread_for_each(step.width // 4)), (step, before))


def deltanet_launch(step: steps.DeltaNet, *around: steps.Step) -> Launch:
    module = Module(
        "deltanet.cu", (("SIZE", step.size), ("FUSED", int(bool(around))), ("BY_CHANNEL", int(step.by_channel)))
    )
    others = around or map(absent, (steps.Convolve, steps.Norm, steps.Activate))
    return Launch(module, "deltanet", (step.value_heads, step.batch.sequences), 2 * step.size, (step, *others))


def matmul_launch(step: steps.Matmul, then: tuple[object, ...], multiprocessors: int, groups: int = 1) -> Launch:
    matrix, rows = step.weights[0], tuple(each.rows for each in step.weights)
    if suits_tensor_cores(step.tokens, [matrix]):
        tiling = prompt_tiling(multiprocessors, step.tokens, rows * groups)
    else:
        tiling = Tiling.of(step.tokens, matrix).filling(multiprocessors, step.tokens, rows * groups)
    module = tiling.module("matmul.cu", WEIGHTS=matrix.format_name, GROUPS=groups)
    tiles, bands = tiling.tiles(step.tokens), sum(map(tiling.bands, rows))
    if tiling.tensor_cores:
        return Launch(module, "matmul", (bands, tiles, groups), tiling.threads, (step,))
    return Launch(module, "matmul", (tiles, bands, groups), tiling.threads, (step, then, tiling.rounds))


def _select_launches(step: steps.Select) -> list[Launch]:
    """A thread's sums, tokens x heads x keys, are in registers. A window has few tokens, so it needs more threads."""
    tokens = 1 if step.tokens == 1 or step.batch.sequences > 1 else max(1, min(MAX_WINDOW, _SCORED_HEADS // step.heads))
    keys = (4 if step.heads <= _SCORED_HEADS else 2) if step.tokens >= PROMPT_TOKENS else 1
    sizes = ("HEADS", step.heads), ("SIZE", step.size), ("TOKENS", tokens), ("KEYS", keys)
    module = Module("indexer.cu", (*sizes, ("WEIGHTED", int(bool(step.weights)))))
    if step.weights:
        launches = [Launch(module, "prepare_pooled", (step.tokens, step.heads), step.size // 2, (step,))]
    else:
        launches = [Launch(module, "prepare", (step.tokens,), thread_for_each(step.size), (step,))]
    for start in range(0, step.tokens, step.score_rows):
        count = min(step.score_rows, step.tokens - start)
        grid = (blocks(count, tokens), blocks(step.max_blocks, keys * _SCORERS))
        launches.append(Launch(module, "score", grid, _SCORERS, (step, start)))
        launches.append(Launch(module, "choose", (count,), _CHOOSERS, (step, start)))
    return launches


def _attention_launches(step: steps.Attention) -> list[Launch]:
    cells, prompt = (("HEAD_SIZE", step.head_size), ("INT8", int(step.cache.int8))), step.tokens >= PROMPT_TOKENS
    cache = Module("kv_cache.cu", cells)
    macros = ("PAGE_SIZE", step.cache.page_size), ("PROMPT", int(prompt)), ("SLIDES", int(step.window > 0))
    attention = Module("attention.cu", cells + macros)
    by_head, threads = (step.heads, step.tokens), WARP * max(2, blocks(step.head_size, WARP))
    launches = [Launch(cache, "rotate_and_store", by_head, threads, (step,))]
    if step.staging:
        launches.append(Launch(cache, "stage", (_STAGING_BLOCKS,), THREADS, (step,)))
    elif step.cache.resident:
        launches.append(Launch(cache, "fetch", (step.selection.budget + 1, step.tokens), THREADS, (step,)))

    rows = step.heads // step.kv_heads  # Each token has this many.
    if step.selection.blocks or not prompt:
        rows = _QUERY_ROWS * blocks(rows, _QUERY_ROWS)
    parts = blocks(step.head_size, HEAD_PART)
    grid = (blocks(step.tokens * rows, _QUERY_ROWS) * parts, step.kv_heads, 1 if prompt else ATTENTION_SPLITS)
    launches.append(Launch(attention, "attend", grid, _ATTENTION_THREADS, (step, rows)))
    if not prompt:
        launches.append(Launch(attention, "join_splits", by_head, step.head_size, (step,)))
    return launches


def _latent_launches(step: steps.LatentAttention) -> list[Launch]:
    prompt = step.tokens >= PROMPT_TOKENS
    sizes = ("HEAD_SIZE", step.head_size), ("VALUE_SIZE", step.value_size)
    module = Module("latent.cu", (*sizes, ("INT8", int(step.int8)), ("PROMPT", int(prompt))))
    grid = blocks(step.heads, _QUERY_ROWS), step.tokens, 1 if prompt else ATTENTION_SPLITS
    launches = [
        Launch(module, "store", (step.tokens,), WARP * blocks(step.head_size, KV_GROUP), (step,)),
        Launch(module, "attend", grid, _ATTENTION_THREADS, (step,)),
    ]
    if not prompt:
        launches.append(Launch(module, "join_splits", (step.heads, step.tokens), step.value_size // 2, (step,)))
    return launches
