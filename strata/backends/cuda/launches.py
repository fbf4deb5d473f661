"""Which kernels carry out a step, and with what grid. Experts are in experts.py."""

from typing import NamedTuple

from strata.backends import steps
from strata.backends.cuda.modules import Module
from strata.pack.formats import FORMATS

WARP, THREADS = 32, 256
PROMPT_TOKENS = 64  # from here on a pass has kernels of its own, which round differently
_MULTIPLY_WARPS, _FEW_ROWS, _SCORING_BLOCKS = 4, 4096, 256

ROWS, CONVOLVE, INDEXER = Module("rows.cu"), Module("convolve.cu"), Module("indexer.cu", (("THREADS", THREADS),))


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
        """Float matrices, the routers among them, keep their precision in a prompt too."""
        if tokens >= PROMPT_TOKENS and all(FORMATS[matrix.format].block > 1 for matrix in matrices):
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


def attention_module(head_size: int, warps: int) -> Module:
    return Module("attention.cu", (("HEAD_SIZE", head_size), ("WARPS", warps)))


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
            tiling = Tiling.of(step.tokens, step.weights[0])
            module = tiling.module("matmul.cu", WEIGHTS=step.weights[0].format_name)
            grid = (sum(tiling.bands(matrix.rows) for matrix in step.weights), tiling.tiles(step.tokens))
            return [Launch(module, "matmul", grid, tiling.threads, (step,))]
        case steps.Attention():
            warps = 2 if step.tokens >= PROMPT_TOKENS else 16  # a window has few blocks, so each must be wide
            module = attention_module(step.head_size, warps)
            return [
                Launch(module, "rotate_and_store", (step.heads, step.tokens), step.head_size, (step,)),
                Launch(module, "attend", (step.heads, step.tokens), warps * WARP, (step,)),
            ]
    raise TypeError(f"no kernel for {type(step).__name__}")
