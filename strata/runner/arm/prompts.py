"""Tokenises an arm's requests, and checks that they fit its context."""

import logging
from dataclasses import replace

from strata.backends.limits import KV_BLOCK
from strata.chat.prompt import Prompt
from strata.engine.request import Request
from strata.errors import StrataError
from strata.planner.config import MAX_CONTEXT
from strata.planner.plan import ModelFacts
from strata.runner.arm.options import Options
from strata.runner.workload.requests import encode_requests, of_length
from strata.runner.workload.turns import encode_turns

_log = logging.getLogger(__name__)
_CONTEXT_STEP = 1024


class Encoder:
    """It remembers conversations, since long ones take seconds and most arms share them."""

    def __init__(self) -> None:
        self._known: list[tuple[object, dict[str, Prompt]]] = []

    def prompts(self, options: Options, facts: ModelFacts, length: int | None) -> tuple[Options, dict[str, list[int]]]:
        """Returns the options as the prompts have changed them, and each prompt's ids."""
        if options.job.turns:
            options, prompts = self._turns(options, facts)
        else:
            prompts = _lone_prompts(options, facts, length)
        return _with_streams(options, prompts), prompts

    def _turns(self, options: Options, facts: ModelFacts) -> tuple[Options, dict[str, list[int]]]:
        context = MAX_CONTEXT if options.fits_context else options.engine.max_context or 0
        key = facts.pack.path, context, options.requests
        if (prompts := next((prompts for other, prompts in self._known if other == key), None)) is None:
            self._known.append((key, prompts := encode_turns(options.requests, facts.pack, context)))
        return _with_turns(options, facts, prompts), {name: prompt.ids for name, prompt in prompts.items()}


def _lone_prompts(options: Options, facts: ModelFacts, length: int | None) -> dict[str, list[int]]:
    job, requests, context = options.job, options.requests, options.engine.max_context or 0

    def check(ids: list[int]) -> None:
        Request(ids, max(job.max_tokens, job.warmup_tokens)).check(facts, context)

    if length:  # A prompt that is to be cut may have any length.
        prompts = of_length(encode_requests(requests, facts.pack), length, facts.pack)
        requests = [replace(each, messages=None, text=None, ids=prompts[each.name]) for each in requests]
    return encode_requests(requests, facts.pack, context, check)


def _with_turns(options: Options, facts: ModelFacts, prompts: dict[str, Prompt]) -> Options:
    """Returns the options with the turns' anchors and a context that holds them."""
    job, context = options.job, options.engine.max_context or 0
    tokens = {name: job.tokens_of(name) for name in prompts}
    first = next(iter(prompts))
    tokens[first] = max(tokens[first], job.warmup_tokens)
    if options.fits_context:
        needed = max(len(prompt.ids) + tokens[name] for name, prompt in prompts.items())
        context = _grown(context, needed)
    for name, prompt in prompts.items():
        try:
            Request(prompt.ids, tokens[name]).check(facts, context)
        except StrataError as error:
            raise StrataError(f"Request {name}: {error}") from error
    job = replace(job, turns={name: replace(turn, anchors=prompts[name].anchors) for name, turn in job.turns.items()})
    return options._replace(job=job, engine=replace(options.engine, max_context=context))


def _with_streams(options: Options, prompts: dict[str, list[int]]) -> Options:
    """The streams share the context. Each needs up to two blocks beyond its tokens."""
    job, context = options.job, options.engine.max_context or 0
    followed = {turn.follows for turn in job.turns.values()}
    sizes = [len(ids) + job.tokens_of(name) + 2 * KV_BLOCK for name, ids in prompts.items() if name not in followed]
    longest = sorted(sizes * len(job.seeds))[-min(job.concurrency, options.engine.parallel or 1) :]
    if len(longest) < 2 or sum(longest) <= context:
        return options
    if options.fits_context:
        return options._replace(engine=replace(options.engine, max_context=_grown(context, sum(longest))))
    if not job.llamacpp_bin:
        _log.warning(f"kv.max_context={context} may make requests wait: {len(longest)} need up to {sum(longest):,}.")
    return options


def _grown(context: int, needed: int) -> int:
    return max(context, min(-(-needed // _CONTEXT_STEP) * _CONTEXT_STEP, MAX_CONTEXT))
