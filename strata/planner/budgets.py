"""Shares out the memory: what the model needs beside its experts, the prompt's chunk, and the experts' budgets."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.footprint import dry_run_of
from strata.backends.limits import KV_SPAN, MAX_WINDOW
from strata.backends.ops import ONE_SLOT
from strata.backends.structs import Tier
from strata.models.weights import Weights
from strata.pack.experts import ExpertSizes
from strata.planner.config import EngineConfig
from strata.planner.ledger import Ledger
from strata.planner.machine import Gpu, Machine
from strata.planner.plan import ModelFacts, Plan
from strata.policies.lookahead import Foresight
from strata.policies.specs import make_policy
from strata.tiers.budget import Budget, start_tiers, tier_bytes
from strata.tiers.buffers import buffer_bytes

MAX_CHECKPOINTS = 6  # The prompt cache keeps this many copies of the state that cannot rewind,
PARKED_CHECKPOINTS = 4  # and this many for each idle conversation.
_CHECKPOINT_BYTES, _LEAST_CHECKPOINTS = 1 << 30, 2  # It keeps fewer of a large state, such as Gemma's windows.
_PARKED_CONTEXTS = 4  # Idle conversations get room for at most this many whole contexts,
_PARKED_SHARE = 8  # and at most the RAM divided by this. They may take half of that from an automatic budget.
_RAM_HEADROOM = 4 << 30  # An automatic budget leaves this much, or a quarter of what is available if that is less.
_BYTES_PER_WORD = 850  # The tokenizer takes up to this much for each word of the vocabulary.
_NONE = Budget(0, "slots")
_CHUNK_STEP = 256


class _ChunkRule(NamedTuple):
    least: int
    most: int
    share: float  # A larger chunk may take this share of an automatic budget that is too small for all experts.


_GPU_CHUNKS = _ChunkRule(256, 8192, 1 / 4)
_CPU_CHUNKS = _ChunkRule(512, 2048, 1 / 16)  # It grows only with a file tier, which each chunk reads.


class Footprint(NamedTuple):
    """These are the bytes beside the experts, by part."""

    on_device: Counter[str]
    on_host: Counter[str]
    conversation: int  # An idle conversation that fills the context takes this much RAM.


class Budgets(NamedTuple):
    plan: Plan
    tiers: NDArray[np.uint8]
    ledgers: list[Ledger]  # The fastest memory's comes first.
    process_bytes: int  # The whole process needs this much RAM.
    footprint: Footprint  # It is that of the plan's chunk.


def share_memory(config: EngineConfig, plan: Plan, facts: ModelFacts, machine: Machine, gpu: Gpu | None) -> Budgets:
    """Gives the plan its budgets and its chunk, and refuses what does not fit. Only an automatic budget shrinks.

    The plan's policies are chosen, and its `vram_cache` is the most that may stay unlocked.
    """
    layout, ranking, backend = facts.model.experts, facts.ranking, dry_run_of(plan.device)
    python = backend.process_bytes + _BYTES_PER_WORD * facts.model.vocabulary
    vram, ram = _ledgers(config, plan, facts, machine, gpu, python)
    needs = cache(lambda chunk: footprint(plan, facts, chunk))

    def held(vram_budget: Budget, ram_budget: Budget, tier: Tier) -> int:
        return tier_bytes(layout, start_tiers(layout, ranking, vram_budget, ram_budget), tier)

    if gpu:
        room = vram.room(needs(config.chunk or _GPU_CHUNKS.least).on_device.total())
        streams = bool(held(in_vram := config.vram or Budget(room, "bytes"), _NONE, Tier.FILE))
        given = held(in_vram, _NONE, Tier.VRAM) if config.vram or not streams else None

        def cost(chunk: int) -> int:
            return needs(chunk).on_device.total() + (backend.streaming_bytes(layout, chunk)[0] if streams else 0)

        chunk = config.chunk or _largest_chunk(_GPU_CHUNKS, plan.max_context, cost, vram, given)
        if streams:
            vram.parts["prefill ring"], ram.parts["prefill reads"] = backend.streaming_bytes(layout, chunk)
    elif not (chunk := config.chunk or 0):
        in_vram, chunk = config.vram or _NONE, _CPU_CHUNKS.least

        def cost(chunk: int) -> int:
            return needs(chunk).on_device.total() + needs(chunk).on_host.total() + held(in_vram, _NONE, Tier.VRAM)

        if held(in_vram, in_ram := config.ram or Budget(ram.room(cost(chunk)), "bytes"), Tier.FILE):
            given = held(in_vram, in_ram, Tier.RAM) if config.ram else None
            chunk = _largest_chunk(_CPU_CHUNKS, plan.max_context, cost, ram, given)
    vram.parts.update(needs(chunk).on_device)
    ram.parts.update(needs(chunk).on_host)

    plan = replace(plan, chunk=chunk, vram=config.vram or Budget(vram.room() if gpu else 0, "bytes"))
    room = ram.room(0 if gpu else held(plan.vram, _NONE, Tier.VRAM))
    in_ram = config.ram or Budget(room - min(needs(chunk).conversation, room // (2 * _PARKED_SHARE)), "bytes")
    if config.on_file:
        in_ram = leaving_on_file(config.on_file, plan.vram, layout, ranking)
    plan = with_enough_locked(replace(plan, ram=in_ram), layout, ranking)
    tiers, cache_bytes = plan.start_tiers(layout, ranking), int(plan.cache_slots(layout) @ layout.slot_bytes)
    vram.charge("memory.vram", tier_bytes(layout, tiers, Tier.VRAM) + cache_bytes)
    key = "the experts in RAM (raise memory.on_file)" if config.on_file else "memory.ram"
    ram.charge(key, tier_bytes(layout, tiers, Tier.RAM))
    ram.parts["conversations"] = min(
        _PARKED_CONTEXTS * needs(chunk).conversation, ram.room(), ram.free // _PARKED_SHARE
    )
    plan = replace(plan, parked_bytes=ram.parts["conversations"])
    process_bytes = ram.parts.total() - ram.parts["Python"] + python
    return Budgets(plan, tiers, [vram, ram] if gpu else [ram], process_bytes, needs(chunk))


def checkpoints_kept(most: int, checkpoint_bytes: int) -> int:
    return min(most, max(_CHECKPOINT_BYTES // max(checkpoint_bytes, 1), _LEAST_CHECKPOINTS))


def footprint(plan: Plan, facts: ModelFacts, chunk: int) -> Footprint:
    backend, rows = dry_run_of(plan.device)(facts.model.experts), min(chunk, plan.max_context)
    weights = Weights(facts.model, backend)
    backend.memory.part = "MTP head"
    uses_head = make_policy("speculation", plan.speculation).uses_head
    head = weights.add_head(facts.head, backend, rows) if facts.head and uses_head else None
    backend.memory.part = "KV cache"
    # A slot that borrows has only its block table, whose kilobytes are within the allowance for programs.
    states = backend.states(weights.shapes, plan.max_context, plan.kv, ONE_SLOT if plan.borrows_blocks else plan.slots)
    backend.memory.part = "work buffers"
    drafting = [(head.fill, rows, False), (head.first_draft, 1, True)] if head else []
    backend.record_all(states, [*drafting, (weights.all_logits, MAX_WINDOW, True), (weights.last_logits, rows, False)])
    size = states.checkpoint_bytes
    checkpoints = checkpoints_kept(MAX_CHECKPOINTS, size) + 1  # Room for the next is made ahead.
    backend.memory.on_host["prompt cache"] = plan.prompt_cache * checkpoints * size
    parked = -(-plan.max_context // KV_SPAN) * states.span_bytes + checkpoints_kept(PARKED_CHECKPOINTS, size) * size
    return Footprint(backend.memory.on_device, backend.memory.on_host, plan.prompt_cache * parked)


def leaving_on_file(on_file: Budget, vram: Budget, layout: ExpertSizes, ranking: NDArray[np.intp]) -> Budget:
    """Returns the RAM budget with which so many of the coldest experts stay on file."""
    layers = (ranking // layout.experts)[vram.take(ranking // layout.experts, layout) :]
    return Budget(int(layout.slot_bytes[layers[: len(layers) - on_file.take(layers[::-1], layout)]].sum()), "bytes")


def with_enough_locked(plan: Plan, layout: ExpertSizes, ranking: NDArray[np.intp]) -> Plan:
    """A cached expert keeps its slot in RAM. So slots are locked until nothing is on file, or else all are."""

    def leaves_some(percent: int) -> bool:
        return bool((replace(plan, vram_cache=percent / 100).start_tiers(layout, ranking) == Tier.FILE).any())

    if (start_tiers(layout, ranking, plan.vram, _NONE) == Tier.VRAM).all():
        return replace(plan, vram_cache=0.0)
    plan = replace(plan, vram_cache=min(plan.vram_cache, bisect_right(range(1, 101), False, key=leaves_some) / 100))
    return plan if plan.cache_slots(layout).all() else replace(plan, vram_cache=0.0)


def _ledgers(
    config: EngineConfig, plan: Plan, facts: ModelFacts, machine: Machine, gpu: Gpu | None, python: int
) -> tuple[Ledger, Ledger]:
    """Returns the ledgers of VRAM and RAM, which are one without a GPU. What depends on the chunk comes later."""
    layout, lookahead = facts.model.experts, make_policy("lookahead", plan.lookahead)
    if config.ram_total and config.ram_total - python <= machine.available_ram:
        ram = Ledger("RAM", config.ram_total, limit="in memory.ram_total")
        ram.parts["Python"] = python
    else:
        ram = Ledger("RAM", machine.available_ram, min(_RAM_HEADROOM, machine.available_ram // 4))
    ram.parts["read buffers"] = buffer_bytes(layout, plan.adapt_async)
    ram.parts["routers"] = (lookahead.device == "cpu") * sum(router.matrix.nbytes for router in facts.model.routers)
    vram = Ledger("VRAM", gpu.free_bytes) if gpu else ram
    vram.parts["memory.vram_reserve"] = config.vram_reserve * bool(gpu)
    if isinstance(lookahead, Foresight) and lookahead.switch != 0:
        vram.parts["Foresight slots"] = lookahead.slots * int(layout.slot_bytes[1:].sum())
    return vram, ram


def _largest_chunk(
    rule: _ChunkRule, context: int, cost: Callable[[int], int], ledger: Ledger, given: int | None
) -> int:
    """The chunk takes what the `given` bytes of experts leave, or else its share of their automatic budget."""
    least = cost(rule.least)
    spare = int(rule.share * ledger.room(least)) if given is None else ledger.room(least + given)
    larger = range(rule.least + _CHUNK_STEP, min(rule.most, context + _CHUNK_STEP - 1) + 1, _CHUNK_STEP)
    return rule.least + _CHUNK_STEP * bisect_right(larger, least + spare, key=cost)
