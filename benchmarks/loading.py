"""How fast an engine loads from a cold page cache, beside how fast the disk reads the same file."""

import argparse
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.trial import trial
from strata.backends.memory import Memory, bytes_at
from strata.pack.split import part_paths

_READERS, _READ_BYTES, _MOST_BYTES = 16, 4 << 20, 8 << 30
# With more than one round, each starts from a cold page cache.
_BRIEF = ("repeats=2", "workload.max_tokens=1", "workload.warmup_tokens=0")


def disk_bytes_per_s(path: Path) -> float:
    """Sustained: direct reads from the start on, many at once, into huge pages that are used again. The best of two."""
    offsets, size = range(0, min(path.stat().st_size, _MOST_BYTES), _READ_BYTES), _READERS * _READ_BYTES
    buffers = bytes_at((memory := Memory()).allocate_ram(size), size).reshape(_READERS, -1)
    buffers.fill(0)
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(reader: int) -> int:
        return sum(os.preadv(file, [buffers[reader].data], offset) for offset in offsets[reader::_READERS])

    def rate() -> float:
        start = time.perf_counter()
        return sum(readers.map(read, range(_READERS))) / (time.perf_counter() - start)

    try:
        with closing(memory), ThreadPoolExecutor(_READERS) as readers:
            return max(rate(), rate())
    finally:
        os.close(file)


def fresh_ram_bytes_per_s(size: int) -> float:
    """The first touch of each page, on all cores. In a virtual machine it can be slower than the disk."""
    threads = len(os.sched_getaffinity(0))
    pages = bytes_at((memory := Memory()).allocate_ram(size), size)[:: mmap.PAGESIZE]
    with closing(memory), ThreadPoolExecutor(threads) as touchers:
        start = time.perf_counter()
        list(touchers.map(lambda part: part.fill(0), np.array_split(pages, threads)))
        return size / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for strata-run")
    run = trial(*_BRIEF, *parser.parse_args().overrides)
    size, seconds = (run.dense_mib + run.vram_mib + run.metrics["ram_mib"]) * 2**20, run.metrics["load_s"]
    disk = disk_bytes_per_s(max(part_paths(Path(run.job.model_path)), key=lambda part: part.stat().st_size))
    print(
        f"{run.label}: {size / 1e9:.2f} GB in {seconds:.2f} s, {size / seconds / 1e9:.2f} GB/s; "
        f"the disk reads {disk / 1e9:.2f} GB/s: {size / seconds / disk:.0%}; "
        f"fresh RAM is taken at {fresh_ram_bytes_per_s(min(int(size), _MOST_BYTES)) / 1e9:.2f} GB/s"
    )


if __name__ == "__main__":
    main()
