"""Times `strata-chat -p` from its start to its first output, beside one direct read of the model's file.

    python -m benchmarks.first_token [MODEL] [overrides ...]

It fails if the median is more than --allowance seconds longer than the read. A first run fills the caches.
"""

import argparse
import statistics
import subprocess
import sys
import time

from benchmarks.rates import file_bytes_per_s
from strata.config.compose import compose_request
from strata.pack.source import read_source
from strata.pack.split import part_paths


def first_output_s(overrides: list[str]) -> float:
    command, start = (
        [sys.executable, "-m", "strata.cli.chat", *overrides, "-n", "8", "-p", "Hello!"],
        time.perf_counter(),
    )
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as chat:
        assert chat.stdout
        first, seconds = chat.stdout.read(1), time.perf_counter() - start
        chat.communicate()
    if chat.returncode or not first:
        raise SystemExit("strata-chat gave no answer. Run it alone to see why.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--allowance", type=float, default=1.5)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    _, *times = (first_output_s(arguments.overrides) for _ in range(1 + arguments.rounds))
    source = read_source(compose_request(arguments.overrides, False).arms[0].config["pack"])
    assert source
    read_s = sum(part.stat().st_size / file_bytes_per_s(part) for part in part_paths(source.file()))
    median = statistics.median(times)
    print(
        f"First output after {median:.2f} s ({min(times):.2f} to {max(times):.2f}); "
        f"reading the file takes {read_s:.2f} s; the difference is {median - read_s:.2f} s."
    )
    if median - read_s > arguments.allowance:
        raise SystemExit(f"That is over {arguments.allowance:g} s.")


if __name__ == "__main__":
    main()
