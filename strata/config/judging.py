"""Lists the metrics that `compare.metric` can name."""

from collections.abc import Callable
from typing import NamedTuple


class Judged(NamedTuple):
    label: str
    speed: Callable[[float], float]  # It turns the metric into a speed, so that a ratio above 1 is always better.


def _inverse(cost: float) -> float:
    return 1 / cost if cost else 0


JUDGED = {
    "decode_tok_s": Judged("decode tok/s", float),
    "total_tok_s": Judged("total tok/s", float),
    "prompt_tok_s": Judged("prompt tok/s", float),
    "workload_s": Judged("workload s", _inverse),
    "first_token_ms": Judged("first token ms", _inverse),
    "first_token_ms_p99": Judged("first token ms, p99", _inverse),
    # An arm may reuse nothing, but it always computes something, so the ratio is of the computed shares.
    "reused_share": Judged("reused share", lambda share: _inverse(1 - share)),
}
