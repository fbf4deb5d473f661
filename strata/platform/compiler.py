"""Compiles C into a library in the cache, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from strata.errors import StrataError
from strata.platform.paths import cache_dir, cached
from strata.platform.progress import in_progress

_INSTALL = "Install gcc with the C library's headers (on Debian and Ubuntu: build-essential), or set CC."


def load_c(name: str, sources: Sequence[Path], flags: Sequence[str], holds_gil: bool = False) -> ctypes.CDLL:
    """`sources` has the headers too, since a change to one of them must lead to another library.

    Brief calls should hold the GIL: getting it back from another thread takes longer than they do.
    """
    try:
        compiler = tuple(shlex.split(os.environ.get("CC", ""))) or ("cc",)
    except ValueError as error:
        raise StrataError(f"CC={os.environ['CC']} is no command: {error}. Correct it, or unset it.") from error
    command = [*compiler, *flags, "-shared", "-fPIC"]
    key = hashlib.sha256(repr((command, _version(compiler), platform.machine(), platform.libc_ver())).encode())
    for source in sources:
        key.update(source.read_bytes())
    units = [str(source) for source in sources if source.suffix == ".c"]

    def build(target: Path) -> None:
        with in_progress("Compiling the CPU kernels, which happens once"):
            _run([*command, *units, "-o", str(target), "-lm"])

    path = cached(f"kernels/{name}-{key.hexdigest()[:24]}.so", build)
    try:
        return (ctypes.PyDLL if holds_gil else ctypes.CDLL)(str(path))
    except OSError as error:
        raise StrataError(
            f"Cannot load the compiled kernels: {error}. Delete that file to compile again. If its disk is mounted "
            "noexec, choose another with STRATA_CACHE_DIR."
        ) from error


def declared(library: ctypes.CDLL, signatures: Mapping[str, tuple[Any, Any]]) -> ctypes.CDLL:
    """Gives its functions their types of result and arguments."""
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    return _run([*compiler, "--version"])


def _run(command: list[str]) -> str:
    try:
        english = os.environ | {"LC_ALL": "C"}  # Its output is part of the key, and is searched for causes.
        return subprocess.run(command, env=english, capture_output=True, errors="replace", check=True).stdout
    except OSError as error:
        raise StrataError(
            f"strata compiles its CPU kernels on first use and cannot run the C compiler `{command[0]}`. {_INSTALL}"
        ) from error
    except subprocess.CalledProcessError as error:
        raise StrataError(f"`{command[0]}` could not compile the CPU kernels: {_diagnosis(error)}") from error


def _diagnosis(error: subprocess.CalledProcessError) -> str:
    """Returns the most telling line of the compiler's output, and a remedy."""
    lines = error.stderr.splitlines()
    if full := [line for line in lines if re.search("No space left|quota exceeded|File size limit|too large", line)]:
        return f"{full[0].strip().rstrip('.')}. Make room in {cache_dir()} and in the folder for temporary files."
    causes = [line for line in lines if "error" in line] or lines or [f"it ended with the status {error.returncode}"]
    return f"{causes[0].strip().rstrip('.'):.400}. {_INSTALL}"
