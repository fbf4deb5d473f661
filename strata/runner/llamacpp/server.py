"""Starts a llama-server on loopback and behind a key, and asks it for answers by token ids."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from strata.runner.arm.in_flight import all_at_once
from strata.runner.arm.job import Job
from strata.runner.llamacpp.build import PROGRAM
from strata.runner.llamacpp.flags import Flags, words
from strata.runner.server.answers import Answer, metrics_from
from strata.runner.server.endpoint import Endpoint
from strata.runner.server.process import LOOPBACK, ServerProcess, free_port

_RANDOM_SEED = 2**32 - 1  # To llama.cpp, this asks for a random seed.
# Some builds parse every answer as a chat message, and fail one that is not whole UTF-8. This grammar reads nothing.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class Server(Endpoint):
    process: ServerProcess

    def __init__(self, program: Path, flags: Flags, cap_prefix: Sequence[str] = (), quiet: bool = False) -> None:
        port, key = free_port(), secrets.token_hex(16)
        command = [*cap_prefix, str(program), *words(flags), "--host", LOOPBACK, "--port", str(port)]
        # LLAMA_ARG_ variables are flags too. They could move the address, or change the arm with no record of it.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        process = ServerProcess(PROGRAM, command, environment | {"LLAMA_API_KEY": key}, quiet=quiet)
        super().__init__(PROGRAM, f"http://{LOOPBACK}:{port}", key, process)


def ask(
    server: Server, job: Job, prompt: list[int], seed: int, length: int, exact: bool, reuse: bool = False
) -> Answer:
    """An `exact` answer goes on past an end token. With `reuse`, a cached prefix is not computed.

    The server times the request. Streaming each token here would take CPU time from it. Its clock misses a wait
    behind other requests, so among those the first token has all the time that decode did not take.
    """
    sampler, start = job.sampler, time.perf_counter()
    reply = server.post(
        "/completion",
        {
            "prompt": prompt,
            "n_predict": length,
            "ignore_eos": exact,
            "cache_prompt": reuse,
            "return_tokens": True,
            "response_fields": ["tokens", "timings"],
            "chat_parser": _NO_PARSER,
            "samplers": ["top_k", "top_p", "temperature"],
            "top_k": sampler.top_k if sampler.temperature else 1,
            "top_p": sampler.top_p,
            "temperature": sampler.temperature,
            "seed": seed % _RANDOM_SEED,
        },
    )
    timings, whole_ms = reply["timings"], 1e3 * (time.perf_counter() - start)
    first_token_ms = timings["prompt_ms"] if job.concurrency == 1 else whole_ms - timings["predicted_ms"]
    return Answer(
        tokens=len(reply["tokens"]),
        output_ids=reply["tokens"],
        prompt_tokens=len(prompt),
        reused_tokens=len(prompt) - timings["prompt_n"],
        first_token_s=first_token_ms / 1e3,
        decode_s=timings["predicted_ms"] / 1e3,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )


def ask_together(server: Server, job: Job, prompts: list[list[int]], length: int) -> dict[str, float]:
    """Has all the prompts answered at once, and returns the metrics."""
    return metrics_from(
        *all_at_once(lambda index: ask(server, job, prompts[index], job.seeds[0], length, exact=True), len(prompts))
    )
