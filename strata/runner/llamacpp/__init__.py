"""engine=llamacpp: the user's build of llama.cpp as one more arm."""

from strata.runner.llamacpp.arm import run_job
from strata.runner.llamacpp.build import check_build

__all__ = ["check_build", "run_job"]
