"""Fuses neighbouring steps of a window into one kernel, since a small kernel costs far more than its arithmetic.

Each still writes all of its steps' outputs, with the same bits. Their buffers must be apart, as a window's are.
"""

from collections.abc import Iterator, Sequence

from strata.backends.cuda.launches import Launch, deltanet_launch, launches_of, matmul_launch, norm_launch
from strata.backends.cuda.tiling import WARP, Tiling
from strata.backends.limits import PROMPT_TOKENS
from strata.backends.steps import Activate, Add, Convolve, DeltaNet, GatedBroadcast, GatedSum, Matmul, Norm, Step

_LONGEST = 4


def fused_launches(steps: Sequence[Step], multiprocessors: int) -> Iterator[Launch]:
    first = 0
    while first < len(steps):
        count, launches = _leading(steps[first : first + _LONGEST], multiprocessors)
        yield from launches
        first += count


def _leading(steps: Sequence[Step], multiprocessors: int) -> tuple[int, list[Launch]]:
    """Returns how many of the first steps go together, and their launches."""
    match steps:
        case [Matmul() as product, *_] if product.tokens >= PROMPT_TOKENS:  # The kernels for tensor cores fuse nothing.
            pass
        case [GatedBroadcast() as wide, Norm() as norm, *_] if _norms(
            norm, wide.y, wide.tokens * wide.streams, wide.width
        ):
            return 2, [norm_launch(norm, wide)]
        case [Add() as add, Norm() as norm, *_] if _norms(norm, add.y, add.values // norm.width, norm.width):
            wide = GatedBroadcast(add.x, add.update, 0, add.y, norm.rows, 1, norm.width, add.scale)
            return 2, [norm_launch(norm, wide)]
        case [Matmul() as product, Activate(factor=0) as then, *_] if (then.x, then.values) in _outputs(product):
            return 2, [matmul_launch(product, then, multiprocessors)]
        case [Matmul() as product, GatedSum() as summed, *_] if launch := _summing(product, summed, multiprocessors):
            return 2, [launch]
        case [Convolve() as before, DeltaNet() as step, Norm(weight_rows=1) as norm, Activate() as gate] if (
            (before.y, norm.y) == (step.qkv, gate.factor)
            and _norms(norm, step.y, step.tokens * step.value_heads, step.size)
            and gate.x not in (before.y, step.y, norm.y)
            and gate.values == norm.rows * norm.width
        ):
            return 4, [deltanet_launch(step, before, norm, gate)]
    return 1, launches_of(steps[0], multiprocessors)


def _norms(norm: Norm, x: int, rows: int, width: int) -> bool:
    return (norm.x, norm.rows, norm.width) == (x, rows, width)


def _outputs(product: Matmul) -> list[tuple[int, int]]:
    """Returns the address and the number of values of each output."""
    return [(y, product.tokens * matrix.rows) for y, matrix in zip(product.y, product.weights, strict=True) if y]


def _summing(product: Matmul, summed: GatedSum, multiprocessors: int) -> Launch | None:
    matrix = product.weights[0]
    tiling = Tiling.of(product.tokens, matrix)._replace(team_rows=summed.streams)
    is_logits = _outputs(product) == [(summed.logits, summed.tokens * summed.streams * summed.width)]
    if (
        not is_logits
        or matrix.bias
        or summed.tokens != product.tokens
        or summed.x == summed.logits
        or summed.streams * tiling.tokens > WARP
    ):
        return None
    tiling = tiling.filling(multiprocessors, product.tokens, (matrix.rows,))
    module = tiling.module("matmul.cu", WEIGHTS=matrix.format_name, GATED_SUM=1)
    grid = tiling.tiles(product.tokens), tiling.bands(matrix.rows)
    return Launch(module, "matmul_and_sum", grid, tiling.threads, (product, summed, tiling.rounds))
