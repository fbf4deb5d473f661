"""What the commands share: the log on the terminal, errors without a traceback, and the exit status."""

import logging
import signal
import sys
from collections.abc import Callable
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
