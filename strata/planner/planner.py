"""Chooses the device and the policies, has the memory shared out, and says why."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.backends.structs import Tier
from strata.errors import StrataError
from strata.pack.experts import ExpertSizes
from strata.planner.batching import with_batching
from strata.planner.budgets import Budgets, share_memory
from strata.planner.config import EngineConfig
from strata.planner.idle import idle_settings
from strata.planner.ledger import mib
from strata.planner.link import pinned_share, preloads, with_balanced_shares
from strata.planner.long_chunks import with_long_chunk
from strata.planner.machine import Gpu, Machine
from strata.planner.plan import ModelFacts, Plan
from strata.policies.follow import Follow
from strata.policies.lookahead import Auto, Never, Preload
from strata.policies.placement import Static
from strata.policies.specs import make_policy, spec_of
from strata.policies.speculation import Mtp
from strata.tiers.budget import tier_bytes

PIN_RESERVE = 2 << 30  # Pinning leaves this much to the system, which cannot reclaim a pinned page.
_HEAD_SHARE = 1 / 8  # Drafts gain about a tenth, so the head may take at most this share of the fastest tier.
_USUAL_CONTEXT = 1 << 15  # A coding agent's first prompt alone has 12,000 tokens.
# Each of these contexts may cost the experts that share of the memory that they have beside the shortest.
_CONTEXTS = {1 << 17: 1 / 16, 1 << 16: 1 / 8, _USUAL_CONTEXT: 3 / 4, 1 << 14: 3 / 4, 1 << 13: 3 / 4, 1 << 12: 1}


class Proposal(NamedTuple):
    plan: Plan
    explanation: str
    warnings: list[str]
    process_bytes: int


def propose(config: EngineConfig, facts: ModelFacts, machine: Machine) -> Proposal:
    """Decides whatever is automatic, and refuses what does not fit. A dense model is all on one device."""
    gpu = check_machine(config, machine)
    why = {"device": gpu.name if gpu else str(machine.gpu)} if not config.device else {}
    try:
        return _propose_on(gpu, config, facts, machine, why)
    except StrataError as error:
        if not gpu or config.device or facts.model.experts.layers:
            raise
        why = {"device": f"the model is dense, and does not fit the {gpu.name}. {error}"}
        return _propose_on(None, config, facts, machine, why)


def _propose_on(
    gpu: Gpu | None, config: EngineConfig, facts: ModelFacts, machine: Machine, why: dict[str, str]
) -> Proposal:
    device, layout = config.device or ("cuda" if gpu else "cpu"), facts.model.experts
    plan = replace(
        first_plan(config, device, layout.top_k),
        threads=config.threads or machine.cores,
        simd=config.simd or machine.simd[0],
        model_path=str(facts.pack.path),
        profile_path=facts.profile_path,
    )
    if not config.max_context:
        plan = replace(plan, max_context=_largest_context(config, plan, facts, machine, gpu, why))
    budgets = _share(config, plan, facts, machine, gpu, why)
    if budgets.plan.vram_cache and pinned_share(tier_bytes(layout, budgets.tiers, Tier.RAM), gpu) < 1:
        why["experts"] = "this system pins little RAM, so lookahead copies them to the cache through pinned buffers"
        if not preloads(with_policies(config, budgets.plan, budgets.tiers, {})):
            why["experts"] = "this system pins too little RAM for a VRAM cache without lookahead=preload"
            budgets = _share(config, replace(plan, vram_cache=0.0), facts, machine, gpu, why)

    budgets = with_batching(config, with_long_chunk(config, budgets, facts), facts, why)
    if budgets.plan.long_chunk:
        why["chunk"] = f"one of over {budgets.plan.chunk} borrows its work buffers from the VRAM cache"
    plan = with_policies(config, budgets.plan, tiers := budgets.tiers, why)
    in_ram = tier_bytes(layout, tiers, Tier.RAM)
    if gpu:
        is_short = in_ram + PIN_RESERVE > machine.available_ram
        pin_mode = config.pin_mode or ("paced" if is_short else "bulk")
        plan = replace(plan, pin_mode=pin_mode, pinnable_bytes=gpu.pinnable_bytes)
    if config.pcie_share is not None and (plan.vram_cache or (gpu and in_ram)):
        plan = replace(plan, pcie_share=config.pcie_share)
    elif gpu and in_ram:
        plan = with_balanced_shares(plan, facts, machine, gpu, pinned_share(in_ram, gpu))
    elif plan.vram_cache:
        plan = replace(plan, pcie_share=0.5)  # There is no link to measure.
    explanation = explain(plan, layout, tiers, why, [f"{each.name:<12}{each}" for each in budgets.ledgers])
    warnings = list(idle_settings(config, plan, layout, tiers, facts, gpu))
    return Proposal(plan, explanation, warnings, budgets.process_bytes)


def check_machine(config: EngineConfig, machine: Machine) -> Gpu | None:
    """Refuses what this machine cannot do with any model. Returns the GPU to use, as large as the config has it."""
    if config.simd not in (None, *machine.simd):
        raise StrataError(f"simd={config.simd} does not run on this processor. It runs: {', '.join(machine.simd)}.")
    gpu = machine.gpu if config.device in (None, "cuda") and isinstance(machine.gpu, Gpu) else None
    if config.device == "cuda" and not gpu:
        raise StrataError(f"device=cuda has no GPU to use: {machine.gpu}. Or set device=cpu.")
    if gpu and config.vram_total and (hidden := gpu.total_bytes - config.vram_total) > 0:
        gpu = replace(gpu, total_bytes=config.vram_total, free_bytes=max(0, gpu.free_bytes - hidden))
    if gpu and config.pin_total is not None and (gpu.pinnable_bytes is None or config.pin_total < gpu.pinnable_bytes):
        gpu = replace(gpu, pinnable_bytes=config.pin_total)
    for key, budget, card in [("memory.vram", config.vram, gpu), ("memory.ram", config.ram, None)]:
        name, total = ("VRAM", card.total_bytes) if card else ("RAM", machine.total_ram)
        if budget and budget.unit == "bytes" and budget.amount > total:
            raise StrataError(
                f"{key} is an impossible budget: it asks for {mib(budget.amount)}, "
                f"and this machine has {mib(total)} of {name}."
            )
    return gpu


def first_plan(config: EngineConfig, device: str, top_k: int) -> Plan:
    """Returns a plan with the choices that do not depend on memory. On a GPU, `auto` starts out with a cache."""
    rank, percent = int(config.tail_skip.amount), config.tail_skip.amount
    if config.tail_skip.unit == "%":
        rank = min(max(1, round(top_k * percent / 100)), top_k - 1) if percent else 0
    is_free = device == "cuda" and not config.tier
    return Plan(
        device=device,
        vram_cache=(float(is_free) if config.vram_cache is None else config.vram_cache) * (config.pcie_share != 0),
        file_io=config.file_io,
        pin_mode="none",
        max_context=config.max_context or _USUAL_CONTEXT,
        kv=config.kv,
        parallel=config.parallel or 1,
        prompt_cache=config.prompt_cache,
        archive_dir=str(config.archive_dir or "") if config.prompt_cache and device != "reference" else "",
        archive_bytes=config.archive_bytes,
        skip_rank=rank if rank < top_k else 0,
        adapt_async=is_free if config.adapt_async is None else config.adapt_async,
        lookahead=config.lookahead,
    )


def with_policies(config: EngineConfig, plan: Plan, tiers: NDArray[np.uint8], why: dict[str, str]) -> Plan:
    """Chooses the placement and the lookahead that suit the tiers. A policy that the user names gets no additions."""
    if config.tier:
        return replace(plan, tier=config.tier)
    on_file, moves = int((tiers == Tier.FILE).sum()), len(np.unique(tiers)) > 1
    if not moves:
        why["tier"] = "VRAM caches the experts in RAM" if plan.vram_cache else "all experts are in one tier"
    else:
        why["tier"] = f"{on_file:,} experts are on file" if on_file else "some experts are locked in VRAM"
    is_async = plan.adapt_async and (moves or config.adapt_async is not None)
    plan = replace(plan, tier=spec_of(Follow if moves else Static), adapt_async=bool(is_async))
    lookahead = make_policy("lookahead", plan.lookahead)
    is_free = type(lookahead) is Auto and lookahead.device != "cpu" and lookahead.switch != 0
    drafts = make_policy("speculation", plan.speculation).widest > 1
    plan = replace(plan, recalls=is_free and drafts and on_file > 0 and plan.device != "reference")
    if is_free and plan.vram_cache and plan.device == "cuda":
        why["lookahead"] = "PCIe can fill the cache while the dense layers run"
        return replace(plan, lookahead=spec_of(Preload, **asdict(lookahead)))
    if is_free and on_file and plan.device == "cpu" and not (lookahead.switch or lookahead.stats):
        why["lookahead"] = "on the CPU, predictions cost more than they save"
        return replace(plan, lookahead=spec_of(Never, **asdict(lookahead)))
    return plan


def explain(plan: Plan, layout: ExpertSizes, tiers: NDArray[np.uint8], why: dict[str, str], memory: list[str]) -> str:
    lookahead = make_policy("lookahead", plan.lookahead)
    vram, ram, file = (int((tiers == tier).sum()) for tier in Tier)
    cached = f" and {slots:,} cached" if (slots := int(plan.cache_slots(layout).sum())) else ""
    why = {"lookahead": lookahead.decide(tiers).reason} | why
    speculation = _name(make_policy("speculation", plan.speculation)).replace("plain", "off")
    chosen = {
        "device": plan.device,
        "threads": f"{plan.threads}, with {plan.simd} kernels",
        "context": f"{plan.max_context:,} tokens",
        "parallel": f"{plan.parallel} {'requests' if plan.parallel > 1 else 'request'} at once",
        "chunk": f"{plan.longest_chunk} tokens",
        "tier": _name(make_policy("tier", plan.tier)) + ", in the background" * plan.adapt_async,
        "lookahead": _name(lookahead).replace("auto", "on") if lookahead.decide(tiers).predicts else "off",
        "speculation": speculation + ", with its experts read ahead" * plan.recalls,
        "experts": f"{vram:,} locked{cached} in VRAM, {ram:,} in RAM, {file:,} on file",
    }
    if not layout.layers:
        chosen["experts"] = "none, since the model is dense"
        del chosen["tier"], chosen["lookahead"]
    lines = [f"{key:<12}{value}" + (f": {why[key]}" if key in why else "") for key, value in chosen.items()]
    return "\n  ".join(["Plan:", *lines, *memory])


def _name(policy: object) -> str:
    return type(policy).__name__.lower()


def _share(
    config: EngineConfig, plan: Plan, facts: ModelFacts, machine: Machine, gpu: Gpu | None, why: dict[str, str]
) -> Budgets:
    """Shares out the memory, with the MTP head if that is named or pays. It is never worth a new file tier."""
    if config.speculation:
        return share_memory(config, replace(plan, speculation=config.speculation), facts, machine, gpu)
    plain = share_memory(config, plan, facts, machine, gpu)
    why["speculation"] = "the MTP head would take too much of the experts' memory"
    if config.tier or not facts.head:
        why["speculation"] = "a named tier runs alone" if config.tier else "the model has no MTP head"
        return plain
    with suppress(StrataError):
        drafting = share_memory(config, replace(plan, speculation=spec_of(Mtp, **config.drafting)), facts, machine, gpu)
        fastest = [each.ledgers[0].parts["experts"] for each in (plain, drafting)]
        opens_file_tier = Tier.FILE in drafting.tiers and Tier.FILE not in plain.tiers
        if fastest[1] >= (1 - _HEAD_SHARE) * fastest[0] and not opens_file_tier:
            why["speculation"] = "the model has an MTP head, and there is room for it"
            return drafting
    return plain


def _largest_context(
    config: EngineConfig, plan: Plan, facts: ModelFacts, machine: Machine, gpu: Gpu | None, why: dict[str, str]
) -> int:
    trained = facts.pack.count("context_length", _USUAL_CONTEXT)

    def expert_bytes(context: int) -> list[int]:
        """Returns what the fastest memory holds, and what is not on file. A dense model has only room to spare."""
        budgets = share_memory(config, replace(plan, max_context=min(context, trained)), facts, machine, gpu)
        if not facts.model.experts.layers:
            return [each.room() + each.parts["conversations"] for each in budgets.ledgers]
        in_memory = sum(tier_bytes(facts.model.experts, budgets.tiers, tier) for tier in (Tier.VRAM, Tier.RAM))
        return [budgets.ledgers[0].parts["experts"], in_memory]

    most = expert_bytes(min(_CONTEXTS))
    for context, share in _CONTEXTS.items():
        with suppress(StrataError):
            if all(left >= (1 - share) * had for left, had in zip(expert_bytes(context), most, strict=True)):
                break
    why["context"] = "the model was trained on that many" if context >= trained else "kv.max_context changes it"
    return min(context, trained)
