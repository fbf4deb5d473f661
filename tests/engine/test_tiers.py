import os
import shutil
from contextlib import closing, contextmanager
from unittest.mock import patch

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.backends.memory import Memory, bytes_at
from strata.backends.ops import Output
from strata.backends.structs import Served, Tier
from strata.engine.sampling import Sampler
from strata.engine.tiering import Tiering
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.policies.follow import Follow
from strata.policies.lru import Lru
from strata.policies.placement import Adaptive, Static
from strata.tiers.background import Background, Threads
from strata.tiers.budget import Budget, start_tiers, tier_bytes
from strata.tiers.mover import Mover
from strata.tiers.store import TieredStore
from tests.models import CPU, TINY, fill_tiers, open_engine, random_ids, ranking_of, with_budgets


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


def staged_bytes(layout, file, expert):
    sizes = layout.extents["bytes"].reshape(-1, 3)[expert].tolist()
    return [bytes_at(address, size).tobytes() for address, size in zip(file.stage(expert), sizes, strict=True)]


@contextmanager
def open_store(layout, vram, ram, mapped=False, swap_buffers=1):
    with (
        patch("strata.tiers.buffers._BACKGROUND_SWAPS", swap_buffers),
        closing(Memory()) as memory,
        closing(TieredStore(layout, memory, CPU.simd, mapped, background=True)) as store,
    ):
        fill_tiers(store, with_budgets(CPU, vram, ram), ranking_of(layout))
        yield store


def output_of(routed):
    return Output(None, routed.astype(np.int32), np.full(routed.shape, Served.RAM, np.int32))


def sizes_of(store):
    return [tier_bytes(store.layout, store.tiers, tier) for tier in Tier]


def ram_slots_of(store):
    """Returns the slots of experts and of buffers. None may serve twice."""
    swaps = [slot for slot in store.buffers.swaps["slot"].tolist() if slot]
    slots = [*store.ram[store.ram != 0].tolist(), *store.buffers.reads["slot"].tolist(), *swaps]
    assert len(set(slots)) == len(slots)
    return set(slots)


def where(store, expert):
    return store.tiers.flat[expert], int(store.vram.flat[expert] | store.ram.flat[expert])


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


class Shuffled(Background):
    """Runs a random few of its jobs when told to. Until then a job's target holds rubbish, as in mid-copy."""

    def __init__(self, store, random):
        super().__init__()
        self.store, self.random, self.jobs = store, random, []

    def submit(self, number, job, *arguments):
        reads = job == self.store.read
        for target, _, size in (
            [(arguments[1], 0, self.store.layout.slot_size(arguments[0]))] if reads else arguments[0]
        ):
            bytes_at(target, size)[:] = 0xEE
        self.jobs.append((number, job, *arguments))

    def run_some(self):
        self.random.shuffle(self.jobs)
        for _ in range(self.random.integers(len(self.jobs) + 1)):
            self.run(*self.jobs.pop())


