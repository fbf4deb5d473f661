"""Times requests on an engine, and turns the readings into metrics."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strata.backends.shapes import found_in
from strata.backends.structs import Tier
from strata.engine.request import Done, Event, Progress, Tokens
from strata.models.model import Model
from strata.pack.tensor import Tensor
from strata.runner.arm.answers import overall_metrics
from strata.tiers.budget import tier_bytes
from strata.tiers.store import Store

_TOKENS_PER_POINT = 16  # The curve of decode speed has a point for so many tokens.


@dataclass(frozen=True)
class Reading:
    """Holds one request's figures. The prompt yields the first token, and decode is everything after it."""

    prompt_tokens: int
    output_ids: list[int]
    first_token_s: float
    token_s: list[float]
    counters: dict[str, float]  # They cover only decode.
    file_reads: list[float] = field(default_factory=list)  # It has the running total at each token.
    reused_tokens: int = 0  # The prompt cache spared these.
    streamed_experts: float = 0  # These crossed PCIe for the prompt.


def measure(events: Iterable[Event], on_event: Callable[[Event], None] = lambda event: None) -> Reading:
    """The engine keeps the time, so a slow terminal costs an arm nothing. The tokens of a window share its time."""
    windows = []
    for event in events:
        on_event(event)
        if isinstance(event, Progress):
            progress = event
        elif isinstance(event, Tokens):
            windows.append(event)
    assert isinstance(event, Done)
    return Reading(
        progress.position,
        [token for window in windows for token in window.ids],
        windows[0].seconds,
        [window.seconds / len(window.ids) for window in windows[1:] for _ in window.ids],
        event.decode_counts,
        [window.file_reads for window in windows for _ in window.ids],
        progress.reused,
        event.prompt_counts.get("streamed_experts", 0),
    )


def as_they_arrive(events: Iterable[Event]) -> Iterator[Event]:
    """Times the tokens by the reader's clock, which also runs while the engine works for other requests."""
    last = time.perf_counter()
    for event in events:
        if isinstance(event, Tokens):
            now = time.perf_counter()
            event, last = event._replace(seconds=now - last), now
        yield event


def totals_of(readings: list[Reading]) -> dict[str, float]:
    """Returns the sum of each counter, and 0 for one that was never counted."""
    totals = defaultdict[str, float](int)
    for reading in readings:
        for name, count in reading.counters.items():
            totals[name] += count
    return totals


def routed_pairs(totals: dict[str, float]) -> float:
    return totals["vram_pairs"] + totals["ram_pairs"] + totals["file_pairs"] + totals["skipped"]


def tier_metrics(store: Store) -> dict[str, float]:
    return {
        "vram_slots": int(store.vram_slots().sum()),
        "ram_experts": int((store.tiers == Tier.RAM).sum()),
        "file_experts": int((store.tiers == Tier.FILE).sum()),
        "ram_mib": tier_bytes(store.layout, store.tiers, Tier.RAM) / 2**20,
    }


def tier_picture(store: Store) -> list[str]:
    """Returns a string per layer, with each expert's tier as a letter."""
    return [layer.tobytes().translate(bytes.maketrans(bytes(Tier), b"VRF")).decode() for layer in store.visible_tiers()]


