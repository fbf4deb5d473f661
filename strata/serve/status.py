"""Counts what the server does, and shows that with the engine's figures at /metrics and /status."""

import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from strata.chat.events import Event, Finish, Usage
from strata.chat.responder import Reply
from strata.engine.engine import Engine
from strata.engine.request import Activity, Progress
from strata.engine.snapshot import Snapshot
from strata.serve.apis.info import model_name

_PLACES = ("vram", "ram", "file", "vram_cache")  # The first three are in the order of Tier.
_OUTCOMES = ("stop", "length", "tool_calls", "cancel", "error")
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/]+/)+")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_UNCACHED = {"Cache-Control": "no-store"}


class Status(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.RLock()  # A dropped reader may be finalised under the lock.
        self._replies: list[weakref.ref[Reply]] = []  # One that is dropped unread cancels itself.
        self._totals = dict.fromkeys(Usage._fields, 0.0)
        self._outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._last: Usage | None = None

    def watch(self, reply: Reply) -> Iterator[Event]:
        """Passes the reply's events on. A reader that leaves early cancels it, and its work so far is counted."""
        # It may run before anyone reads it, as a request's later choices do.
        self._replies.append(weakref.ref(reply, self._replies.remove))
        return self._events_of(reply)

    def _events_of(self, reply: Reply) -> Iterator[Event]:
        finish, events = None, iter(reply)
        try:
            for event in events:
                if isinstance(event, Finish):
                    finish = event
                    break
                yield event
        except GeneratorExit:
            reply.cancel()
            with suppress(Exception):
                finish = next(event for event in events if isinstance(event, Finish))
            raise
        finally:
            self._count(reply, finish)
        if finish:  # A client that has seen the end finds its request in the totals.
            yield finish

    def overview(self) -> dict[str, Any]:
        engine, snapshot, (active, queued) = self._engine, self._engine.snapshot(), self._activity()
        return {
            "model": {"name": model_name(engine), "context": engine.plan.max_context},
            "plan": _plan_rows(engine.explanation),
            "active": active,
            "queued": queued,
            "last": self._last and _speeds(self._last),
            "experts": self._experts(snapshot) if snapshot and snapshot.tiers.size else None,
        }

    def collect(self) -> Iterator[Metric]:
        yield from self._request_metrics()
        if snapshot := self._engine.snapshot():
            yield from self._engine_metrics(snapshot)

    def _count(self, reply: Reply, finish: Finish | None) -> None:
        with self._lock:
            self._replies.remove(weakref.ref(reply))
            self._outcomes[finish.reason if finish else "error"] += 1
            if finish and finish.usage.completion_tokens:
                usage = self._last = finish.usage
            else:  # The prompt counts as far as it was read.
                progress = reply.activity.progress or Progress(0, 0, 0.0)
                usage = Usage(progress.position, progress.reused, 0, 0, progress.seconds, 0.0)
            self._totals = {name: self._totals[name] + value for name, value in usage._asdict().items()}

    def _activity(self) -> tuple[list[dict[str, Any]], int]:
        """Returns what is shown of each running request, and how many are queued."""
        replies = [reply for each in list(self._replies) if (reply := each()) and not reply.activity.is_over]
        active = [shown for reply in replies if (shown := _shown(reply.activity, reply.prompt_tokens))]
        return active, len(replies) - len(active)

    def _experts(self, snapshot: Snapshot) -> dict[str, Any]:
        """A row of the map is a layer, with each expert's index in `places` as a digit."""
        places = np.where(snapshot.cached, np.uint8(_PLACES.index("vram_cache")), snapshot.tiers)
        pairs, sizes = _pairs(snapshot), {name: self._size(places == at) for at, name in enumerate(_PLACES)}
        return {
            "map": [row.tobytes().decode() for row in places + np.uint8(ord("0"))],
            "places": [{"name": name, "pairs": pairs[name], **size} for name, size in sizes.items()],
        }

    def _size(self, experts: NDArray[np.bool_]) -> dict[str, int]:
        by_layer = experts.sum(axis=1)
        return {"experts": int(by_layer.sum()), "bytes": int(by_layer @ self._engine.facts.model.experts.slot_bytes)}

    def _request_metrics(self) -> Iterator[Metric]:
        with self._lock:
            totals, outcomes, (active, queued) = self._totals, dict(self._outcomes), self._activity()
        computed, reused = totals["prompt_tokens"] - totals["reused_tokens"], totals["reused_tokens"]
        speed = sum(each["tokens_per_second"] for each in active if each["phase"] == "decoding")
        yield _metric("llamacpp:prompt_tokens_total", "Prompt tokens computed.", computed)
        yield _metric("llamacpp:prompt_seconds_total", "Time spent on prompts.", totals["prompt_seconds"])
        yield _metric("llamacpp:tokens_predicted_total", "Tokens generated.", totals["completion_tokens"])
        yield _metric("llamacpp:tokens_predicted_seconds_total", "Time spent decoding.", totals["decode_seconds"])
        yield _metric("llamacpp:requests_processing", "Requests being answered.", len(active))
        yield _metric("llamacpp:requests_deferred", "Requests in the queue.", queued)
        yield _metric("strata_requests_total", "Requests that have ended.", outcomes, "outcome")
        yield _metric("strata_reused_tokens_total", "Prompt tokens that a remembered conversation spared.", reused)
        yield _metric("strata_decode_tokens_per_second", "Speed of all answers being decoded together.", speed)

    def _engine_metrics(self, snapshot: Snapshot) -> Iterator[Metric]:
        counts, plan = snapshot.counters, self._engine.plan
        masks = [*(snapshot.tiers == tier for tier in range(_PLACES.index("vram_cache"))), snapshot.cached]
        sizes = dict(zip(_PLACES, map(self._size, masks), strict=True))
        experts, size = ({name: each[key] for name, each in sizes.items()} for key in ("experts", "bytes"))
        reads = {cause: counts[f"{cause}_reads"] for cause in ("demand", "prefetch", "promotion")}
        moves = {tier: counts[f"{tier}_moves"] for tier in ("vram", "ram")}
        yield _metric("strata_experts", "Experts held. Those in vram_cache are in ram too.", experts, "tier")
        yield _metric("strata_expert_bytes", "Bytes of the experts held.", size, "tier")
        yield _metric("strata_pairs_total", "Token-expert pairs served while decoding.", _pairs(snapshot), "tier")
        yield _metric("strata_pcie_pairs_total", "Pairs in RAM that the GPU fetched.", counts["pcie_pairs"])
        yield _metric("strata_skipped_pairs_total", "Pairs that tail skip left out.", counts["skipped"])
        yield _metric("strata_file_reads_total", "Whole experts read from the file.", reads, "cause")
        yield _metric("strata_expert_moves_total", "Experts moved up into a tier.", moves, "tier")
        yield _metric("strata_drafts_offered_total", "Draft tokens verified.", counts["drafts_offered"])
        yield _metric("strata_drafts_accepted_total", "Draft tokens that were right.", counts["drafts_accepted"])
        yield _metric(
            "strata_suspensions_total", "Running requests parked for want of KV memory.", snapshot.suspensions
        )
        yield _metric("strata_parked_conversations", "Idle conversations kept in RAM.", snapshot.parked_conversations)
        yield _metric("strata_parked_bytes", "RAM that idle conversations take.", snapshot.parked_bytes)
        yield _metric("strata_parked_limit_bytes", "RAM that idle conversations may take.", plan.parked_bytes)


def routes(status: Status) -> APIRouter:
    """The handlers run on the event loop, so they answer even when requests hold every worker thread."""
    router, registry = APIRouter(), CollectorRegistry()
    registry.register(status)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=_PROMETHEUS_TEXT, headers=_UNCACHED)

    @router.get("/status")
    async def overview() -> Response:
        return JSONResponse(status.overview(), headers=_UNCACHED)

    return router


