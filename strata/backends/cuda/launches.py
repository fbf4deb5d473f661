"""Which kernels carry out a step, and with what grid. Experts are in experts.py."""

from typing import NamedTuple

from strata.backends import steps
from strata.backends.cuda.modules import Module

WARP, THREADS = 32, 256
_MULTIPLY_WARPS, _ATTENTION_WARPS, _SCORING_BLOCKS = 4, 16, 256

ROWS, CONVOLVE, INDEXER = Module("rows.cu"), Module("convolve.cu"), Module("indexer.cu", (("THREADS", THREADS),))


class Launch(NamedTuple):
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[object, ...]  # each as `steps.packed` takes it


class Tiling(NamedTuple):
    """The rows and tokens that one warp multiplies."""

    rows: int
    tokens: int

    @staticmethod
    def of(tokens: int) -> "Tiling":
        return Tiling(2, 1) if tokens == 1 else Tiling(2, 4) if tokens <= 4 else Tiling(4, 8)

    def module(self, file: str, **formats: str) -> Module:
        return Module(file, (("ROWS", self.rows), ("TILE", self.tokens), ("WARPS", _MULTIPLY_WARPS), *formats.items()))

    def bands(self, rows: int) -> int:
        return _blocks(rows, self.rows * _MULTIPLY_WARPS)

    @property
    def threads(self) -> int:
        return _MULTIPLY_WARPS * WARP


def attention_module(head_size: int) -> Module:
    return Module("attention.cu", (("HEAD_SIZE", head_size), ("WARPS", _ATTENTION_WARPS)))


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
            return [Launch(CONVOLVE, "convolve", (_blocks(step.channels, 2 * WARP),), 2 * WARP, (step,))]
        case steps.DeltaNet():
            return [Launch(deltanet_module(step.size), "deltanet", (step.value_heads,), step.size, (step,))]
        case steps.Select():
            return [
                Launch(INDEXER, "prepare", (step.tokens,), THREADS, (step,)),
                Launch(INDEXER, "score", (_blocks(_SCORING_BLOCKS, step.tokens), step.tokens), THREADS, (step,)),
                Launch(INDEXER, "choose", (step.tokens,), THREADS, (step,)),
            ]
        case steps.Route():
            return [Launch(ROWS, "route", (step.tokens,), WARP, (step,))]
        case steps.Combine():
            return [Launch(ROWS, "combine", (_blocks(step.width, THREADS), step.tokens), THREADS, (step,))]
        case steps.Matmul():
            tiling = Tiling.of(step.tokens)
            module = tiling.module("matmul.cu", WEIGHTS=step.weights[0].format_name)
            grid = (sum(tiling.bands(matrix.rows) for matrix in step.weights), _blocks(step.tokens, tiling.tokens))
            return [Launch(module, "matmul", grid, tiling.threads, (step,))]
        case steps.Attention():
            module = attention_module(step.head_size)
            return [
                Launch(module, "rotate_and_store", (step.heads, step.tokens), step.head_size, (step,)),
                Launch(module, "attend", (step.heads, step.tokens), _ATTENTION_WARPS * WARP, (step,)),
            ]
    raise TypeError(f"no kernel for {type(step).__name__}")
