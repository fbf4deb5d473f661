"""What the commands share: their options, what reaches the terminal, errors without a traceback, and exit statuses."""

import argparse
import contextlib
import gc
import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from strata.errors import StrataError
from strata.platform.console import INTERRUPTS, READER_IS_GONE, is_terminal, prepare_output
from strata.platform.system import IS_WINDOWS, require_supported_system

_Loaded = TypeVar("_Loaded")
_REMEMBERED = 10_000  # Only this many messages are remembered, since a server may run for months.
# Every escape sequence begins with a C0 or C1 control. The last two would make a line read backwards.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def escape_controls(text: str) -> str:
    """Spells out the characters that a terminal would act on, except for line feeds and tabs.

    It goes character by character, so a stream may be cut anywhere. That is why it drops every carriage return:
    most are the first half of a Windows line end.
    """
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r", ""))


def as_unicode(text: str) -> str:
    """Replaces the bytes that were not text in the terminal's encoding."""
    if IS_WINDOWS:  # Its console may send an emoji as two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.encode(errors="surrogateescape").decode(errors="replace")


def command_parser(name: str, usage: str, description: str, examples: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name, f"{name} {usage}", description, examples, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print strata's version, and leave")
    return parser


class _Version(argparse.Action):
    """It looks the version up only when asked, since that starts Git."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from strata.platform.version import version_line

        print(version_line())
        parser.exit()


def config_parser(name: str, description: str, examples: str) -> argparse.ArgumentParser:
    parser = command_parser(name, "[MODEL] [key=value ...] [options]", description, examples)
    add_settings(parser)
    return parser


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="Hydra overrides, after an optional MODEL, which is pack.path"
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    own = parser.add_mutually_exclusive_group()
    own.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="your own config groups and policies")
    own.add_argument("--config", dest="config_dir", type=Path, metavar="FILE", help="a file of settings, as tuned.yaml")


def read_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_intermixed_args()
    if unknown:
        parser.error(f"there is no option {unknown[0]}. A setting has no dashes, as in threads=4. --help lists them.")
    return arguments


def run_command(command: Callable[[], int]) -> NoReturn:
    """Exits with the status that `command` returns. SIGTERM and a hang-up reach it as Ctrl-C does."""
    try:
        require_supported_system()
        _open_streams()
        _log_to_terminal()
        for number in _interrupts():
            signal.signal(number, signal.default_int_handler)
        status = command()
        sys.stdout.flush()
        gc.freeze()  # Otherwise the exit would walk all of MLflow's objects.
        sys.exit(status)
    except (StrataError, OSError) as error:
        sys.exit(escape_controls(f"error: {error}"))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception:  # A bug's message may quote a stranger's text too.
        sys.exit(escape_controls(traceback.format_exc().rstrip()))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules stay for good, so the garbage collector need walk them neither while they load nor later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def for_good(loaded: _Loaded) -> _Loaded:
    """A command keeps its model to the end. Walking the recorded passes would hold a request up by over 0.1 s."""
    gc.freeze()
    return loaded


def output_is_lost() -> bool:
    """Says whether the reader of standard output has gone, as `head` does."""
    return 1 in _Outlet.lost


@contextlib.contextmanager
def holding_interrupts() -> Iterator[None]:
    """Protects work that must not stop half-way. Ctrl-C and its like take effect when it is done."""
    held: list[int] = []
    signals = _interrupts() if threading.current_thread() is threading.main_thread() else []
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt


def _interrupts() -> list[signal.Signals]:
    """Returns the signals that interrupt a command, except those that are ignored, as under nohup."""
    return [number for number in INTERRUPTS if signal.getsignal(number) != signal.SIG_IGN]


def raw_output(descriptor: int) -> io.FileIO:
    """Unlike `os.write`, it shows UTF-8 on Windows' console too. Closing it leaves the descriptor open."""
    return open(descriptor, "wb", buffering=0, closefd=False)


class _Outlet(io.RawIOBase):
    """Drops what nobody can read any more: a closed pipe or terminal must not cost a sweep its results."""

    lost: ClassVar[set[int]] = set()  # It holds file descriptors.

    def __init__(self, descriptor: int) -> None:
        self._file = raw_output(descriptor)
        self.name = descriptor

    def fileno(self) -> int:
        return self.name

    def isatty(self) -> bool:
        return is_terminal(self.name)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.fileno() in self.lost else self._file.write(data)
        except OSError as error:
            self.lost.add(self.fileno())  # Otherwise Python's last flush would fail again, with a traceback.
            if error.errno not in READER_IS_GONE:
                raise StrataError(f"Cannot write the output: {error.strerror}. Send it elsewhere.") from error
            return len(data)


def _open_streams() -> None:
    """Makes the standard streams take any text, in any locale, whether or not they are open."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # Otherwise a later file would become that stream.
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Outlet(descriptor)),
            prepare_output(descriptor, getattr(stream, "encoding", None)),
            errors="backslashreplace",
            line_buffering=True,
        )
        for descriptor, stream in [(1, sys.stdout), (2, sys.stderr)]
    )


class _Terminal(logging.StreamHandler):  # type: ignore[type-arg]
    """Says each thing once, however many arms it concerns."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._said) == _REMEMBERED:
            self._said.clear()
        if record.getMessage() not in self._said:
            self._said.add(record.getMessage())
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return label + escape_controls(record.getMessage())


def _log_to_terminal() -> None:
    log = logging.getLogger("strata")
    log.setLevel(logging.INFO)
    log.addHandler(_Terminal())
    log.propagate = False
