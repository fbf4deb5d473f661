"""Speed beside llama.cpp: the same file, threads and token counts, everything resident, in alternating order."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.runs import GRANITE, strata_run
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.sources import locate

PROMPT_TOKENS, DECODE_TOKENS, PASSES = 512, 128, 3

Speeds = dict[str, float]


def ours(model: Path, device: str, threads: int) -> Speeds:
    """As llama-bench: a prompt of random ids, and decode from an empty context, each after a warm-up."""
    ids = random.Random(0).choices(range(model_of(Pack(model)).vocabulary), k=PROMPT_TOKENS)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as workload:
        print(
            json.dumps({"name": "prompt", "ids": ids}),
            json.dumps({"name": "decode", "ids": ids[:1]}),
            sep="\n",
            file=workload,
            flush=True,
        )
        [result] = strata_run(
            f"pack.path={model}",
            f"device={device}",
            f"threads={threads}",
            "memory.vram=100%" if device == "cuda" else "memory.ram=100%",
            f"workload.path={workload.name}",
            f"workload.max_tokens={DECODE_TOKENS + 1}",
            f"workload.seeds={list(range(PASSES))}",
            "workload.warmup_tokens=4",
            "workload.ignore_eos=true",
        )
    return {
        name: statistics.median(r["metrics"][f"{name}_tok_s"] for r in result["requests"] if r["name"] == name)
        for name in ("prompt", "decode")
    }


def peers(bench: Path, model: Path, device: str, threads: int) -> Speeds:
    """The better of flash attention on and off, for each measure."""
    flags = {"-m": model, "-t": threads, "-p": PROMPT_TOKENS, "-n": DECODE_TOKENS, "-r": PASSES, "-fa": "0,1"}
    flags |= {"-ngl": 999 if device == "cuda" else 0, "-o": "json"}
    command = [str(bench), *(str(word) for pair in flags.items() for word in pair)]
    rows = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {
        name: max(statistics.median(row["samples_ts"]) for row in rows if row[count])
        for name, count in [("prompt", "n_prompt"), ("decode", "n_gen")]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench, built natively")
    parser.add_argument("--model", default=GRANITE, help="as pack.path")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    case = locate(arguments.model), arguments.device, arguments.threads

    engines = {"strata": lambda: ours(*case), "llama.cpp": lambda: peers(arguments.llama_bench, *case)}
    rounds = [
        {name: engines[name]() for name in sorted(engines, reverse=bool(number % 2))}
        for number in range(arguments.rounds)
    ]
    for measure in ("decode", "prompt"):
        medians = (f"{name} {statistics.median(each[name][measure] for each in rounds):,.1f} tok/s" for name in engines)
        ratios = sorted(each["strata"][measure] / each["llama.cpp"][measure] for each in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{measure}: {', '.join(medians)}; ratio {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