class Restless(Static):
    """Any legal swaps, often several of one expert."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def plan(self, tiers):
        tiers, swaps = tiers.ravel().copy(), []
        for layer, *ids in self.random.integers(0, (TINY.layers, TINY.experts, TINY.experts), (12, 3)):
            outgoing, incoming = sorted((layer * TINY.experts + id for id in ids), key=tiers.__getitem__)
            if tiers[incoming] > tiers[outgoing]:
                swaps.append((incoming, outgoing))
                tiers[[incoming, outgoing]] = tiers[[outgoing, incoming]]
        return swaps


POLICIES = {
    "static": Static,
    "adaptive": lambda: Adaptive(every=1, decay=0.3, ram_moves=8),
    "lru": lambda: Lru(every=2, pool="50%"),
    "follow": Follow,
    "restless": Restless,
}


@pytest.mark.parametrize("background", [False, True], ids=["at once", "background"])
@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), swap_buffers=st.sampled_from([1, 3, 96]), mapped=st.booleans())
def test_any_policy_in_any_order_keeps_the_budgets_and_the_bytes(
    layout, file_bytes, policy, background, seed, swap_buffers, mapped
):
    random, experts = np.random.default_rng(seed), np.arange(TINY.layers * TINY.experts)
    with open_store(layout, "25%", "35%", mapped=mapped, swap_buffers=swap_buffers) as store:
        executor = Shuffled(store, random)
        mover = Mover(store, executor if background else None)
        tiering = Tiering(store, mover, POLICIES[policy](), ranking_of(layout))
        budgets, vram_slots, ram_slots = sizes_of(store), set(store.vram.ravel()), ram_slots_of(store)

        for window in range(20):
            version, table = store.version, np.stack([store.vram, store.ram])
            tiering.before_window()
            assert store.version > version or (table == [store.vram, store.ram]).all()
            assert set(store.vram.ravel()) <= vram_slots and ram_slots_of(store) <= ram_slots
            assert sizes_of(store) == budgets or not mover.idle
            np.testing.assert_array_equal(store.vram != 0, store.tiers == Tier.VRAM)
            np.testing.assert_array_equal(store.ram != 0, store.tiers == Tier.RAM)
            for expert in experts[store.tiers.ravel() != Tier.FILE]:
                assert slot_bytes(layout, expert, where(store, expert)[1]) == file_bytes[expert]

            if window % 5 == 0:
                topic = 3 * random.standard_normal((TINY.layers, 1, TINY.experts))
            routed = np.argsort(topic + random.standard_normal((TINY.layers, 3, TINY.experts)))[..., : TINY.used]
            for expert in np.unique(routed + experts[:: TINY.experts, None, None]):
                if store.tiers.flat[expert] == Tier.FILE:
                    assert staged_bytes(layout, store.file, expert) == file_bytes[expert]
            executor.run_some()
            tiering.after_window(output_of(routed))

        while not mover.idle:
            executor.run_some()
            mover.advance()
        assert (sizes_of(store), set(store.vram.ravel()), ram_slots_of(store)) == (budgets, vram_slots, ram_slots)
        assert bool(mover.counters()["vram_moves"] + mover.counters()["ram_moves"]) == (policy != "static")


def test_ram_adaptation_waits_for_a_round_and_is_not_starved(layout):
    """With a round due at every window, and each taking several."""
    random, asked_in_flight = np.random.default_rng(0), []

    class Watched(Adaptive):
        def plan(self, tiers):
            asked_in_flight.append(not mover.idle)
            return super().plan(tiers)

    with open_store(layout, "15%", "45%", swap_buffers=96) as store:
        mover = Mover(store, executor := Shuffled(store, random))
        tiering = Tiering(store, mover, Watched(every=1, decay=0.2, ram_moves=8), ranking_of(layout))
        for _ in range(60):
            tiering.before_window()
            executor.run_some()
            routed = np.argsort(random.random((TINY.layers, 1, TINY.experts)))[..., : TINY.used].repeat(8, axis=1)
            tiering.after_window(output_of(routed))
    assert 1 < len(asked_in_flight) < 40 and not any(asked_in_flight)
    assert mover.counters()["ram_moves"] > 5


def test_keeping_from_a_mapping_does_not_put_off_the_plan(layout):
    """Each window's admissions are reads that land only after the next window."""
    plans = []

    class Watched(Lru):
        def plan(self, tiers):
            plans.append(window)
            return super().plan(tiers)

    with open_store(layout, "0", "50%", mapped=True, swap_buffers=96) as store:
        mover = Mover(store, executor := Shuffled(store, np.random.default_rng(0)))
        tiering = Tiering(store, mover, Watched(pool="100%"), ranking_of(layout))
        for window in range(40):
            tiering.before_window()
            while executor.jobs:
                executor.run_some()
            routed = np.full((TINY.layers, 1, 1), window % TINY.experts, np.int32)
            for expert in routed.ravel() + TINY.experts * np.arange(TINY.layers):
                if store.tiers.flat[expert] == Tier.FILE:
                    store.file.stage(expert)
            tiering.after_window(output_of(routed))
    assert mover.counters()["ram_moves"] > 10 and np.diff([*plans, 40]).max() <= 2


def test_a_plain_policy_may_use_the_names_of_an_attentive_one(mixed_file):
    class Plain(Static):
        keep = 4

        def begin(self):
            raise AssertionError

    with open_engine(mixed_file, ram="50%", placement=Plain()) as engine:
        assert len(list(engine.generate([1, 2], 4, Sampler(), 0))) == 4


def test_the_optional_methods_need_no_base_class(mixed_file):
    class Keeper:
        calls = set()  # noqa: RUF012
        observe = plan = staticmethod(lambda _: [])

        def begin(self, start):
            self.calls.add("begin")

        def observe_prompt(self, routed):
            self.calls.add("observe_prompt")

        def keep(self, read, tiers):
            layer = read[-1] // tiers.shape[1]
            return [(read[-1], layer * tiers.shape[1] + np.flatnonzero(tiers[layer] == Tier.RAM)[0])]

    with open_engine(mixed_file, ram="50%", placement=Keeper()) as engine:
        list(engine.generate([1, 2], 8, Sampler(), 0))
        assert Keeper.calls == {"begin", "observe_prompt"} and engine.counters()["ram_moves"] > 3