def metrics_of(readings: list[Reading], together_s: float | None = None) -> dict[str, float]:
    """A count of nothing is 0, and a rate or time with nothing to measure is absent.

    `together_s` is the time of requests that overlapped.
    """
    first_token_s = [reading.first_token_s for reading in readings]
    token_s = [seconds for reading in readings for seconds in reading.token_s]
    totals, tokens = totals_of(readings), sum(len(reading.output_ids) for reading in readings)
    metrics = {
        "prompt_tok_s": sum(reading.prompt_tokens - reading.reused_tokens for reading in readings) / sum(first_token_s),
        **overall_metrics(first_token_s, tokens, together_s or sum(first_token_s) + sum(token_s)),
        "decode_tokens": len(token_s),
        "vram_moves": totals["vram_moves"],
        "ram_moves": totals["ram_moves"],
        "lookahead_predictions": totals["lookahead_predictions"],
        "drafts_offered": totals["drafts_offered"],
        "prompt_cache_hits": sum(reading.reused_tokens > 0 for reading in readings),
        "prompt_cache_tokens": sum(reading.reused_tokens for reading in readings),
    }
    if prompt_tokens := sum(reading.prompt_tokens for reading in readings):
        metrics["prompt_tokens"] = prompt_tokens
        metrics["reused_share"] = metrics["prompt_cache_tokens"] / prompt_tokens
    if streamed := sum(reading.streamed_experts for reading in readings):
        metrics["streamed_experts_per_prompt"] = streamed / len(readings)
    if not token_s:
        return metrics
    pairs = routed_pairs(totals)
    per_token = ["file_reads", "demand_reads", "prefetch_reads", "promotion_reads", "wasted_reads", "skipped"]
    per_token += [name for name in totals if name.endswith("_ms") or name.startswith(("foresight_", "cache_preloads"))]
    if totals["drafts_offered"]:
        metrics["draft_acceptance"] = totals["drafts_accepted"] / totals["drafts_offered"]
    if totals["misses"]:
        metrics["lookahead_recall"] = totals["foreseen"] / totals["misses"]
    return {
        "decode_tok_s": len(token_s) / sum(token_s),  # MLflow plots the first metric.
        **metrics,
        "token_ms_p50": 1e3 * float(np.percentile(token_s, 50)),
        "token_ms_p99": 1e3 * float(np.percentile(token_s, 99)),
        "tokens_per_window": len(token_s) / totals["windows"],
        **{f"{tier}_hit_rate": totals[f"{tier}_pairs"] / pairs for tier in ("vram", "ram") if pairs},
        **{f"{name}_per_token": totals[name] / len(token_s) for name in per_token},
    }


def timeline(readings: list[Reading], names: list[str]) -> list[dict[str, Any]]:
    """Returns a point for every few decode tokens. None spans two requests."""
    points, done = [], 0
    for reading, name in zip(readings, names, strict=True):
        for first in range(0, len(reading.token_s), _TOKENS_PER_POINT):
            stretch = reading.token_s[first : first + _TOKENS_PER_POINT]
            done += len(stretch)
            point = {"token": done, "request": name, "tok_s": len(stretch) / sum(stretch)}
            if reads := reading.file_reads:
                point["file_reads_per_token"] = (reads[first + len(stretch)] - reads[first]) / len(stretch)
            points.append(point)
    return points


def traffic_metrics(totals: dict[str, float], model: Model, device: str) -> dict[str, float]:
    """Returns the bytes of weights that a token needs from each tier. Drafts share their reads, so they give none."""
    if not totals["windows"] or totals["drafts_offered"]:
        return {}
    in_vram, elsewhere = totals["vram_pairs"], sum(totals[f"{tier}_pairs"] for tier in ("vram", "ram", "file"))
    on_gpu = in_vram if device == "cuda" else 0
    pairs = {
        "vram": on_gpu,
        "ram": elsewhere - on_gpu - totals["pcie_pairs"],  # The CPU reads a file expert from RAM too.
        "pcie": totals["pcie_pairs"],
        "file": totals["file_pairs"],
    }
    expert_bytes = model.experts.mean_bytes
    sizes = {tier: count * expert_bytes / totals["windows"] for tier, count in pairs.items()}
    sizes["vram" if device == "cuda" else "ram"] += sum(matrix.nbytes for matrix in dense_matrices(model))
    return {f"{tier}_bytes_per_token": size for tier, size in sizes.items()}


def dense_matrices(model: Model) -> set[Tensor]:
    """Returns the matrices that every token is multiplied by. A table is left out, since a token reads few rows."""
    return {tensor for tensor in found_in(model.network, Tensor, without="table") if len(tensor.shape) > 1}
