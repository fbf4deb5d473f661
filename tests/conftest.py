import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.models import MIXED, tiny_model

settings.register_profile(
    "strata", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("strata")

for name in list(os.environ):
    if name.startswith(("STRATA_", "MLFLOW_")) and name != "STRATA_CACHE_DIR":
        del os.environ[name]
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child process compiles strata anew
# A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_timing_lock(tmp_path_factory):
    """Sweeps that share a machine take turns. Those of the tests need not."""
    os.environ["STRATA_LOCK_DIR"] = str(tmp_path_factory.mktemp("lock"))


@pytest.fixture(autouse=True)
def own_import_path():
    """A command finds a user's policy by extending the path. Another test's may have the same name."""
    before = sys.path[:]
    yield
    for folder in [each for each in sys.path if each not in before and Path(each, "conf").is_dir()]:
        sys.path.remove(folder)
        for source in Path(folder).glob("*.py"):
            sys.modules.pop(source.stem, None)


@pytest.fixture(scope="session")
def mixed_file(tmp_path_factory):
    """A tiny model whose experts differ in size between layers, and in type between gate, up and down."""
    return tiny_model(tmp_path_factory.mktemp("model") / "mixed.gguf", MIXED)
