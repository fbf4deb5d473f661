"""Keeps `workload.concurrency` requests in flight, whichever engine answers them."""

import heapq
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

Answer = TypeVar("Answer")


def keep_in_flight(
    ask: Callable[[int], Answer], follows: Sequence[int | None], concurrency: int
) -> tuple[list[Answer], float | None]:
    """Returns each request's answer in order, and the seconds that all took together if they could overlap.

    `follows` has, for each request, the index of an earlier one that must be answered before it is sent. Whenever there
    is room, the first request that waits for none is sent.
    """
    if concurrency == 1:
        return [ask(index) for index in range(len(follows))], None
    followers: dict[int | None, list[int]] = {}
    for index, earlier in enumerate(follows):
        followers.setdefault(earlier, []).append(index)
    ready, flying, answers = followers.pop(None, []), dict[Future[Answer], int](), dict[int, Answer]()
    pool, start = ThreadPoolExecutor(concurrency, "stream"), time.perf_counter()
    try:
        while ready or flying:
            while ready and len(flying) < concurrency:
                index = heapq.heappop(ready)
                flying[pool.submit(ask, index)] = index
            for ended in wait(flying, return_when=FIRST_COMPLETED).done:
                answers[index := flying.pop(ended)] = ended.result()
                for follower in followers.get(index, ()):
                    heapq.heappush(ready, follower)
    finally:
        pool.shutdown(wait=False)  # After a failure, the others end when the caller closes the engine.
    return [answers[index] for index in range(len(follows))], time.perf_counter() - start


def all_at_once(ask: Callable[[int], Answer], count: int) -> tuple[list[Answer], float | None]:
    return keep_in_flight(ask, [None] * count, count)
