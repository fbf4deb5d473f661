"""Compiles C into a library in the cache, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from strata.errors import StrataError
from strata.paths import cached

_INSTALL = "Install gcc with the C library's headers (on Debian and Ubuntu: build-essential), or set CC."


def load_c(name: str, sources: Sequence[Path], flags: Sequence[str]) -> ctypes.CDLL:
    """`sources` has the headers too, since a change to one of them must lead to another library."""
    compiler = tuple(shlex.split(os.environ.get("CC", ""))) or ("cc",)
    command = [*compiler, *flags, "-shared", "-fPIC"]
    key = hashlib.sha256(repr((command, _version(compiler), platform.machine(), platform.libc_ver())).encode())
    for source in sources:
        key.update(source.read_bytes())
    units = [str(source) for source in sources if source.suffix == ".c"]
    path = cached(
        f"kernels/{name}-{key.hexdigest()[:24]}.so", lambda to: _run([*command, *units, "-o", str(to), "-lm"])
    )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise StrataError(f"Cannot load the compiled kernels: {error}. Delete that file to compile again.") from error


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    return _run([*compiler, "--version"])


def _run(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except OSError as error:
        raise StrataError(
            f"strata compiles its CPU kernels on first use and cannot run the C compiler `{command[0]}`. {_INSTALL}"
        ) from error
    except subprocess.CalledProcessError as error:
        raise StrataError(f"`{command[0]}` could not compile the CPU kernels:\n{error.stderr[-2000:]}") from error
