"""Checks the keys that an arm has beside the engine's, and turns them into plain values."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from strata.engine.sampling import Sampler
from strata.errors import StrataError, one_of, whole_number
from strata.planner.config import MAX_CONTEXT, MAX_PARALLEL, EngineConfig, read_config, read_size
from strata.planner.plan import Plan
from strata.platform.paths import user_path
from strata.policies.lookahead import Never
from strata.policies.placement import Static
from strata.policies.specs import spec_of
from strata.policies.speculation import Plain
from strata.runner.arm.idle import changed_keys
from strata.runner.arm.job import PREMISES, Job, Turn
from strata.runner.server.job import read_server, words_of
from strata.runner.workload.entries import MAX_REQUESTS
from strata.runner.workload.requests import Request, read_requests

_MOST_STREAMS = 256  # Each is a thread of the measuring process.


class Options(NamedTuple):
    engine: EngineConfig
    job: Job  # It has only the fields that need no model.
    requests: list[Request]
    cap: int | Literal["auto"] | None
    fits_context: bool = False  # The context grows to hold the longest turn, and all streams.


def read_options(config: dict[str, Any], own_keys: Collection[str] = ()) -> Options:
    """`own_keys` are those that the user has set."""
    job, cap, prompt_cache = _job(config), config["memory"]["cap"], config["workload"]["prompt_cache"]
    requests, given = read_requests(config["workload"]), {*own_keys, *changed_keys(config)}
    if any(request.is_turn for request in requests):
        job, prompt_cache = _with_turns(job, requests, given), prompt_cache or "workload.prompt_cache" not in given
    cap = cap if cap == "auto" else read_size("memory.cap", cap)
    if config["engine"]["name"] == "server":  # The engine's keys are not checked, since they mean nothing to it.
        server = read_server(config, given, job.llamacpp_flags or [])
        job = replace(job, server=server, plan=Plan(prompt_cache=prompt_cache), premise=None, trace=False)
        job = replace(job, memory_cap=cap if isinstance(cap, int) and server.command else None)
        return Options(EngineConfig(), job, requests, cap)
    engine = replace(read_config(config, prompt_cache), archive_dir=None, archive_bytes=EngineConfig.archive_bytes)
    if not engine.max_context:
        raise StrataError("kv.max_context=auto is for chat and serving. A measurement needs a number of tokens.")
    if not engine.parallel and (job.concurrency > 1 or job.llamacpp_bin):
        engine = replace(engine, parallel=min(job.concurrency, MAX_PARALLEL))
    if job.llamacpp_bin:
        engine = _for_llamacpp(engine)
    # The kernel kills a process that outgrows its cap. llama.cpp maps its experts, so its budget may be larger.
    if isinstance(cap, int) and not (job.llamacpp_bin and engine.ram):
        engine = replace(engine, ram_total=min(cap, engine.ram_total or cap))
    return Options(engine, job, requests, cap, "kv.max_context" not in own_keys)


def _with_turns(job: Job, requests: list[Request], given: set[str]) -> Job:
    """Unless the user says otherwise, every arm writes as many tokens as the recorded reply had."""
    if len(job.seeds) > 1 or "workload.prompt_tokens" in given:
        key = "workload.prompt_tokens" if len(job.seeds) == 1 else "several workload.seeds"
        raise StrataError(f"Conversations cannot run with {key}: their turns would share other prefixes. Leave it out.")
    turns = {each.name: Turn(each.reply_tokens or job.max_tokens, follows=each.follows) for each in requests}
    longest = max(turn.reply_tokens for turn in turns.values())
    most = min(job.max_tokens, longest) if "workload.max_tokens" in given else longest
    return replace(job, turns=turns, max_tokens=most, ignore_eos=job.ignore_eos or "workload.ignore_eos" not in given)


def _job(config: dict[str, Any]) -> Job:
    workload, engine = config["workload"], config["engine"]
    if workload["prompt_tokens"] is not None:
        whole_number("workload.prompt_tokens", workload["prompt_tokens"], most=MAX_CONTEXT)
    if workload["limit"] is not None:
        whole_number("workload.limit", workload["limit"], most=MAX_REQUESTS)
    if not workload["seeds"]:
        raise StrataError("workload.seeds is empty. Each request runs once per seed, so give at least one.")
    one_of("workload.replay", workload["replay"], (False, True, "auto"))
    name = one_of("engine.name", engine["name"], ("strata", "llamacpp", "server", "replay"))
    save_profile = config["pack"]["save_profile"] and user_path(config["pack"]["save_profile"])
    if save_profile and (save_profile.is_dir() or not save_profile.parent.is_dir()):
        raise StrataError(f"pack.save_profile={save_profile} must name a file in a folder that exists.")
    concurrency = whole_number("workload.concurrency", workload["concurrency"], most=_MOST_STREAMS)
    if concurrency > 1 and name == "strata" and (config["trace"] or save_profile):
        raise StrataError(
            f"{'trace' if config['trace'] else 'pack.save_profile'} records the routing of one request at a time. "
            "Leave it out, or set workload.concurrency=1."
        )
    return Job(
        sampler=Sampler(**config["sampling"]),
        seeds=[whole_number("workload.seeds", seed, least=0, most=2**64 - 1) for seed in workload["seeds"]],
        max_tokens=whole_number("workload.max_tokens", workload["max_tokens"]),
        warmup_tokens=whole_number("workload.warmup_tokens", workload["warmup_tokens"], least=0),
        ignore_eos=workload["ignore_eos"],
        concurrency=1 if name == "replay" else concurrency,
        premise=one_of("premise", config["premise"], (None, *PREMISES)),
        trace=config["trace"],
        save_profile=str(save_profile) if save_profile else None,
        trace_path=_needed(engine, "trace", "a file that trace=true has saved") if name == "replay" else None,
        llamacpp_bin=_needed(engine, "bin", "the folder of llama.cpp's programs") if name == "llamacpp" else None,
        llamacpp_flags=_words("engine.flags", engine["flags"]),
    )


def _for_llamacpp(config: EngineConfig) -> EngineConfig:
    """Leaves out strata's own policies. llama.cpp drafts only if it is asked to."""
    names = ("adapt_async", "vram_cache", "pcie_share", "pin_mode", "tail_skip")
    config = replace(config, **{name: getattr(EngineConfig, name) for name in names})
    speculation = config.speculation or spec_of(Plain)
    return replace(config, tier=spec_of(Static), lookahead=spec_of(Never), speculation=speculation)


def _words(key: str, text: str | None) -> list[str] | None:
    words = None if text is None else words_of(key, text)
    if words and not words[0].startswith("-"):
        raise StrataError(f"{key} starts with {words[0]}, which is no flag. Write it as in `--flash-attn on`.")
    return words


def _needed(engine: dict[str, Any], key: str, meaning: str) -> str:
    if not engine[key]:
        raise StrataError(f"engine={engine['name']} needs engine.{key}, {meaning}.")
    return str(user_path(engine[key]))
