"""Prints finished sweeps as rows of a table: both speeds, their ratio, and the share of the physical limit.

Run it on the sweeps' machine while that is idle, since it measures the rates then, with none of strata's kernels.

Decode is limited by each tier's bytes over its rate. A prompt is limited by the experts that cross PCIe on `cuda`,
and by one int8 product for each weight and token on `cpu`. The share errs low: it counts neither the KV cache,
recurrent state, moves, preloads and wasted reads, nor the waits between a layer's parts.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rates import file_bytes_per_s, gpu_bytes_per_s, int8_products_per_s, ram_bytes_per_s
from strata.models import model_of
from strata.pack.pack import Pack
from strata.runner.arm.job import Job
from strata.runner.arm.measure import dense_matrices
from strata.runner.records.comparison import Comparison, compare, finished
from strata.runner.records.findings import medians
from strata.runner.records.folder import load_sweep
from strata.runner.records.results import recover_results

_TIERS = {"vram": "VRAM", "ram": "RAM", "pcie": "PCIe", "file": "file"}
_HEADER = ["arm", "measure", "tok/s", "baseline, tok/s", "ratio (95% interval)", "share of the limit", "limit"]


@dataclass(frozen=True)
class Rates:
    """Each is in bytes per second, and 0 for a tier that is not used."""

    ram: float = 0
    vram: float = 0
    pcie: float = 0
    file: float = 0


def decode_limit_s(sizes: dict[str, float], rates: Rates) -> float:
    """All tiers work at once, so the slowest sets the time. The CPU and PCIe could trade their bytes freely."""
    loads = [(sizes["vram"], rates.vram), (sizes["file"], rates.file)]
    loads.append((sizes["ram"] + sizes["pcie"], rates.ram + rates.pcie))
    return max(size / rate for size, rate in loads if size)


def decode_limit(job: Job, metrics: dict[str, float]) -> tuple[float | None, str]:
    """Returns the limit in tokens per second, and what it comes from."""
    if "ram_bytes_per_token" not in metrics:
        return None, "none is defined with drafts"
    sizes = {tier: metrics[f"{tier}_bytes_per_token"] for tier in _TIERS}
    vram, pcie = gpu_bytes_per_s() if job.plan.device == "cuda" else (0, 0)
    ram = ram_bytes_per_s(job.plan.threads) if sizes["ram"] or sizes["pcie"] else 0
    rates = Rates(ram, vram, pcie, file_bytes_per_s(Path(job.plan.model_path)) if sizes["file"] else 0)
    parts = (
        f"{name} {sizes[tier] / 1e6:,.0f} MB at {getattr(rates, tier) / 1e9:,.1f} GB/s"
        for tier, name in _TIERS.items()
        if sizes[tier]
    )
    return 1 / decode_limit_s(sizes, rates), ", ".join(parts)


def prompt_limit(job: Job, metrics: dict[str, float]) -> tuple[float | None, str]:
    model = model_of(Pack(Path(job.plan.model_path)))
    layout = model.experts
    if job.plan.device == "cuda":
        if not (size := metrics.get("streamed_experts_per_prompt", 0) * layout.expert_bytes.mean()):
            return None, "no streamed expert is on record"
        tokens, pcie = sum(map(len, job.prompts.values())) / len(job.prompts), gpu_bytes_per_s()[1]
        return tokens * pcie / size, f"PCIe {size / 1e9:,.1f} GB a prompt at {pcie / 1e9:,.1f} GB/s"
    # The output matrix and the last layer's experts meet a prompt's last token alone.
    products = sum(math.prod(matrix.shape) for matrix in dense_matrices(model) if matrix.shape[0] != model.vocabulary)
    products += layout.top_k * sum(math.prod(matrix.shape) for layer in layout.matrices[:-1] for matrix in layer)
    peak = int8_products_per_s(job.plan.threads)
    return peak / products or None, f"compute: {products / 1e6:,.0f} M int8 products at {peak / 1e9:,.0f} G/s"


def rows_of(folder: Path) -> Iterator[list[str]]:
    sweep, results = load_sweep(folder / "sweep.json"), recover_results(folder / "results.jsonl")
    metrics = {arm.name: medians(each.metrics for each in finished(results, arm.name).values()) for arm in sweep.arms}
    for comparison in compare(sweep, results):
        job, own = sweep.jobs.get(comparison.arm), metrics[comparison.arm]
        if not job or not own or job.llamacpp_bin or job.trace_path:
            continue
        longest = max(map(len, job.prompts.values()))
        for measure in ["decode"] * ("decode_tok_s" in own) + ["prompt"] * (job.is_prompt_only or longest >= 512):
            speed, baseline = own[f"{measure}_tok_s"], metrics[comparison.baseline_arm].get(f"{measure}_tok_s")
            limit, source = (decode_limit if measure == "decode" else prompt_limit)(job, own)
            yield [
                comparison.arm + " (synthetic)" * job.synthetic,
                measure if measure == "decode" else f"prompt, {longest:,} tokens",
                f"{speed:,.1f}",
                f"{baseline:,.1f}" if baseline and comparison.verdict != "baseline" else "",
                _ratio(comparison, measure) if measure == "prompt" or sweep.metric == "decode_tok_s" else "",
                f"{speed / limit:.0%}" if limit else "",
                f"{limit:,.1f} tok/s: {source}" if limit else source,
            ]


def _ratio(comparison: Comparison, measure: str) -> str:
    ratio, interval = comparison.ratio, comparison.interval
    if measure == "prompt":
        ratio, interval = comparison.prompt_ratio, comparison.prompt_interval
    if ratio is None or comparison.verdict == "baseline":
        return ""
    return f"{ratio:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{ratio:.2f} (one round)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path, help="their folders")
    folders = parser.parse_args().sweeps
    for folder in (folder for folder in folders if not (folder / "sweep.json").is_file()):
        parser.error(f"{folder} is not a sweep's folder: it has no sweep.json")
    for row in [_HEADER, ["---", "---", *["---:"] * 4, "---"]]:
        print(f"| {' | '.join(row)} |")
    for folder in folders:
        for row in rows_of(folder):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
