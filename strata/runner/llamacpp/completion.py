"""One request to llama-server, with strata's sampling and strata's line between prompt and decode."""

from dataclasses import dataclass

from strata.runner.arm.job import Job
from strata.runner.llamacpp.server import Server

_RANDOM_SEED = 2**32 - 1  # to llama.cpp
# Some builds parse every answer as a chat message, and fail one that is not whole UTF-8. This grammar reads nothing.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


@dataclass(frozen=True)
class Answer:
    output_ids: list[int]
    prompt_tokens: int  # that were computed
    first_token_s: float
    decode_s: float
    drafted: int
    accepted: int

    @property
    def decode_tokens(self) -> int:
        """The prompt yields the first token. Some builds count it in their own rate, but none in its time."""
        return len(self.output_ids) - 1


def ask(server: Server, job: Job, prompt: list[int], seed: int, length: int | None, reuse: bool = False) -> Answer:
    """Exactly `length` tokens, or else as the workload says. With `reuse`, a prefix in its cache is not computed."""
    sampler = job.sampler
    reply = server.complete(
        {
            "prompt": prompt,
            "n_predict": length or job.max_tokens,
            "ignore_eos": job.ignore_eos or length is not None,
            "cache_prompt": reuse,
            "return_tokens": True,
            "response_fields": ["tokens", "timings"],
            "chat_parser": _NO_PARSER,
            "samplers": ["top_k", "top_p", "temperature"],
            "top_k": sampler.top_k if sampler.temperature else 1,
            "top_p": sampler.top_p,
            "temperature": sampler.temperature,
            "seed": seed % _RANDOM_SEED,
        }
    )
    timings = reply["timings"]
    return Answer(
        output_ids=reply["tokens"],
        prompt_tokens=timings["prompt_n"],
        first_token_s=timings["prompt_ms"] / 1e3,
        decode_s=timings["predicted_ms"] / 1e3,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