def _metric(name: str, meaning: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    metric = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        metric.add_sample(name, {label: key} if label else {}, value)
    return metric


def _pairs(snapshot: Snapshot) -> dict[str, float]:
    counts = snapshot.counters
    pairs = counts["vram_pairs"] - counts["cached_pairs"], counts["ram_pairs"], counts["file_pairs"]
    return dict(zip(_PLACES, [*pairs, counts["cached_pairs"]], strict=True))


def _shown(activity: Activity, total: int) -> dict[str, Any] | None:
    if not (progress := activity.progress):
        return None
    if progress.position < total:
        speed = _rate(progress.position - progress.reused, progress.seconds)
        return {"phase": "reading", "position": progress.position, "total": total, "tokens_per_second": speed}
    return {"phase": "decoding", "tokens_per_second": _rate(activity.tokens - 1, activity.decode_s)}


def _speeds(usage: Usage) -> dict[str, float]:
    return usage._asdict() | {
        "prompt_per_second": _rate(usage.prompt_tokens - usage.reused_tokens, usage.prompt_seconds),
        "tokens_per_second": _rate(usage.completion_tokens - 1, usage.decode_seconds),
    }


def _rate(count: float, seconds: float) -> float:
    return count / seconds if count > 0 and seconds > 0 else 0.0


def _plan_rows(explanation: str) -> list[dict[str, str]]:
    """Splits each of the explanation's lines, which read `key   choice: reason` or `key   total (parts)`."""
    rows = []
    for line in _without_folders(explanation).splitlines()[1:]:
        key, _, rest = line.strip().partition(" ")
        choice, _, reason = re.sub(r"^([^:(]*) \((.*)\)$", r"\1: \2", rest.strip()).partition(": ")
        rows.append({"key": key, "choice": choice, "reason": reason})
    return rows


def _without_folders(text: str) -> str:
    """A driver's error may quote a path. The home folder's name may have spaces."""
    return _FOLDERS.sub("…/", text.replace(f"{Path.home()}/", "~/"))
