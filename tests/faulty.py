"""A placement policy, from outside the package, that makes its process misbehave."""

import ctypes
import logging
import os
import resource
import signal
import sys
import time
from pathlib import Path

from strata.policies.placement import Static


class Faulty(Static):
    def __init__(self, fault):
        self.fault = fault

    def observe(self, routed):
        if self.fault == "raise":
            raise RuntimeError(os.environ.get("FAULT_TEXT"))
        if self.fault == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if self.fault == "allocate":
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
            bytearray(1 << 31)
        if self.fault == "kill":  # as the kernel does when memory runs out
            print("oom_score_adj", Path("/proc/self/oom_score_adj").read_text(), file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            os._exit(0)
        if self.fault == "chatter":
            print("word " * 10_000, file=sys.stderr)
            logging.getLogger("strata").warning(f"{time.time_ns()} {'word ' * 10_000}")  # this is part of the result
        if self.fault == "hang" and (marker := os.environ.get("HANG_MARKER")):
            Path(marker).write_text(str(os.getpid()))
            time.sleep(300)
