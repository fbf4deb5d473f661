"""Only strata/platform and kernels/system may use what differs between Linux and Windows."""

import ast
import re

import pytest

from strata.platform.paths import shipped

ROOT = shipped("kernels").parent
MODULES = {"fcntl", "grp", "mmap", "msvcrt", "pty", "pwd", "resource", "select", "shlex", "termios", "tty", "winreg"}
ON_BOTH = {
    "os": "PathLike SEEK_CUR SEEK_END W_OK X_OK access chdir close cpu_count devnull dup dup2 environ fdopen fsdecode "
    "fsencode fspath fstat fsync getpid listdir open path pathsep scandir sep stat_result strerror urandom utime",
    "signal": "SIGINT SIGTERM SIG_DFL SIG_IGN getsignal signal",
}
OPTIONS = {"pass_fds", "preexec_fn", "process_group", "start_new_session", "creationflags"}
C_HEADERS = "cpuid errno float immintrin limits math stdalign stdatomic stdbool stddef stdint stdlib string".split()  # noqa: SIM905


def python_faults(source):
    nodes = list(ast.walk(ast.parse(source)))
    # JSON from json.dumps is ASCII.
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    parsed = [argument for call in calls if ast.unparse(call.func) == "json.loads" for argument in call.args]
    for node in nodes:
        match node:
            case ast.Import(names) if MODULES & {each.name for each in names}:
                yield node
            case ast.ImportFrom(module) if module in MODULES or module in ON_BOTH:
                yield node
            case ast.Attribute(ast.Name(module), name) if module in ON_BOTH and name not in ON_BOTH[module].split():
                yield node
            case ast.keyword(name) if name in OPTIONS:
                yield node
            case ast.Constant(str(text)) if re.match(r"/(proc|sys|dev|tmp)\b|lib\w+\.so", text):
                yield node
            case ast.Call(ast.Attribute(_, "read_text" | "write_text" as name), given, named) if node not in parsed:
                has_encoding = len(given) > (name == "write_text") or any(each.arg == "encoding" for each in named)
                if not has_encoding and not (given and ast.unparse(given[0]).startswith("json.dumps(")):
                    yield node


def c_faults(source):
    code = re.sub(r"//.*", "", source)
    yield from (name for name in re.findall(r"#include <(.*)\.h>", code) if name not in C_HEADERS)
    yield from re.findall(r"(?<!long )\blong\b(?! long)|\b1[uU]?[lL]\b|\baligned_alloc\b", code)  # It has 32 bits.


def test_python_outside_the_platform_package_runs_on_both():
    files = [file for file in (ROOT / "strata").rglob("*.py") if file.parent.name != "platform"]
    faults = [f"{file}:{node.lineno}" for file in files for node in python_faults(file.read_text("utf-8"))]
    assert len(files) > 200 and not faults


def test_c_and_cuda_outside_the_system_files_compile_alike_on_both():
    files = [file for file in (ROOT / "kernels").rglob("*.*") if "system" not in (file.stem, file.parent.name)]
    faults = [f"{file}: {fault}" for file in files for fault in c_faults(file.read_text("utf-8"))]
    assert len(files) > 50 and not faults


@pytest.mark.parametrize(
    "source",
    [
        *("import fcntl", "from os import pread", "os.pread(3, 1, 0)", "signal.SIGHUP", "run(pass_fds=[3])"),
        *("'/proc/stat'", "path.read_text()", "path.write_text(text)"),
    ],
)
def test_the_rule_for_python_notices(source):
    assert list(python_faults(source))


@pytest.mark.parametrize("source", ["#include <pthread.h>", "unsigned long bytes;", "x = 1ul << 40;"])
def test_the_rule_for_c_notices(source):
    assert list(c_faults(source))
