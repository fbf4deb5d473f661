import subprocess
from pathlib import Path

import pytest

from strata.backends import native
from strata.backends.pool_rate import pool_bytes_per_s
from strata.errors import StrataError
from strata.paths import shipped

CPU_KERNELS = shipped("kernels") / "cpu"


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_job_runs_once_in_its_own_batch(tmp_path, threads):
    sources = [Path(__file__).with_name("pool_stress.c"), CPU_KERNELS / "pool.c"]
    subprocess.run(["cc", *native.FLAGS, f"-I{CPU_KERNELS}", *sources, "-o", tmp_path / "stress"], check=True)
    assert subprocess.check_output([tmp_path / "stress", str(threads)], timeout=120) == b"0\n"


@pytest.mark.skipif("avx2" not in native.supported_simd(), reason="needs an x86 compiler")
@pytest.mark.parametrize("simd", native.SIMD_FEATURES)
def test_every_instruction_set_compiles_without_warnings(simd):
    command = ["cc", "-Wall", *native.compiler_flags(simd), "-fsyntax-only", *CPU_KERNELS.glob("*.c")]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(StrataError, match="Install gcc"):
        native.load_library.__wrapped__("portable")


def test_the_pools_rate_is_measured():
    assert 0 < pool_bytes_per_s(2, native.supported_simd()[0]) < float("inf")
