"""A model's chat template: a stranger's program, which runs in a worker process with limits."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.errors import StrataError, printable

Message = dict[str, Any]

SECONDS, MEMORY_BYTES = 5.0, 1 << 30  # of the processor's time, so that a busy machine refuses nothing
_OWN_CHARACTERS, _GROWTH = 1 << 20, 4  # it may write this much, and this many times what it is given


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def render(self, messages: list[Message]) -> str:
        """The conversation, up to the start of the reply."""
        variables = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        request = {
            "template": self._source,
            "variables": variables | self._special_tokens,
            "characters": _OWN_CHARACTERS + _GROWTH * len(json.dumps(messages, default=str)),
            "seconds": SECONDS,
            "memory": MEMORY_BYTES,
        }
        with self._lock:
            reply = self._ask(json.dumps(request, default=str))
        if "error" in reply:
            reason = printable(" ".join(reply["error"].split())).rstrip(".")
            raise StrataError(
                f"The model's chat template failed on this request: {reason}. A request given as `text` needs none."
            )
        return reply["text"]

    def _ask(self, line: str) -> dict[str, str]:
        # The worker is given up until its reply is in, or an interrupt would leave that for the next request.
        worker, self._worker = self._worker or self._start(), None
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            worker.stdin.write(f"{line}\n".encode())
            worker.stdin.flush()
        if not (reply := worker.stdout.readline()).endswith(b"\n"):
            if worker.wait() == -signal.SIGPROF:
                return {"error": f"it takes over {SECONDS:g} s"}
            return {"error": f"its process ended with the status {worker.returncode}"}
        self._worker = worker
        return dict(json.loads(reply))

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("chat_worker.py"))]
        pipe = subprocess.PIPE  # when this process ends, so does the worker's input
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
        weakref.finalize(self, _end, worker)
        return worker


def _end(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()
