"""Answers the line protocol's requests with an engine, one at a time and in order."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from queue import SimpleQueue
from typing import BinaryIO

from strata.engine.engine import Engine
from strata.engine.protocol import Parser, Request
from strata.engine.sampling import Penalised, Penalties
from strata.engine.settings import Settings
from strata.errors import StrataError
from strata.tiers.budget import tier_bytes
from strata.tiers.residency import Tier

_log = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


class _Inbox:
    """Reads on a thread of its own, so that a STOP arrives while a request runs."""

    def __init__(self, parser: Parser, stream: BinaryIO) -> None:
        self._queue = SimpleQueue[Request | StrataError | None]()
        self._stops = deque[threading.Event]()  # of the requests that are not done, oldest first
        threading.Thread(target=self._read, args=(parser, stream), name="inbox", daemon=True).start()

    def take(self) -> Request | StrataError | None:
        return self._queue.get()

    def check_stop(self) -> None:
        if self._stops[0].is_set():
            raise _Stopped

    def done(self) -> None:
        """Before the client hears of it, so that its next STOP is for its next request."""
        self._stops.popleft()

    def _read(self, parser: Parser, stream: BinaryIO) -> None:
        try:
            for line in parser.lines(stream):
                if line == "QUIT":
                    break
                if line == "STOP":
                    with suppress(IndexError):
                        self._stops[0].set()
                else:
                    self._queue.put(line if isinstance(line, StrataError) else self._parsed(parser, line))
        finally:
            self._queue.put(None)

    def _parsed(self, parser: Parser, line: str) -> Request | StrataError:
        try:
            request = parser.request(line)
        except StrataError as error:
            return error
        self._stops.append(threading.Event())
        return request


@dataclass
class _Tally:
    """Of one request. Its prompt lasts until the first token."""

    started: float
    generated: int = 0
    prompt_read: int = 0
    first_token_at: float | None = None
    before_decode: dict[str, float] = field(default_factory=dict)


class Server:
    def __init__(self, engine: Engine, settings: Settings, end_ids: Collection[int], replies: BinaryIO) -> None:
        self._engine, self._settings, self._end_ids, self._replies = engine, settings, end_ids, replies
        self._policy = engine.speculator.policy
        self._min_p = self._policy.min_p

    def serve(self, parser: Parser, requests: BinaryIO, facts: dict[str, object]) -> None:
        """Until QUIT or the end of the input. `facts` join the INFO line."""
        self._say("INFO", *(f"{key}={value}" for key, value in (self._info() | facts).items()))
        self._say("READY", self._settings.max_context, "stop")
        self._inbox = _Inbox(parser, requests)
        while (request := self._inbox.take()) is not None:
            if isinstance(request, StrataError):
                self._refuse(request)
                continue
            try:
                self._answer(request)
            except StrataError as error:  # the request was sound, so the engine is not
                self._refuse(error)
                raise

    def _answer(self, request: Request) -> None:
        self._apply_overrides(request)
        tally = _Tally(time.perf_counter())
        try:
            reason = "stop" if self._generate(request, tally) in self._end_ids else "length"
        except _Stopped:
            reason = "cancel"
        self._inbox.done()
        self._say("DONE", *self._statistics(request, tally, reason))

    def _generate(self, request: Request, tally: _Tally) -> int:
        """Returns the last token."""
        engine, sampler = self._engine, request.sampler
        if request.penalties.last_n and request.penalties != Penalties(request.penalties.last_n):
            sampler = Penalised(**asdict(sampler), penalties=request.penalties, history=list(request.prompt))

        def on_progress(position: int, total: int) -> None:
            tally.prompt_read, seconds = position - engine.reused, time.perf_counter() - tally.started
            if not tally.prompt_read:
                self._say("RESUME", position)
            else:
                self._say("PP", position, total, f"{1e3 * seconds:.1f}", f"{tally.prompt_read / seconds:.1f}")
            self._inbox.check_stop()

        keeps = request.keep_state is not False
        tokens = engine.generate(
            request.prompt, request.max_new, sampler, request.seed, self._end_ids, on_progress, keeps
        )
        for token in tokens:
            if not tally.generated:
                tally.first_token_at, tally.before_decode = time.perf_counter(), engine.counters()
                self._say("REUSED", engine.reused)
            tally.generated += 1
            self._say("T", token)
            window_is_out = len(request.prompt) + tally.generated > engine.position
            if window_is_out and tally.generated < request.max_new and token not in self._end_ids:
                self._inbox.check_stop()
        return token

    def _apply_overrides(self, request: Request) -> None:
        self._policy.min_p = self._min_p if request.spec_min_p is None else request.spec_min_p
        if request.spec_min_p and self._policy.widest == 1:
            _log.warning("A request's spec_min_p has no effect: speculation is off.")
        if request.pcie_share not in (None, self._settings.pcie_share):
            _log.warning("A request's pcie_frac has no effect: the share is fixed at load. Set memory.pcie_share.")
        if request.keep_state and not self._settings.prompt_cache:
            _log.warning("A request's ckpt=1 has no effect: the prompt cache is off. Set workload.prompt_cache=true.")

    def _statistics(self, request: Request, tally: _Tally, reason: str) -> list[object]:
        ended, now = time.perf_counter(), self._engine.counters()
        first_token_at = tally.first_token_at or ended
        counts = defaultdict(int, {name: int(now[name] - before) for name, before in tally.before_decode.items()})
        guests, offloaded = counts["foresight_hits"], counts["pcie_entries"]
        served = counts["vram_entries"] + counts["ram_entries"] + counts["file_entries"]
        file_bytes = counts["file_reads"] * self._engine.store.layout.expert_bytes.mean()
        return [
            tally.generated,
            len(request.prompt),
            f"{1e3 * (first_token_at - tally.started):.1f}",
            f"{1e3 * (ended - first_token_at):.1f}",
            reason,
            counts["drafts_accepted"],
            counts["drafts_offered"],
            self._engine.reused,
            counts["vram_entries"] + guests,
            served - offloaded,
            counts["ram_entries"] - guests,
            counts["file_reads"],
            f"{file_bytes / 1e6:.1f}",
            tally.prompt_read,
            offloaded,
        ]

    def _info(self) -> dict[str, object]:
        settings, store, policy = self._settings, self._engine.store, self._policy
        vram_bytes, ram_bytes = (tier_bytes(store.layout, store.tiers, tier) for tier in (Tier.VRAM, Tier.RAM))
        width = policy.widest if policy.widest > 1 else 0
        return {
            "context": settings.max_context,
            "kv": "fp16" if settings.kv.dtype == "f16" else settings.kv.dtype,
            "kv_resident": settings.kv.resident or 0,
            "expert_slots": int((store.tiers == Tier.VRAM).sum()),
            "expert_cache_mib": vram_bytes >> 20,
            "spec": width,
            "mtp_max": width if policy.uses_head else 0,
            "lookup": int(bool(width) and not policy.uses_head),
            "arena_mib": ram_bytes >> 20,
            "pool_workers": settings.threads - 1,
            "pcie_frac": f"{settings.pcie_share:.2f}",
            "spec_min_p": f"{policy.min_p:.2f}",
            "device": settings.device,
            "prompt_cache": int(settings.prompt_cache),
        }

    def _refuse(self, error: StrataError) -> None:
        self._say("ERR", *str(error).split())

    def _say(self, *words: object) -> None:
        self._replies.write(f"{' '.join(map(str, words))}\n".encode(errors="replace"))
        self._replies.flush()
