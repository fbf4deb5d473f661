"""How a matrix product is shared out among blocks and warps, and the module that is compiled for that."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from strata.backends.cuda.modules import Module
from strata.backends.limits import PROMPT_TOKENS
from strata.backends.steps import Matrix
from strata.pack.formats import FORMATS

WARP, STRIP = 32, 16  # An mma takes a strip of rows.
_LANE, _MOST_ROUNDS, _USUAL_RESULTS = 16, 24, 16  # These must match multiply.cuh.
_DENSE_WARPS, _LARGEST_TEAM, _EXPERT_WARPS = 8, 20, 8
_TILE_TOKENS, _HELD_ROWS = 4, 4  # A thread has registers for about this many lanes of inputs, and of weights.
_RESIDENT_WARPS = 20  # A multiprocessor has registers for about this many, and for the next kernel's early start.
_WIDE_WAVES = 2  # With fewer blocks for each multiprocessor, a prompt's narrow tiles are as fast.
_SHARED_INPUTS = 20480  # An experts' block holds this many inputs in all.


def suits_tensor_cores(tokens: int, matrices: Sequence[Matrix]) -> bool:
    """They would round F32."""
    return tokens >= PROMPT_TOKENS and all(matrix.format_name != "F32" for matrix in matrices)


def blocks(items: int, per_block: int) -> int:
    return -(-items // per_block)


class Tiling(NamedTuple):
    """One block's work. kernels/cuda/multiply.cuh, experts.cu and gemm.cuh explain the numbers."""

    team_rows: int
    tokens: int
    warps: int
    team: int = 1
    cols: int = 0
    tensor_cores: bool = False
    rounds: int = 1

    @staticmethod
    def of(tokens: int, matrix: Matrix) -> "Tiling":
        """Chooses a tiling without tensor cores, for dense rows that have this matrix's format and length."""
        # The team sets the order of a sum, so only the length of a row may set the team.
        steps = blocks(matrix.cols, _LANE * WARP * _LARGEST_TEAM)
        team = blocks(matrix.cols, _LANE * WARP * steps)
        held = steps * (2 if FORMATS[matrix.format].block == 1 else 1)
        tile = 1 if tokens == 1 or held > 2 else min(_TILE_TOKENS // steps, _TILE_TOKENS if tokens > 2 else 2)
        return Tiling(max(_HELD_ROWS // held, 1), tile, team * max(_DENSE_WARPS // team, 1), team, matrix.cols)

    def filling(self, multiprocessors: int, tokens: int, rows: tuple[int, ...]) -> "Tiling":
        """Sets the rounds so that the blocks run in as few waves as they can, since each prepares the inputs anew."""
        return _filling(self, multiprocessors * max(_RESIDENT_WARPS // self.warps, 1), self.tiles(tokens), rows)

    @staticmethod
    def of_experts(tokens: int, cols: int, rows: int) -> "Tiling":
        """Chooses one for exact products with an expert's parts of `cols`. Each half of a warp takes `rows` rows."""
        tile = 1 if tokens == 1 else min(_TILE_TOKENS, max(1, _SHARED_INPUTS // cols))
        return Tiling(2 * rows, tile, _EXPERT_WARPS, cols=cols)

    def module(self, file: str, **macros: object) -> Module:
        shape: dict[str, object] = {"TILE": self.tokens, "WARPS": self.warps}
        if not self.tensor_cores:
            shape |= {"ROWS": self.team_rows, "TEAM": self.team, "COLS": self.cols}
        return Module("prompt_" * self.tensor_cores + file, tuple((shape | macros).items()))

    def bands(self, rows: int) -> int:
        return blocks(rows, self.warps // self.team * self.team_rows * self.rounds)

    def tiles(self, tokens: int) -> int:
        return blocks(tokens, self.tokens)

    @property
    def threads(self) -> int:
        return self.warps * WARP


@cache
def _filling(tiling: Tiling, wave: int, tiles: int, rows: tuple[int, ...]) -> Tiling:
    most = _MOST_ROUNDS // blocks(tiling.team_rows * tiling.tokens, _USUAL_RESULTS)
    choices = (tiling._replace(rounds=rounds) for rounds in range(1, most + 1))
    return min(choices, key=lambda each: blocks(sum(map(each.bands, rows)) * tiles, wave))


NARROW_PROMPT = Tiling(2 * STRIP, 64, 4, tensor_cores=True)
_WIDE_PROMPT = Tiling(2 * STRIP, 128, 8, tensor_cores=True)


def prompt_tiling(multiprocessors: int, tokens: int, rows: tuple[int, ...]) -> Tiling:
    """Wide tiles read and decode half as much, but pay only if full ones keep every multiprocessor busy."""
    band = _WIDE_PROMPT.warps * _WIDE_PROMPT.team_rows
    full = sum(each // band for each in rows) * (tokens // _WIDE_PROMPT.tokens)
    return _WIDE_PROMPT if full >= _WIDE_WAVES * multiprocessors else NARROW_PROMPT
