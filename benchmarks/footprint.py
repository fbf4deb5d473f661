"""On `cpu`: how much of the memory left out of a budget is really saved, and the time to the first token."""

import argparse
import statistics
import subprocess
import tempfile
import time

from benchmarks.runs import COMMAND, GRANITE, strata_run
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.sources import locate

STARTS = 5


def memory(model: str) -> None:
    arms = strata_run(
        "-m", f"pack.path={model}", "device=cpu", "memory.ram=100%,25%", "repeats=1", "workload.max_tokens=32"
    )
    whole, quarter = (arm["metrics"] for arm in arms)
    left_out_mib = quarter["file_experts"] * model_of(Pack(locate(model))).experts.expert_bytes.mean() / 2**20
    saved_mib = whole["peak_rss_mib"] - quarter["peak_rss_mib"]
    print(
        f"peak RSS: {whole['peak_rss_mib']:,.0f} MiB with all resident, {quarter['peak_rss_mib']:,.0f} MiB at 25%; "
        f"saved {saved_mib / left_out_mib:.0%} of the {left_out_mib:,.0f} MiB left out"
    )


def first_token_s(model: str) -> float:
    """From starting the command, in a new output folder, to the first byte of the answer."""
    with tempfile.TemporaryDirectory() as runs:
        start = time.perf_counter()
        command = [*COMMAND, f"pack.path={model}", f"runs={runs}", "workload.max_tokens=4"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            process.stdout.readline()  # the request's name
            answered = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
    if process.returncode or not answered:
        raise SystemExit("strata-run failed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="as pack.path")
    model = parser.parse_args().model
    memory(model)  # fills the caches too
    seconds = sorted(first_token_s(model) for _ in range(STARTS))
    print(f"first token: {statistics.median(seconds):.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})")


if __name__ == "__main__":
    main()
