"""Times the first token of prompts of several lengths, or of a short second turn, in a sweep of two arms.

    python -m benchmarks.prompt_lengths prompts|turn [overrides ...]

One process of each arm reads all the prompts, so the model is loaded only once a round.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.runs import paired_row, strata_run

LENGTHS = (40, 256, 1024, 4096, 16384)
_WORDS = re.findall(r"\w+", "the cat sat and ran for one day but saw two men who had not yet got our new red car")


def text_of(tokens: int) -> str:
    """Each word is a token in most vocabularies, and in the synthetic model's guess."""
    return " ".join(random.Random(tokens).choices(_WORDS, k=tokens))


def prompts() -> list[dict[str, Any]]:
    """The first is not reported, since an engine may load its kernels for long prompts only then."""
    return [{"text": text_of(1000)}, *({"name": f"{length:,} tokens", "text": text_of(length)} for length in LENGTHS)]


def second_turn() -> list[dict[str, Any]]:
    """With the template's markers, the new messages come to about 20 tokens."""
    later = [{"role": "assistant", "content": text_of(2)}, {"role": "user", "content": text_of(5)}]
    first = {"name": "first turn", "system": "Be brief.", "prompt": text_of(3970), "reply_tokens": 8}
    return [first, {"name": "second turn", "follows": first["name"], "messages": later, "reply_tokens": 8}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("prompts", "turn"))
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    requests, own = (prompts(), ["workload.prompt_tokens=null"]) if options.case == "prompts" else (second_turn(), [])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "requests.json")).write_text(json.dumps(requests), encoding="utf-8")
        results = strata_run("-m", *options.overrides, *own, f"workload.path={path}")
    by_arm = defaultdict[str, list[dict[str, Any]]](list)
    for result in results:
        by_arm[result["arm"]].append({each["name"]: each["metrics"] for each in result["requests"]})
        print(result["arm"], result["decisions"].get("flags", ""), *result["warnings"])
    if sorted(by_arm) != ["llamacpp", "strata"]:
        raise SystemExit("The sweep must have the arms llamacpp and strata, and no others.")
    print("| request | tokens read | llama.cpp, ms | strata, ms | ratio (95% interval) | experts over PCIe |")
    print("|---|---:|---:|---:|---|---:|")
    for name in (each["name"] for each in requests if "name" in each):
        peer, ours = ([each[name] for each in by_arm[arm]] for arm in ("llamacpp", "strata"))
        read = " and ".join(f"{each[0]['prompt_tokens'] * (1 - each[0]['reused_share']):,.0f}" for each in (peer, ours))
        times = [(one["first_token_ms"], other["first_token_ms"]) for one, other in zip(peer, ours, strict=True)]
        streamed = statistics.median(each.get("streamed_experts_per_prompt", 0) for each in ours)
        print(f"| {name} | {read} {paired_row(times)} {streamed:,.0f} |")


if __name__ == "__main__":
    main()
