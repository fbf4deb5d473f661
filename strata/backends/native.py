"""Compiles kernels/cpu on first use, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
from ctypes import c_bool, c_int, c_int64, c_void_p
from pathlib import Path

from strata.backends import codebooks
from strata.errors import StrataError
from strata.paths import cached, shipped

# The processor features that each instruction set needs, best first.
_AVX2 = ("avx2", "fma", "f16c")
SIMD_FEATURES = {"avx512": (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512_vnni"), "avx2": _AVX2, "portable": ()}

# Without contraction, a sum rounds the same way in every loop that computes it.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", "-pthread"]

_SIGNATURES = {
    "file_open": (c_void_p, [c_void_p]),
    "file_close": (None, [c_void_p]),
    "file_fetch": (c_void_p, [c_void_p, c_int64, c_bool]),
    "file_wait": (c_int, [c_void_p, c_void_p]),
    "file_settle": (c_int, [c_void_p]),
    "file_stage": (c_int, [c_void_p, c_int64, c_void_p]),
    "host_open": (c_void_p, [c_int64, c_void_p, c_void_p, c_void_p, c_void_p]),
    "host_close": (None, [c_void_p]),
    "host_replay": (c_int, [c_void_p, c_void_p, c_int64]),
    "host_answer": (c_int, [c_void_p, c_void_p, c_void_p, c_int64]),
}


@functools.cache
def supported_simd() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needed in SIMD_FEATURES.items() if features.issuperset(needed)]


def compiler_flags(simd: str) -> list[str]:
    features = [f"-m{feature.replace('_', '')}" for feature in SIMD_FEATURES[simd]]
    return [*FLAGS, *features, f"-I{codebooks.header().parent}"]


@functools.cache
def load_library(simd: str) -> ctypes.CDLL:
    kernels = shipped("kernels")
    sources = sorted(kernels.rglob("*.[ch]"))
    command = [*shlex.split(os.environ.get("CC") or "cc"), *compiler_flags(simd), "-shared", "-fPIC"]

    key = hashlib.sha256(repr((command, _run([*command, "--version"]), platform.machine())).encode())
    for source in sources:
        key.update(source.read_bytes())
    units = [str(source) for source in sources if source.suffix == ".c"]
    path = cached(
        f"kernels/{simd}-{key.hexdigest()[:24]}.so", lambda to: _run([*command, *units, "-o", str(to), "-lm"])
    )

    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise StrataError(f"Cannot load the compiled kernels: {error}. Delete that file to compile again.") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _run(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise StrataError(
            f"strata compiles its CPU kernels on first use and cannot run the C compiler `{command[0]}`. "
            "Install gcc (on Debian and Ubuntu: build-essential), or set CC."
        ) from error
    except subprocess.CalledProcessError as error:
        raise StrataError(f"`{command[0]}` could not compile the CPU kernels:\n{error.stderr[-2000:]}") from error
