"""Puts a speculation policy to work: hands it the MTP head's drafts and the timings, and counts."""

import time
from copy import copy
from itertools import islice

from strata.engine.mtp_drafter import MtpDrafter
from strata.engine.sequence import Sequence
from strata.engine.shares import Share
from strata.policies.speculation import Plain, Speculation
from strata.policies.window_costs import Timing


class Speculator:
    def __init__(self, policy: Speculation, drafter: MtpDrafter | None) -> None:
        headless = policy.uses_head and drafter is None
        self.policy, self._drafter, self._min_p = Plain() if headless else policy, drafter, policy.min_p
        if self.policy.widest == 1:
            self.decision = "off: this model has no MTP head" if headless else "off"
        else:
            self.decision = f"{type(policy).__name__.lower()}, window {policy.window}"
        self._is_off = type(self.policy) is Plain  # It then needs no timings.
        self._policies: dict[int, Speculation] = {}
        self._times: dict[int, tuple[float, float]] = {}  # Each slot's last draft began and ended then.
        self.counts = {"drafts_offered": 0, "drafts_accepted": 0}

    def begin(self, sequence: Sequence, tokens: list[int], min_p: float | None) -> None:
        """The slots past the first get shallow copies of the policy, so all share what it learns."""
        policy = self._policies[sequence.slot] = copy(self.policy) if sequence.slot else self.policy
        policy.min_p = self._min_p if min_p is None else min_p
        policy.begin(tokens)

    def draft(self, sequence: Sequence, token: int, room: int) -> list[int]:
        """Returns a window of at most `room` tokens: `token`, which is to come next, and the drafts."""
        if self._is_off:
            return [token]
        started, most = time.perf_counter(), room - 1
        head = self._drafter.drafts(token, sequence.position, sequence.slot) if self._drafter else ()
        drafts = self._policies[sequence.slot].draft(most, islice(head, most))  # The slot has cells for no more.
        self._times[sequence.slot] = started, time.perf_counter()
        return [token, *map(int, drafts[:most])]

    def adapt(self, sequence: Sequence, window: list[int], tokens: list[int], share: Share, is_shared: bool) -> None:
        """`tokens` are what the sequence's last drafted window gave, in a pass of its own or a shared one."""
        if self._is_off:
            return
        accepted = sum(draft == token for draft, token in zip(window[1:], tokens, strict=False))
        share.add(counts := {"drafts_offered": len(window) - 1, "drafts_accepted": accepted})
        for name, count in counts.items():
            self.counts[name] += count
        started, drafted = self._times[sequence.slot]
        timing = Timing(len(window), time.perf_counter() - drafted, drafted - started, is_shared)
        self._policies[sequence.slot].observe(tokens, timing)
