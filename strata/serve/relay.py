"""Carries requests from the event loop to the chat layer, which blocks, and its events back to the clients."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata.chat.events import Event, Finish
from strata.chat.request import ChatRequest, TextRequest
from strata.chat.responder import Reply, Responder
from strata.serve.apis.adapter import Adapter, timings_of, to_json
from strata.serve.apis.info import model_name
from strata.serve.errors import ApiError, failure_of, stopping
from strata.serve.receiving import bounded, receive_body
from strata.serve.recording import Recorder
from strata.serve.status import Status
from strata.serve.streaming import stream

MAX_REQUESTS = 64  # So many may be running or waiting.

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class _Job:
    """This is the work that one HTTP request has started. Any thread may cancel it."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self.is_cancelled = False

    def add(self, reply: Reply) -> None:
        self._replies.append(reply)
        if self.is_cancelled:
            reply.cancel()
            raise stopping()

    def cancel(self) -> None:
        self.is_cancelled = True
        for reply in self._replies:
            reply.cancel()


class Relay:
    def __init__(self, responder: Responder, recorder: Recorder | None = None) -> None:
        self.responder, self.model, self._recorder = responder, model_name(responder.engine), recorder
        self.status = Status(responder.engine)
        self._threads, self._numbers = ThreadPoolExecutor(MAX_REQUESTS, "reply"), count(1)
        self._jobs, self._lock, self._is_closed = set[_Job](), threading.Lock(), False

    def generating(self, adapt: Callable[[bytes], Adapter]) -> Callable[[Request], Awaitable[Response]]:
        """Returns an endpoint at which the model answers."""
        return _endpoint(partial(self._generate, adapt))

    def querying(self, query: Callable[[bytes], Any]) -> Callable[[Request], Awaitable[Response]]:
        """Returns an endpoint that needs no pass of the model, and so waits for none."""
        return _endpoint(partial(self._query, query))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for job in self._jobs:
                job.cancel()

    async def _query(self, query: Callable[[bytes], Any], scope: Scope, receive: Receive, send: Send) -> None:
        async with self._admitted(scope, receive) as (_, body):
            await (await self._on_thread(lambda: _json_response(query(bounded(body)))))(scope, receive, send)

    async def _generate(self, adapt: Callable[[bytes], Adapter], scope: Scope, receive: Receive, send: Send) -> None:
        async with self._admitted(scope, receive) as (job, body):
            adapter = await self._on_thread(lambda: adapt(bounded(body)))
            events = await self._on_thread(lambda: self._start(adapter, job))
            if adapter.streams:
                await stream(adapter, events, self._threads, send)
            else:
                await (await self._on_thread(lambda: _whole(adapter, events)))(scope, receive, send)

    @asynccontextmanager
    async def _admitted(self, scope: Scope, receive: Receive) -> AsyncIterator[tuple[_Job, bytes]]:
        """Holds a place in the queue, and cancels the job when its client leaves or its answer ends."""
        with self._lock:
            if self._is_closed:
                raise stopping()
            if len(self._jobs) >= MAX_REQUESTS:
                raise ApiError(429, f"{MAX_REQUESTS} requests are running or waiting already. Try again soon.")
            self._jobs.add(job := _Job())
        try:
            body = await receive_body(Request(scope, receive))
            leaving = asyncio.ensure_future(receive())  # After the body, the only message is the disconnect.
            leaving.add_done_callback(lambda _: job.cancel())
            try:
                yield job, body
            finally:
                leaving.cancel()
        finally:
            with self._lock:
                self._jobs.remove(job)

    def _start(self, adapter: Adapter, job: _Job) -> Iterator[tuple[int, Event]]:
        replies = []
        for request in adapter.requests:
            job.add(reply := self.responder.start(request))
            replies.append(reply)
        adapter.reply = replies[0]
        watched = [self.status.watch(reply) for reply in replies]
        return _events_of(next(self._numbers), list(map(self._recording, adapter.requests, watched)))

    def _recording(self, request: ChatRequest | TextRequest, events: Iterator[Event]) -> Iterator[Event]:
        """The request is on file before its client learns that the answer has ended."""
        for event in events:
            if self._recorder and isinstance(event, Finish):
                self._recorder.add(request, event.usage.completion_tokens)
            yield event

    def _on_thread(self, work: Callable[[], _Result]) -> Awaitable[_Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)


def _endpoint(answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Any:
        return answer  # Starlette calls it as it would a Response, so that one block spans the whole exchange.

    return endpoint


def _events_of(number: int, replies: list[Iterator[Event]]) -> Iterator[tuple[int, Event]]:
    """Yields each event with the index of its reply. The engine starts them in this order."""
    try:
        for index, reply in enumerate(replies):
            for event in reply:
                if isinstance(event, Finish):
                    _log_end(number, event)
                    if event.reason == "cancel":
                        raise stopping()  # The other cause is that the client has left, and then nobody reads this.
                yield index, event
    except Exception as error:
        raise failure_of(error) from None


def _log_end(number: int, finish: Finish) -> None:
    usage, rates = finish.usage, timings_of(finish.usage)
    _log.info(
        f"Request {number}: {usage.prompt_tokens:,} prompt tokens ({usage.reused_tokens:,} reused) in "
        f"{usage.prompt_seconds:.1f} s, {usage.completion_tokens:,} new at {rates['predicted_per_second']:.1f} tok/s, "
        f"{finish.reason}."
    )


def _whole(adapter: Adapter, events: Iterator[tuple[int, Event]]) -> Response:
    replies: list[list[Event]] = [[] for _ in adapter.requests]
    for index, event in events:
        replies[index].append(event)
    return _json_response(adapter.whole(replies))


def _json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")
