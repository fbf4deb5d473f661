"""Continuous batching: decides which requests run, and what the next pass is. They join and leave between passes."""

import time
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from operator import attrgetter

from strata.backends.limits import MAX_WINDOW
from strata.engine.executor import Executor
from strata.engine.job import Client, Job
from strata.engine.passes import Passes
from strata.engine.prompt_cache import PromptCache
from strata.engine.request import Done, Event, Request
from strata.engine.shares import Meter
from strata.engine.speculator import Speculator
from strata.planner.plan import Plan

_DECODE_SHARE = 0.1  # After a chunk, the others decode for this share of its time, and at least once.
_AGEING = 0.5  # A prompt counts as this much shorter for each token that is read ahead of it.
_number = attrgetter("number")


class Scheduler:
    def __init__(self, plan: Plan, executor: Executor, speculator: Speculator, cache: PromptCache) -> None:
        self._plan, self.executor, self.speculator, self.cache = plan, executor, speculator, cache
        self.sequence = cache.slots[0].sequence  # A request that comes alone starts here.
        self.waiting: list[Job] = []  # These are in order of arrival, parked or new.
        self.running: list[Job] = []  # These are in the order in which they get rows.
        self.suspensions = 0
        self._passes, self._meter = Passes(executor, speculator, bool(plan.skip_rank)), Meter(executor.counters)
        self._numbers, self._may_admit = count(), False
        self._decode_for_s = 0.0  # So much longer may decoding keep the next chunk waiting.

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request, client: Client) -> Job:
        self.waiting.append(job := Job(request, client, next(self._numbers)))
        self._may_admit = True
        return job

    def step(self) -> None:
        """Lets requests leave and join, and runs at most one pass. An error ends only the requests that met it."""
        try:
            self._step()
        except BaseException as error:  # It belongs to no request, as when the device is lost.
            for job in (*self.waiting, *self.running):
                self._remove(job)
                job.emit(error)

    def answer(self, request: Request, is_cancelled: Callable[[], bool]) -> Iterator[Event]:
        """Runs passes on the caller's thread for as long as it reads the events."""
        events = deque[Event | BaseException]()
        job, event = self.add(request, Client(events.append, is_cancelled)), None
        try:
            while not isinstance(event, Done):
                while not events:
                    self.step()
                if isinstance(event := events.popleft(), BaseException):
                    raise event
                yield event
        finally:
            self._remove(job)

    def suspend(self, job: Job) -> None:
        """Parks a running job. It comes back ahead of all that arrived after it."""
        self.running.remove(job)
        insort(self.waiting, job, key=_number)
        self.suspensions, self._may_admit = self.suspensions + 1, True
        self.cache.suspend(job.slot)

    def counters(self) -> dict[str, float]:
        """Returns running totals. The difference of two readings describes the work between them."""
        return self.executor.counters() | self.speculator.counts

    def _step(self) -> None:
        for job in (*self.waiting, *self.running):
            if job.is_cancelled():
                self._end(job)
        if self._may_admit:
            self._admit()
        decoding = [job for job in self.running if not job.is_reading]
        if len(decoding) < len(self.running):
            self._take_turns(decoding)
        elif decoding:
            self._decode_for_s = 0.0
            self._decode(decoding)

    def _admit(self) -> None:
        """Starts waiting jobs in order, up to the first without room. One that waits for a common start is passed."""
        self._may_admit = False
        for job in list(self.waiting):
            if len(self.running) == len(self.cache.slots):
                return
            try:
                started, match = time.perf_counter(), self.cache.match(job.reusable())
                if self.cache.will_spare_more(match):
                    continue
                if not (slot := self.cache.resume(match, job.request, len(job.tokens))):
                    return
                self.waiting.remove(job)
                self.running.append(job)
                is_new = not job.progress
                job.start(slot, match.parted, started)
                self._meter.charge([job.share])
                if is_new:
                    self.executor.tiering.begin_request()
            except BaseException as error:
                self._end(job, error)

    def _take_turns(self, decoding: list[Job]) -> None:
        """The prompt with the fewest tokens left is read first, and the others decode between its chunks."""
        started = time.perf_counter()
        if decoding and self._decode_for_s > 0:
            self._decode(decoding)
            self._decode_for_s -= time.perf_counter() - started
            return
        reading = [job for job in self.running if job.is_reading]
        job = min(reading, key=lambda job: len(job.tokens) - job.slot.sequence.position - _AGEING * job.passed_over)
        start = job.slot.sequence.position
        try:
            self._read(job, self._plan.chunk_at(start, is_alone=not decoding))
        except BaseException as error:
            self._end(job, error)
        for each in reading:
            each.passed_over += job.slot.sequence.position - start
        job.passed_over, self._may_admit = 0, True
        self._decode_for_s = _DECODE_SHARE * (time.perf_counter() - started)

    def _read(self, job: Job, width: int) -> None:
        self._meter.charge([job.share])
        logits, scores = self._passes.read(job, width)
        self.cache.after_chunk(job.slot)
        job.report_progress(scores)
        if job.slot.sequence.position == len(job.tokens):
            token, job.is_reading = job.pick(logits), False
            self.speculator.begin(job.slot.sequence, list(job.tokens), job.request.draft_min_p)
            self._report(job, [token], self.executor.tiering.file_reads())

    def _decode(self, jobs: list[Job]) -> None:
        """A pass has at most MAX_WINDOW rows. Drafts get those that are left, and more jobs than that take turns."""
        executor, started = self.executor, self.executor.python_clock()
        if len(jobs) > MAX_WINDOW:
            jobs = jobs[:MAX_WINDOW]
            self.running.sort(key=jobs.__contains__)
        widest = min(MAX_WINDOW // len(jobs), self.speculator.policy.widest)
        rooms = {job: min(widest, job.left) for job in jobs}
        for job, room in list(rooms.items()):
            if executor.pool.lacks(job.slot.index, end := len(job.tokens) - 1 + room) > 0:
                self._grow(job, end)
                rooms = {job: room for job, room in rooms.items() if job in self.running}
        self._meter.charge([job.decode_share for job in rooms])
        outcomes = self._passes.decode(rooms)
        executor.between_windows_s += executor.python_clock() - started
        file_reads = executor.tiering.file_reads()
        for job, outcome in outcomes.items():
            if isinstance(outcome, list):
                self._report(job, outcome, file_reads)
            else:
                self._end(job, outcome)

    def _grow(self, job: Job, positions: int) -> None:
        """If the pool runs out, the youngest jobs are parked until there is room. So the oldest always goes on."""
        try:
            while job in self.running and not self.cache.grow(job.slot, positions):
                self.suspend(max(self.running, key=_number))
        except BaseException as error:
            self._end(job, error)

    def _report(self, job: Job, tokens: list[int], file_reads: float) -> None:
        job.report_tokens(tokens, file_reads)
        if job.is_complete:
            self._end(job)

    def _end(self, job: Job, error: BaseException | None = None) -> None:
        self._meter.charge([])
        zeros: dict[str, float] = dict.fromkeys(self.counters(), 0)
        self._remove(job)
        if error is None:
            job.report_end(zeros)
        else:
            job.emit(error)

    def _remove(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self.cache.finish(job.slot)
        elif job in self.waiting:
            self.waiting.remove(job)
        self._may_admit = True
