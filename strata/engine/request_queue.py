"""The server's requests, from their arrival until they are done."""

import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO

from strata.engine.protocol import Parser, Request
from strata.errors import StrataError


class Stopped(Exception):
    """The client has cancelled the request that is running."""


class RequestQueue:
    """Reads on a thread of its own, so that a STOP arrives while a request runs."""

    def __init__(self, parser: Parser, stream: BinaryIO) -> None:
        self._queue = SimpleQueue[Request | StrataError | None]()
        self._stops = deque[threading.Event]()  # of the requests that are not done, oldest first
        threading.Thread(target=self._read, args=(parser, stream), name="requests", daemon=True).start()

    def take(self) -> Request | StrataError | None:
        return self._queue.get()

    def check_stop(self) -> None:
        if self._stops[0].is_set():
            raise Stopped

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
