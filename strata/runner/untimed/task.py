"""What an untimed pass is asked to do."""

from dataclasses import dataclass

TASK, KEPT_LOGITS = "task.json", "likeliest.npz"  # in its folder


@dataclass(frozen=True)
class Task:
    whole: bool  # whether to go on to the end of each answer
    score_tokens: int  # decode tokens in all, shared evenly among the requests
    reference: str | None = None  # the KEPT_LOGITS of an earlier pass, to compare with. Without it, keep our own.
