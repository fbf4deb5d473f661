"""How a matrix product is shared out among blocks and warps, and the module that is compiled for that."""

from typing import NamedTuple

from strata.backends.cuda.modules import Module
from strata.backends.shapes import PROMPT_TOKENS
from strata.backends.steps import Matrix

WARP = 32
_RUN = 8  # weights that a lane loads at a time
_LEAST_WARPS, _MOST_WARPS = 4, 8  # in a block
_MOST_STEPS = 5
_BUSY_WARPS = 4096  # that keep a large GPU's memory busy
_MOST_ROWS = 2
_WIDE_TOKENS = 512


def blocks(items: int, per_block: int) -> int:
    return -(-items // per_block)


class Tiling(NamedTuple):
    """One block's work. kernels/cuda/multiply.cuh and gemm.cuh explain the numbers."""

    team_rows: int
    tokens: int
    warps: int
    team: int = 1
    steps: int = 1
    tensor_cores: bool = False

    @staticmethod
    def of(tokens: int, matrix: Matrix, rows: int, dense: bool = True) -> "Tiling":
        """For `rows` rows in all, of that matrix's format and length."""
        if tokens >= PROMPT_TOKENS and matrix.format_name != "F32":  # which keeps its precision
            wide = dense and tokens >= _WIDE_TOKENS
            return Tiling(16, 128, 8, tensor_cores=True) if wide else Tiling(16, 64, 4, tensor_cores=True)
        # The team sets the order of a sum, so only the length of a row may set the team.
        steps = blocks(matrix.cols, _RUN * WARP)
        team = min(1 << (blocks(steps, _MOST_STEPS) - 1).bit_length(), _MOST_WARPS)
        warps = max(team, _LEAST_WARPS)
        if tokens > 1:
            return Tiling(2, 4, warps, team) if tokens <= 4 else Tiling(4, 8, warps, team)
        team_rows = max((n for n in (2, 4) if n <= _MOST_ROWS and rows * team >= n * _BUSY_WARPS), default=1)
        return Tiling(team_rows, 1, warps, team, min(blocks(steps, team), _MOST_STEPS))

    def module(self, file: str, **formats: str) -> Module:
        shape = {"TILE": self.tokens, "WARPS": self.warps}
        if not self.tensor_cores:
            shape |= {"ROWS": self.team_rows, "TEAM": self.team, "STEPS": self.steps}
        return Module("prompt_" * self.tensor_cores + file, tuple((shape | formats).items()))

    def bands(self, rows: int) -> int:
        return blocks(rows, self.warps // self.team * self.team_rows)

    def tiles(self, tokens: int) -> int:
        return blocks(tokens, self.tokens)

    @property
    def threads(self) -> int:
        return self.warps * WARP