@pytest.mark.parametrize(("vram", "runs"), [("0", False), ("30%", True)])
def test_our_own_policies_rest_where_nothing_can_move(mixed_file, vram, runs):
    policy, seen = Adaptive(), []
    policy.observe = seen.append
    with open_engine(mixed_file, vram=vram, placement=policy) as engine:
        engine.window([1])
        assert (bool(seen), engine.counters()["windows"]) == (runs, 1)


def test_bytes_just_read_are_kept_without_a_read_or_a_copy(layout):
    with open_store(layout, "0", "50%") as store:
        (incoming, outgoing), mover = pair_in(store, Tier.FILE, Tier.RAM), Mover(store)
        slot = store.file.stage(incoming)[0] - layout.extents["place"].reshape(-1, 3)[incoming, 0]
        mover.start([(incoming, outgoing)])
        assert (where(store, incoming), mover.counters()["promotion_reads"]) == ((Tier.RAM, slot), 0)

        mover.start([(outgoing, incoming)])
        assert (mover.counters()["promotion_reads"], mover.counters()["ram_moves"]) == (1, 2)


def test_an_exchange_with_vram_reads_nothing(layout):
    with open_store(layout, "30%", "100%") as store:
        (incoming, outgoing), mover = pair_in(store, Tier.RAM, Tier.VRAM), Mover(store)
        mover.start([(incoming, outgoing)])
        assert (where(store, incoming)[0], where(store, outgoing)[0]) == (Tier.VRAM, Tier.RAM)
        assert store.read_counts()["demand_reads"] == mover.counters()["promotion_reads"] == 0


def test_the_version_rises_only_once_a_step_has_landed(layout):
    """A GPU uploads the table for each new version."""
    with open_store(layout, "30%", "100%") as store:
        version, mover = store.version, Mover(store, Background())
        mover.start([pair_in(store, Tier.RAM, Tier.VRAM)])
        assert store.version == version
        mover.advance()
        assert store.version > version


def test_a_policy_cannot_break_the_table(layout):
    with open_store(layout, "0", "50%") as store:
        on_file, in_ram = pair_in(store, Tier.FILE, Tier.RAM)
        other_size = int(np.flatnonzero(store.tiers.ravel() == Tier.RAM)[-1])
        for swaps, reason in [
            ([(in_ram, on_file)], "no faster"),
            ([(on_file, in_ram)] * 2, "no faster"),
            ([(on_file, other_size)], "size"),
            ([(on_file, -1)], "48 experts"),
            ([(on_file, in_ram, in_ram)], "not a pair"),
        ]:
            with pytest.raises(StrataError, match=reason):
                Mover(store).start(swaps)


@pytest.mark.parametrize("background", [None, Threads(1)], ids=["at once", "background"])
def test_a_failed_read_changes_nothing(mixed_file, tmp_path, background):
    path = shutil.copy(mixed_file, tmp_path / "model.gguf")
    with open_store(model_of(Pack(path)).experts, "0", "50%") as store:
        before, mover = store.ram.copy(), Mover(store, background)
        os.truncate(path, 8192)
        with pytest.raises(StrataError, match="changed while it was in use"):
            mover.start([pair_in(store, Tier.FILE, Tier.RAM)])
            mover.finish()
        np.testing.assert_array_equal(store.ram, before)
        shutil.copy(mixed_file, path)
        mover.start([(incoming := pair_in(store, Tier.FILE, Tier.RAM))])
        mover.finish()
        assert store.tiers.flat[incoming[0]] == Tier.RAM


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
            assert engine.counters()["file_pairs"] - before["file_pairs"] == len(misses)


def test_the_time_between_windows_leaves_out_passes_and_waits_for_moves(mixed_file, monkeypatch):
    """On a clock that only the policy, the passes and the moves advance, each by its own amount."""
    now = [0]

    def taking(seconds, function):
        return lambda *arguments: now.append(now.pop() + seconds) or function(*arguments)

    with open_engine(mixed_file, CPU, "30%", "30%", policy := Restless()) as engine:
        monkeypatch.setattr("time.perf_counter", lambda: now[0])
        policy.plan, engine.store.copy_all = taking(1, policy.plan), taking(100, engine.store.copy_all)
        window = taking(10_000, engine.executor._window_of(1, 1))
        engine.executor._window_of = lambda *shape: window
        list(engine.generate([1, 2], 8, Sampler(), 0))
        counters = engine.counters()
    assert counters["between_windows_ms"] == 7000 == counters["tiering_ms"] - counters["move_wait_ms"]
    assert counters["move_wait_ms"] >= 100_000
