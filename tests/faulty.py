"""A placement policy, from outside the package, that makes its process misbehave."""

import os
import signal
import time
from pathlib import Path

from strata.policies.placement import Static


class Faulty(Static):
    def __init__(self, fault):
        self.fault = fault

    def observe(self, routed):
        if self.fault == "raise":
            raise RuntimeError(os.environ.get("FAULT_TEXT"))
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang" and (marker := os.environ.get("HANG_MARKER")):
            Path(marker).write_text(str(os.getpid()))
            time.sleep(300)
