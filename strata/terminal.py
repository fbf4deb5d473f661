"""What the commands share: the log on the terminal, errors without a traceback, and the exit status."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from strata.errors import StrataError


def run_command(command: Callable[[], int]) -> NoReturn:
    """Exits with the status that `command` returns. SIGTERM reaches it as Ctrl-C does."""
    _log_to_terminal()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if sys.platform != "linux":
            raise StrataError("strata runs on Linux. On Windows, use it inside WSL2.")
        sys.exit(command())
    except StrataError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


@contextlib.contextmanager
def holding_interrupts() -> Iterator[None]:
    """For work that must not stop half-way. Ctrl-C and SIGTERM take effect when it is done."""
    held: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt


class _Terminal(logging.StreamHandler):  # type: ignore[type-arg]
    """Says each thing once, however many arms it concerns."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._said:
            self._said.add(record.getMessage())
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return label + record.getMessage()


def _log_to_terminal() -> None:
    log = logging.getLogger("strata")
    log.setLevel(logging.INFO)
    log.addHandler(_Terminal())
    log.propagate = False
