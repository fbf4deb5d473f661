"""Describes the GPU as JSON. It runs as a process of its own, so that whoever asks stays free of CUDA."""

import json
import time
from typing import Any

from strata.errors import StrataError

_OLDEST = (7, 5)
_SAMPLE_BYTES, _COPIES = 32 << 20, 5


def describe_gpu() -> dict[str, Any]:
    import cupy
    from cupy.cuda import runtime

    from strata.backends.cuda.compiler import kernel
    from strata.backends.cuda.experts import HANDOFF
    from strata.backends.cuda.memory import CudaMemory

    versions = f"CuPy {cupy.__version__}, driver for CUDA {runtime.driverGetVersion() // 1000}"
    try:
        properties = runtime.getDeviceProperties(0)
        name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
        if capability < _OLDEST:
            raise StrataError(f"{name} has compute capability {capability}, and {_OLDEST} is the least")
        kernel(HANDOFF, "finish")  # fails here if NVRTC is missing
        free, total = runtime.memGetInfo()
        memory = CudaMemory()
        source, target = memory.allocate_mapped(_SAMPLE_BYTES), memory.allocate_vram(_SAMPLE_BYTES)
    except Exception as error:
        raise StrataError(f"{error} ({versions})") from error

    def copy_s() -> float:
        start = time.perf_counter()
        memory.copy(target, source, _SAMPLE_BYTES)
        return time.perf_counter() - start

    rate = _SAMPLE_BYTES / min(copy_s() for _ in range(_COPIES))
    return {"name": name, "versions": versions, "free_bytes": free, "total_bytes": total, "pcie_bytes_per_s": rate}


if __name__ == "__main__":
    try:
        print(json.dumps(describe_gpu()))
    except Exception as error:  # CuPy fails in many ways where it does not match the driver
        print(json.dumps({"error": " ".join(str(error).split())[:600]}))
