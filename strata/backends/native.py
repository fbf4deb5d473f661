"""Loads kernels/cpu, which is built once for each instruction set."""

import ctypes
import functools
from ctypes import c_bool, c_int, c_int64, c_void_p
from pathlib import Path

from strata.backends import codebooks, forms, limits, steps, structs
from strata.pack.experts import Extent
from strata.platform.library import Library
from strata.platform.processor import cpu_features
from strata.platform.structs import write_header

# Each instruction set needs these processor features. The best comes first.
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512vbmi", "avx512_vnni")
SIMD_FEATURES = {"avx512": _AVX512, "avx2": _AVX2, "portable": ()}

# Without contraction, a sum rounds the same way in every loop that computes it.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]

_SIGNATURES = {
    "file_open": (c_void_p, [c_void_p]),
    "file_close": (None, [c_void_p]),
    "file_fetch": (c_void_p, [c_void_p, c_int64, c_bool]),
    "file_expect": (None, [c_void_p, c_void_p, c_int64]),
    "file_guess": (None, [c_void_p, c_void_p, c_int64]),
    "file_wait": (c_int, [c_void_p, c_void_p, c_int64]),
    "file_settle": (c_int, [c_void_p]),
    "file_read": (c_int, [c_void_p, c_void_p, c_void_p, c_void_p, c_int64]),
    "file_stage": (c_int, [c_void_p, c_int64, c_void_p]),
    "host_open": (c_void_p, [c_int64, c_void_p, c_void_p, c_void_p, c_void_p]),
    "host_close": (None, [c_void_p]),
    "host_replay": (c_int, [c_void_p, c_void_p, c_int64]),
    "host_answer": (c_int, [c_void_p, c_void_p, c_void_p, c_void_p, c_int64]),
    "host_await_answer": (c_bool, [c_void_p, c_int64]),
}


@functools.cache
def supported_simd() -> list[str]:
    """Returns the instruction sets that this processor runs, best first."""
    features = cpu_features()
    return [name for name, needed in SIMD_FEATURES.items() if features.issuperset(needed)]


def compiler_flags(simd: str) -> list[str]:
    features = [f"-m{feature.replace('_', '')}" for feature in SIMD_FEATURES[simd]]
    return [*FLAGS, *features, f"-I{codebooks.header().parent}", f"-I{abi_header().parent}"]


@functools.cache
def abi_header() -> Path:
    """Returns the header that kernels/steps.h includes."""
    return write_header("abi.h", limits, Extent, forms, structs, steps)


LIBRARIES = {
    simd: Library(simd, ["cpu/**/*.c", "system/*.c"], functools.partial(compiler_flags, simd)) for simd in SIMD_FEATURES
}


@functools.cache
def load_library(simd: str) -> ctypes.CDLL:
    return LIBRARIES[simd].load(_SIGNATURES)
