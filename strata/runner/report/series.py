"""Computes the numbers behind the plots."""

import itertools
from bisect import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.config.overrides import flatten
from strata.runner.records.findings import ArmFindings, medians
from strata.runner.records.results import Result

TIERS = {"V": "VRAM", "R": "RAM", "F": "file"}
PARTS = (
    "experts on the CPU",
    "waiting for the file",
    "other expert work",
    "waiting for the GPU",
    "placing experts",
    "the rest",
    "not broken down",
)


@dataclass(frozen=True)
class Stretch:
    """It spans some decode tokens, counted from the start of their request."""

    start: int
    end: int
    figures: dict[str, float]


Conversation = dict[tuple[str, int], list[Stretch]]  # The keys are the requests' names and seeds, in order.


def conversation(arm: ArmFindings) -> Conversation:
    """Returns the medians over the rounds."""
    found: dict[tuple[str, int], dict[tuple[int, int], list[dict[str, float]]]] = {}
    for result in arm.finished:
        for request, stretches in _conversation(result).items():
            for stretch in stretches:
                found.setdefault(request, {}).setdefault((stretch.start, stretch.end), []).append(stretch.figures)
    merged: Conversation = {}
    for request, spans in found.items():
        # Rounds whose answers differ in length end their last stretch at different tokens. The longest stands.
        ends = dict(sorted(spans.keys()))
        merged[request] = [Stretch(start, end, medians(spans[start, end])) for start, end in ends.items()]
    return merged


def token_time(arm: ArmFindings) -> dict[str, float]:
    """Returns a decode token's milliseconds by PARTS. They add up to the time at the arm's median speed."""
    metrics = arm.metrics
    if not metrics.get("decode_tok_s"):
        return {}
    # The streams of a batch share the time of its passes.
    whole = 1e3 / metrics["total_tok_s" if arm.job and arm.job.concurrency > 1 else "decode_tok_s"]
    if "host_pool_ms_per_token" not in metrics:
        return {PARTS[-1]: whole}
    computing, waiting, pool, gpu, placing = (
        metrics.get(f"{name}_ms_per_token", 0)
        for name in ("cpu_expert", "file_wait", "host_pool", "gpu_reach", "tiering")
    )
    # Medians need not add up, so each part gets no more than is left.
    ends = np.minimum(
        np.cumsum([0, computing, waiting, max(0, pool - computing - waiting), gpu, placing, whole]), whole
    )
    return dict(zip(PARTS, np.diff(ends).tolist(), strict=False))


def residency(arm: ArmFindings) -> dict[str, NDArray[np.intp]]:
    """Returns [layers, experts] places in TIERS, at the `start` and `end` of its first finished process.

    Both have a layer's experts in the order of their tiers at the start, so that what has moved stands out.
    """
    recorded = next(result.residency for result in arm.finished if result.residency)
    places = {letter: place for place, letter in enumerate(TIERS)}
    start, end = (np.array([[places[tier] for tier in layer] for layer in recorded[when]]) for when in ("start", "end"))
    order = np.argsort(start, axis=1, kind="stable")
    return {"start": np.take_along_axis(start, order, 1), "end": np.take_along_axis(end, order, 1)}


def policies(arms: list[ArmFindings]) -> list[list[ArmFindings]]:
    """Groups the arms that are equal but for memory.ram, from the least RAM to the most."""
    found: dict[str, list[ArmFindings]] = {}
    for arm in arms:
        others = {key: value for key, value in flatten(arm.arm.config) if key != "memory.ram"}
        found.setdefault(repr(others), []).append(arm)
    return [sorted(group, key=lambda arm: arm.metrics["ram_mib"]) for group in found.values()]


def _conversation(result: Result) -> Conversation:
    """A result with no timeline has its speeds, and each request's reads as a whole."""
    points = result.timeline or [{"token": token, "tok_s": speed} for token, speed in result.speed_over_time]
    lengths = [int(request["metrics"].get("decode_tokens", 0)) for request in result.requests]
    tokens = [point["token"] for point in points]
    found: Conversation = {}
    for request, (first, last) in zip(
        result.requests, itertools.pairwise(itertools.accumulate(lengths, initial=0)), strict=True
    ):
        own = points[bisect(tokens, first) : bisect(tokens, last)]
        edges = itertools.pairwise([0, *(point["token"] - first for point in own)])
        figures = (request["metrics"] | point for point in own)
        found[request["name"], request["seed"]] = [
            Stretch(start, end, {key: each[key] for key in ("tok_s", "file_reads_per_token") if key in each})
            for (start, end), each in zip(edges, figures, strict=True)
        ]
    return found
