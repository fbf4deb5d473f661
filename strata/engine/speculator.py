"""Puts a speculation policy to work: finds it the MTP head, hands it timings, and counts."""

import logging
import time
from collections.abc import Sequence

from strata.engine.mtp_drafter import MtpDrafter
from strata.errors import StrataError
from strata.models.model import Model
from strata.models.mtp import MtpHead, read_head
from strata.pack.pack import Pack
from strata.paths import user_path
from strata.policies.speculation import Plain, Speculation
from strata.policies.window_costs import Timing

_log = logging.getLogger(__name__)
_NO_HEAD = "this model has no MTP head"


def head_for(policy: Speculation, pack: Pack, model: Model) -> MtpHead | None:
    """The head that the policy drafts with, if any. Reads no weights."""
    if not policy.uses_head:
        return None
    head = read_head(pack, model, user_path(policy.path) if policy.path else None)
    if head is None and not policy.optional:
        raise _no_head()
    if head is None:
        _log.warning(f"speculation=mtp has no effect: {_NO_HEAD}, so it runs without speculation.")
    return head


def _no_head() -> StrataError:
    return StrataError(
        f"speculation=mtp cannot run: {_NO_HEAD}. Use speculation=lookup, or set speculation.path if its head is "
        "published apart."
    )


class Speculator:
    def __init__(self, policy: Speculation, drafter: MtpDrafter | None) -> None:
        headless = policy.uses_head and drafter is None
        if headless and not policy.optional:
            raise _no_head()
        self.policy, self._drafter = Plain() if headless else policy, drafter
        if self.policy.widest == 1:
            self.decision = f"off: {_NO_HEAD}" if headless else "off"
        else:
            self.decision = f"{type(policy).__name__.lower()}, window {policy.window}"
        self._is_off = type(self.policy) is Plain  # so it needs no timings
        self.counts = {"drafts_offered": 0, "drafts_accepted": 0}

    def draft(self, token: int, position: int, room: int) -> list[int]:
        """A window of at most `room` tokens: `token`, which is to go at `position`, and the drafts."""
        if self._is_off:
            return [token]
        self._started = time.perf_counter()
        most = min(self.policy.widest, room) - 1
        head = self._drafter.drafts(token, position) if self._drafter else iter(())
        drafts = self.policy.draft(max(most, 0), head)
        self._drafted = time.perf_counter()
        return [token, *map(int, drafts[: max(most, 0)])]

    def adapt(self, window: Sequence[int], tokens: Sequence[int]) -> None:
        """`tokens` are what the last drafted window gave."""
        if self._is_off:
            return
        self.counts["drafts_offered"] += len(window) - 1
        self.counts["drafts_accepted"] += sum(draft == token for draft, token in zip(window[1:], tokens, strict=False))
        timing = Timing(len(window), time.perf_counter() - self._drafted, self._drafted - self._started)
        self.policy.observe(tokens, timing)
