import errno
import os
import shutil
from contextlib import closing, contextmanager

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.backends.memory import Memory, bytes_at
from strata.engine.sampling import Sampler
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.policies.placement import Static
from strata.tiers.budget import Budget, start_tiers, tier_bytes
from strata.tiers.file import FileTier
from strata.tiers.residency import Tier
from strata.tiers.spares import Spares
from strata.tiers.store import TieredStore
from tests.models import CPU, TINY, open_engine, random_ids, tiers_for


@pytest.fixture(scope="module")
def layout(mixed_file):
    layout = model_of(Pack(mixed_file)).experts
    assert len(set(layout.slot_bytes)) == TINY.layers
    return layout


@pytest.fixture(scope="module")
def file_bytes(mixed_file):
    """Each expert's gate, up and down, as the gguf package finds them."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(mixed_file).tensors}
    return [
        [tensors[f"blk.{layer}.ffn_{part}_exps.weight"][id].tobytes() for part in ("gate", "up", "down")]
        for layer in range(TINY.layers)
        for id in range(TINY.experts)
    ]


def slot_bytes(layout, expert, slot):
    return [bytes_at(slot + int(e["place"]), int(e["bytes"])).tobytes() for e in layout.extents.reshape(-1, 3)[expert]]


@contextmanager
def open_store(layout, vram, ram):
    with (
        closing(Memory()) as memory,
        closing(TieredStore(layout, tiers_for(layout, vram, ram), memory, CPU.simd)) as store,
    ):
        yield store


def pair_in(store, source, target):
    """Two experts of layer 0, one in each tier."""
    return [int(np.flatnonzero(store.tiers[0] == tier)[0]) for tier in (source, target)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", Budget(0, "bytes")),
        ("3886MiB", Budget(3886 * 2**20, "bytes")),
        ("1.5gib", Budget(3 * 2**29, "bytes")),
        ("24 GB", Budget(24 * 10**9, "bytes")),
        ("24G", Budget(24 * 2**30, "bytes")),
        ("1690slots", Budget(1690, "slots")),
        ("65%", Budget(65, "%")),
    ],
)
def test_budgets_are_read(text, expected):
    assert Budget.parse(text, "memory.ram") == expected


@pytest.mark.parametrize("text", ["24", "-1GiB", "101%", "1.5slots", "lots", "", "1e3MiB"])
def test_impossible_budgets_are_named(text):
    with pytest.raises(StrataError, match=r"memory\.ram=.* is an impossible budget"):
        Budget.parse(text, "memory.ram")


@given(seed=st.integers(0, 999), vram=st.integers(0, 4 << 20), percent=st.integers(0, 100))
def test_the_start_placement_is_the_hottest_that_fits(layout, seed, vram, percent):
    counts = np.random.default_rng(seed).integers(0, 20, layout.shape)
    ranking = Profile(counts).ranking()
    tiers = start_tiers(layout, ranking, Budget(vram, "bytes"), Budget(percent, "%"))

    assert (np.diff(counts.flat[ranking]) <= 0).all() and (np.diff(tiers.flat[ranking].astype(int)) >= 0).all()
    in_vram, in_ram = tier_bytes(layout, tiers, Tier.VRAM), (tiers == Tier.RAM).sum(axis=1) @ layout.expert_bytes
    ram_limit = layout.expert_bytes.sum() * layout.experts * percent / 100
    assert in_vram <= vram and in_ram <= ram_limit
    assert (tiers == Tier.VRAM).all() or in_vram + layout.slot_bytes.max() > vram
    assert not (tiers == Tier.FILE).any() or in_ram + layout.expert_bytes.max() > ram_limit


@given(actions=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15), st.integers(0, 15)), min_size=30, max_size=90))
def test_after_any_swaps_the_tiers_hold_the_files_bytes(layout, file_bytes, actions):
    with open_store(layout, "25%", "35%") as store:
        sizes = [tier_bytes(layout, store.tiers, tier) for tier in Tier]
        for layer, *ids in actions:
            outgoing, incoming = sorted((layer * TINY.experts + id for id in ids), key=lambda e: store.tiers.flat[e])
            if store.tiers.flat[incoming] > store.tiers.flat[outgoing]:
                store.swap(incoming, outgoing)
            else:  # as a window's miss does
                assert slot_bytes(layout, incoming, store.file.stage(incoming)) == file_bytes[incoming]

        assert [tier_bytes(layout, store.tiers, tier) for tier in Tier] == sizes
        np.testing.assert_array_equal(store.vram != 0, store.tiers == Tier.VRAM)
        np.testing.assert_array_equal(store.ram != 0, store.tiers == Tier.RAM)
        for expert in np.flatnonzero(store.tiers != Tier.FILE):
            assert slot_bytes(layout, expert, store.where(expert)[1]) == file_bytes[expert]


def test_bytes_just_read_are_kept_without_a_read_or_a_copy(layout):
    with open_store(layout, "0", "50%") as store:
        incoming, outgoing = pair_in(store, Tier.FILE, Tier.RAM)
        slot, reads = store.file.stage(incoming), store.file.reads
        store.swap(incoming, outgoing)
        assert (store.where(incoming), store.file.reads) == ((Tier.RAM, slot), reads)

        store.swap(outgoing, incoming)
        assert (store.file.reads, store.moves.promotion_reads, store.moves.ram_moves) == (reads + 1, 1, 2)


def test_an_exchange_with_vram_reads_nothing(layout):
    with open_store(layout, "30%", "100%") as store:
        (incoming, outgoing), reads = pair_in(store, Tier.RAM, Tier.VRAM), store.file.reads
        store.swap(incoming, outgoing)
        assert (store.where(incoming)[0], store.where(outgoing)[0], store.file.reads) == (Tier.VRAM, Tier.RAM, reads)


def test_a_policy_cannot_break_the_table(layout):
    with open_store(layout, "0", "50%") as store:
        on_file, in_ram = pair_in(store, Tier.FILE, Tier.RAM)
        other_size = int(np.flatnonzero(store.tiers.ravel() == Tier.RAM)[-1])
        for swap, reason in [
            ((in_ram, on_file), "no faster"),
            ((on_file, other_size), "size"),
            ((on_file, -1), "48 experts"),
        ]:
            with pytest.raises(StrataError, match=reason):
                store.swap(*swap)


def test_a_failed_read_changes_nothing(mixed_file, tmp_path):
    path = shutil.copy(mixed_file, tmp_path / "model.gguf")
    with open_store(model_of(Pack(path)).experts, "0", "50%") as store:
        before = store.ram.copy()
        os.truncate(path, 8192)
        with pytest.raises(StrataError, match="become shorter"):
            store.swap(*pair_in(store, Tier.FILE, Tier.RAM))
        np.testing.assert_array_equal(store.ram, before)


def test_a_file_that_changes_in_mid_run_is_an_error(mixed_file, tmp_path):
    path = shutil.copy(mixed_file, tmp_path / "model.gguf")
    with open_engine(path, ram="0") as engine:
        os.utime(path, (1, 1))
        with pytest.raises(StrataError, match="changed while it was in use"):
            list(engine.generate([1, 2], 2, Sampler(), 0))
        os.truncate(path, 8192)
        with pytest.raises(StrataError, match="become shorter"):
            engine.window([1])


def test_reads_work_without_aio_or_direct_io(layout, file_bytes, monkeypatch, caplog):
    def refuse_direct(path, flags, real_open=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    with closing(Memory()) as memory:
        spares = Spares(layout, 4, memory.allocate_ram)
        monkeypatch.setattr(os, "open", refuse_direct)
        with closing(FileTier(layout, spares, CPU.simd, asynchronous=False)) as file:
            assert all(slot_bytes(layout, e, file.stage(e)) == expected for e, expected in enumerate(file_bytes))
    assert "page cache" in caplog.text


@pytest.mark.parametrize("ram", ["0", "50%", "100%"])
def test_every_miss_is_read_again_and_once_per_window(mixed_file, ram):
    class Recording(Static):
        def observe(self, routed):
            self.routed = routed.copy()

    with open_engine(mixed_file, ram=ram, placement=(policy := Recording())) as engine:
        for _ in range(3):  # the same window each time
            before = engine.counters()
            engine.window(random_ids(5))
            entries = [(layer, id) for layer, ids in enumerate(policy.routed) for id in ids.ravel()]
            misses = [entry for entry in entries if engine.store.tiers[entry] == Tier.FILE]
            assert bool(misses) == (ram != "100%")
            assert engine.counters()["file_reads"] - before["file_reads"] == len(set(misses))
            assert engine.counters()["file_entries"] - before["file_entries"] == len(misses)
