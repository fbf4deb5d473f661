import os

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


@pytest.fixture(scope="session", autouse=True)
def own_timing_lock(tmp_path_factory):
    """Sweeps that share a machine take turns. Those of the tests need not."""
    os.environ["STRATA_LOCK_DIR"] = str(tmp_path_factory.mktemp("lock"))


@pytest.fixture(scope="session")
def mixed_file(tmp_path_factory):
    """A tiny model whose experts differ in size between layers, and in type between gate, up and down."""
    return tiny_model(tmp_path_factory.mktemp("model") / "mixed.gguf", MIXED)
