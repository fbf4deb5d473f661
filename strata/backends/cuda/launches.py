"""Which kernels carry out a step, and with what grid. Experts are in experts.py."""

from typing import NamedTuple

from strata.backends import steps
from strata.backends.cuda.modules import Module
from strata.backends.shapes import ATTENTION_SPLITS, MAX_WINDOW, PROMPT_TOKENS

WARP, THREADS = 32, 256
_MULTIPLY_WARPS, _FEW_ROWS = 4, 4096
_QUERY_ROWS, _ATTENTION_THREADS, _STAGING_BLOCKS = 16, 128, 512  # the first two as in kernels/cuda/attention.cu
_SCORERS, _CHOOSERS, _SCORED_HEADS = 128, 1024, 32  # the first two as in kernels/cuda/indexer.cu

ROWS, CONVOLVE = Module("rows.cu"), Module("convolve.cu")


class Launch(NamedTuple):
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[object, ...]  # each as `steps.packed` takes it


class Tiling(NamedTuple):
    """The rows and tokens that one block multiplies."""

    rows: int
    tokens: int
    tensor_cores: bool = False

    @staticmethod
    def of(tokens: int, *matrices: steps.Matrix) -> "Tiling":
        """Only float32 matrices keep their precision in a prompt."""
        if tokens >= PROMPT_TOKENS and all(matrix.format_name != "F32" for matrix in matrices):
            return Tiling(64, 64, tensor_cores=True)  # as in kernels/cuda/gemm.cuh
        if tokens == 1:  # a row per warp, unless there are rows enough to fill the GPU with two
            return Tiling(8 if any(matrix.rows > _FEW_ROWS for matrix in matrices) else 4, 1)
        return Tiling(8, 4) if tokens <= 4 else Tiling(16, 8)

    def module(self, file: str, **formats: str) -> Module:
        if self.tensor_cores:
            return Module(f"prompt_{file}", tuple(formats.items()))
        shape = {"ROWS": self.rows // _MULTIPLY_WARPS, "TILE": self.tokens, "WARPS": _MULTIPLY_WARPS}
        return Module(file, tuple((shape | formats).items()))

    def bands(self, rows: int) -> int:
        return _blocks(rows, self.rows)

    def tiles(self, tokens: int) -> int:
        return _blocks(tokens, self.tokens)

    @property
    def threads(self) -> int:
        return _MULTIPLY_WARPS * WARP


def deltanet_module(size: int) -> Module:
    return Module("deltanet.cu", (("SIZE", size),))


def _blocks(items: int, per_block: int) -> int:
    return -(-items // per_block)


def launches_of(step: steps.Step) -> list[Launch]:
    match step:
        case steps.Embed():
            module = Tiling.of(1).module("matmul.cu", WEIGHTS=step.table.format_name)
            return [Launch(module, "embed", (step.tokens,), THREADS, (step,))]
        case steps.Norm():
            return [
                Launch(ROWS, "norm_rows", (step.rows,), min(THREADS, WARP * _blocks(step.width, 4 * WARP)), (step,))
            ]
        case steps.Add():
            return [Launch(ROWS, "add", (_blocks(step.values, THREADS),), THREADS, (step,))]
        case steps.Activate():
            return [Launch(ROWS, "activate", (_blocks(step.values, THREADS),), THREADS, (step,))]
        case steps.Spread():
            return [Launch(ROWS, "spread", (_blocks(step.width, THREADS), step.tokens, step.streams), THREADS, (step,))]
        case steps.Merge():
            return [Launch(ROWS, "merge", (_blocks(step.width, THREADS), step.tokens), THREADS, (step,))]
        case steps.Affinity():
            return [Launch(ROWS, "affinity", (step.rows,), THREADS, (step,))]
        case steps.Convolve():
            grid = (_blocks(step.channels, 2 * WARP), _blocks(step.tokens, step.ring))
            return [Launch(CONVOLVE, "convolve", grid, 2 * WARP, (step,))]
        case steps.DeltaNet():
            return [Launch(deltanet_module(step.size), "deltanet", (step.value_heads,), 2 * step.size, (step,))]
        case steps.Select():
            return _select_launches(step)
        case steps.Route():
            return [Launch(ROWS, "route", (step.tokens,), WARP, (step,))]
        case steps.Combine():
            return [Launch(ROWS, "combine", (_blocks(step.width, THREADS), step.tokens), THREADS, (step,))]
        case steps.Matmul():
            tiling = Tiling.of(step.tokens, step.weights[0])
            module = tiling.module("matmul.cu", WEIGHTS=step.weights[0].format_name)
            grid = (sum(tiling.bands(matrix.rows) for matrix in step.weights), tiling.tiles(step.tokens))
            return [Launch(module, "matmul", grid, tiling.threads, (step,))]
        case steps.Attention():
            return _attention_launches(step)
    raise TypeError(f"no kernel for {type(step).__name__}")


def _select_launches(step: steps.Select) -> list[Launch]:
    """A thread's sums, tokens x heads x keys, are in registers. A window has few tokens, so it needs more threads."""
    tokens = 1 if step.tokens == 1 else max(1, min(MAX_WINDOW, _SCORED_HEADS // step.heads))
    keys = 4 if step.tokens >= PROMPT_TOKENS else 1
    module = Module("indexer.cu", (("HEADS", step.heads), ("SIZE", step.size), ("TOKENS", tokens), ("KEYS", keys)))
    launches = [Launch(module, "prepare", (step.tokens,), WARP * _blocks(step.size, WARP), (step,))]
    for start in range(0, step.tokens, step.batch):
        count = min(step.batch, step.tokens - start)
        grid = (_blocks(count, tokens), _blocks(step.max_blocks, keys * _SCORERS))
        launches.append(Launch(module, "score", grid, _SCORERS, (step, start)))
        launches.append(Launch(module, "choose", (count,), _CHOOSERS, (step, start)))
    return launches


def _attention_launches(step: steps.Attention) -> list[Launch]:
    cells, prompt = (("HEAD_SIZE", step.head_size), ("INT8", int(step.cache.int8))), step.tokens >= PROMPT_TOKENS
    cache = Module("kv_cache.cu", cells)
    attention = Module("attention.cu", (*cells, ("PAGE_SIZE", step.cache.page_size), ("PROMPT", int(prompt))))
    by_head, threads = (step.heads, step.tokens), WARP * max(2, _blocks(step.head_size, WARP))
    launches = [Launch(cache, "rotate_and_store", by_head, threads, (step,))]
    if step.staging:
        launches.append(Launch(cache, "stage", (_STAGING_BLOCKS,), THREADS, (step,)))
    elif step.cache.slots:
        launches.append(Launch(cache, "fetch", (step.selection.budget + 1, step.tokens), THREADS, (step,)))

    rows = step.heads // step.kv_heads  # for each token
    if step.selection.blocks or not prompt:
        rows = _QUERY_ROWS * _blocks(rows, _QUERY_ROWS)
    grid = (_blocks(step.tokens * rows, _QUERY_ROWS), step.kv_heads, 1 if prompt else ATTENTION_SPLITS)
    launches.append(Launch(attention, "attend", grid, _ATTENTION_THREADS, (step, rows)))
    if not prompt:
        launches.append(Launch(attention, "join_splits", by_head, step.head_size, (step,)))
    return launches
