"""Records what, besides its config, may have set a process's speed."""

import contextlib
import os
import resource
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from strata.pack.split import part_paths
from strata.runner.arm.job import Job
from strata.runner.method.page_cache import cached_bytes, evict

_GPU_READINGS = {"gpu_sm_mhz": "clocks.sm", "gpu_memory_mhz": "clocks.mem", "gpu_temperature_c": "temperature.gpu"}
_BLOCK_BYTES = 512  # getrusage's unit


@contextlib.contextmanager
def watching(job: Job, cold: bool) -> Iterator[dict[str, Any]]:
    """Around the life of one child process. What it yields is complete once the block ends."""
    files = _model_files(job)
    if cold:
        evict(files)
    conditions: dict[str, Any] = {"page_cache": "cold" if cold else "as found", "threads": job.settings.threads}
    if (cached := cached_bytes(files)) is not None:
        conditions["cached_mib"] = cached / 2**20
        if cold and cached > sum(path.stat().st_size for path in files) / 2:
            conditions["page_cache"] = "warm"  # the file lives in memory, or another process has it mapped
    with _watching_the_gpu(conditions) if job.settings.device == "cuda" else contextlib.nullcontext():
        start, others, blocks = time.monotonic(), _others_cpu_s(), _blocks_read()
        yield conditions
        conditions["other_cpu_cores"] = max(0.0, _others_cpu_s() - others) / (time.monotonic() - start)
        conditions["disk_read_mib"] = (_blocks_read() - blocks) * _BLOCK_BYTES / 2**20


def _model_files(job: Job) -> list[Path]:
    return [part for path in (job.model_path, job.speculation.get("path")) if path for part in part_paths(Path(path))]


def _others_cpu_s() -> float:
    """The busy time of the processors that we may use, less our children's. A hypervisor's other guests count."""
    times, children = psutil.cpu_times(percpu=True), resource.getrusage(resource.RUSAGE_CHILDREN)
    ours = [times[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(times)]
    return float(sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in ours)) - sum(children[:2])


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock


@contextlib.contextmanager
def _watching_the_gpu(conditions: dict[str, Any]) -> Iterator[None]:
    """Adds the medians of one reading a second, over those that found the GPU at work."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = ",".join(["utilization.gpu", *_GPU_READINGS.values()])
    command = ["nvidia-smi", f"--id={card}", f"--query-gpu={query}", "--format=csv,noheader,nounits", "--loop=1"]
    try:
        monitor = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    except OSError:
        yield
        return
    lines: list[str] = []
    reader = threading.Thread(target=lambda: lines.extend(monitor.stdout or ()), daemon=True)
    reader.start()
    with monitor:
        try:
            yield
        finally:
            monitor.terminate()
            reader.join()
    rows = [row for line in lines if len(row := line.strip().split(", ")) == 1 + len(_GPU_READINGS)]
    rows = [row for row in rows if row[0] != "0"] or rows
    for column, name in enumerate(_GPU_READINGS, 1):
        if values := [int(row[column]) for row in rows if row[column].isdecimal()]:  # else [N/A]
            conditions[name] = statistics.median(values)
