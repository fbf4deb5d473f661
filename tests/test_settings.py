"""Automatic and impossible budgets, on machines that the test describes."""

from types import SimpleNamespace

import numpy as np
import pytest

from strata.engine.machine import Gpu
from strata.engine.plan import resolve
from strata.engine.settings import Wishes
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.tiers.budget import Budget
from strata.tiers.residency import Tier

MIB = 2**20


def gpu(free):
    return Gpu("a card", "", free, 12 << 30, pcie_bytes_per_s=10e9)


@pytest.fixture
def decide(mixed_file):
    model, ranking = model_of(Pack(mixed_file)), np.arange(48)

    def decide(free_ram=1 << 30, gpu="CuPy is not installed", unused=(8 << 30, 8 << 30), **wishes):
        machine = SimpleNamespace(
            available_ram=free_ram, total_ram=32 << 30, cores=6, gpu=gpu, pool_rate=lambda *_: 30e9
        )
        machine.unused_ram = lambda dropping=(): unused[bool(dropping)]
        plan = resolve(Wishes(max_context=64, chunk=8, **wishes), model, ranking, machine)
        return plan.settings, [int((plan.tiers == tier).sum()) for tier in Tier]

    return decide


def test_with_room_everything_goes_to_the_fastest_tier(decide):
    settings, counts = decide()
    assert (settings.device, settings.threads, counts) == ("cpu", 6, [0, 48, 0])
    settings, counts = decide(gpu=gpu(8 << 30))
    assert (settings.device, counts) == ("cuda", [48, 0, 0])


def test_an_automatic_budget_shrinks_and_a_given_one_is_refused(decide):
    _, (_, in_ram, on_file) = decide(7 * MIB)
    assert in_ram and on_file
    with pytest.raises(
        StrataError, match=r"Not enough RAM: .*dense weights .*KV cache .*memory\.ram .* 7 MiB are free"
    ):
        decide(7 * MIB, ram=Budget(100, "%"))


def test_vram_must_hold_the_experts_beside_everything_else(decide):
    settings, (in_vram, in_ram, _) = decide(gpu=gpu(705 * MIB))
    assert in_vram and in_ram
    assert settings.pcie_share == 0.25
    with pytest.raises(StrataError, match=r"Not enough VRAM: .*vram_reserve 700 MiB"):
        decide(gpu=gpu(705 * MIB), vram=Budget(100, "%"))


def test_a_budget_beyond_the_machine_is_impossible(decide):
    with pytest.raises(StrataError, match=r"memory\.ram is an impossible budget: .*65,536 MiB.*32,768 MiB"):
        decide(ram=Budget(64 << 30, "bytes"))


def test_asking_for_cuda_never_falls_back_to_the_cpu(decide):
    with pytest.raises(StrataError, match="CuPy is not installed"):
        decide(device="cuda")


def test_settings_without_effect_are_warned_about(decide, caplog):
    decide(ram=Budget(1000, "bytes"), pcie_share=0.5, vram_reserve=0)
    assert "vram_reserve has no effect" in caplog.text
    assert "smaller than one expert" in caplog.text and "pcie_share has no effect" in caplog.text
