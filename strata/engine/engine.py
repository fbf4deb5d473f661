"""One thread owns a loaded model, and any thread of the same process may hand it work."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Self, TypeVar

from strata.engine.job import Client
from strata.engine.loading import load
from strata.engine.request import Request, Stream
from strata.engine.sampling import Suppressing, token_ids
from strata.engine.scheduler import Scheduler
from strata.engine.snapshot import Snapshot, snapshot_of
from strata.errors import StrataError
from strata.planner.plan import ModelFacts, Plan

Result = TypeVar("Result")
_Task = Callable[[Scheduler], None]


class Engine:
    def __init__(self, plan: Plan, facts: ModelFacts, explanation: str = "") -> None:
        self.plan, self.facts, self.explanation = plan, facts, explanation
        self._suppressed = token_ids(facts.pack.metadata.get("tokenizer.ggml.suppress_tokens"), facts.model.vocabulary)
        with ExitStack() as resources:
            scheduler, self.decisions = load(plan, facts, resources)
            self._owner = _Owner(scheduler, resources.pop_all())
        self.close = weakref.finalize(self, self._owner.close)  # It cancels all requests, and frees the memory.

    def submit(self, request: Request) -> Stream:
        """Refuses a bad request at once. Good ones start in order, and up to `parallel` run together."""
        self.require_open()
        request.check(self.facts, self.plan.max_context)
        if banned := self._suppressed:
            request = replace(request, sampler=Suppressing(sampler=request.sampler, ids=banned))
        stream = Stream(request, self._owner.require_open)
        self._owner.add(partial(self._owner.enqueue, stream))
        return stream

    def call(self, work: Callable[[Scheduler], Result]) -> Result:
        """Runs `work` on the engine's thread, after the requests so far. It is for tools that look inside."""
        result = Future[Result]()
        self._owner.add(partial(_call, work, result))
        return result.result()

    def snapshot(self) -> Snapshot | None:
        """Returns at once, on any thread, even during a pass. A closed engine has none."""
        return self._owner.snapshot()

    def require_open(self) -> None:
        self._owner.require_open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Owner:
    """This is the engine's thread. It has no reference to the Engine, so an Engine that is dropped gets closed."""

    def __init__(self, scheduler: Scheduler, resources: ExitStack) -> None:
        self._process, self._is_open = os.getpid(), True
        self._tasks, self._lock = SimpleQueue[_Task | None](), threading.RLock()
        # Only the thread holds the scheduler, so the prompt cache's checkpoints are freed when it ends.
        self._scheduler = weakref.ref(scheduler)
        self._thread = threading.Thread(target=self._serve, args=(scheduler, resources), name="engine", daemon=True)
        self._thread.start()

    def require_open(self) -> None:
        if os.getpid() != self._process:
            raise StrataError("A model cannot be used across a fork. Load it in each process that needs it.")
        if not self._is_open:
            raise StrataError("The model is closed. Use it inside its `with` block.")

    def add(self, task: _Task) -> None:
        self.require_open()  # In a forked child the lock may be held for ever.
        with self._lock:
            self.require_open()
            self._tasks.put(task)

    def enqueue(self, stream: Stream, scheduler: Scheduler) -> None:
        scheduler.add(stream.request, Client(stream.put, lambda: stream.is_cancelled or not self._is_open))

    def snapshot(self) -> Snapshot | None:
        if os.getpid() != self._process:
            return None
        with self._lock:  # It keeps `close` from freeing the memory that is being read.
            scheduler = self._scheduler()
            return snapshot_of(scheduler) if scheduler and self._is_open else None

    def close(self) -> None:
        """In a forked child it does nothing, since the child has none of the threads."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_open = False
            self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, scheduler: Scheduler, resources: ExitStack) -> None:
        with resources:
            while task := self._tasks.get():
                task(scheduler)
                while scheduler.is_busy and self._tasks.empty():
                    scheduler.step()
            _drain(scheduler)


def _drain(scheduler: Scheduler) -> None:
    while scheduler.is_busy:
        scheduler.step()


def _call(work: Callable[[Scheduler], Result], result: Future[Result], scheduler: Scheduler) -> None:
    _drain(scheduler)
    try:
        result.set_result(work(scheduler))
    except BaseException as error:
        result.set_exception(error)
