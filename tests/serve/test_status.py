"""/metrics and /status, read with Prometheus' own parser while a real engine works."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from strata.chat.events import Finish, Text
from strata.chat.request import ChatRequest, Message, Options, TextRequest
from strata.chat.responder import Responder
from strata.engine.engine import Engine
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.planner.machine import Machine
from strata.planner.plan import ModelFacts
from strata.platform.paths import cache_dir
from strata.policies.follow import Follow
from strata.policies.specs import spec_of
from strata.policies.speculation import Lookup
from strata.serve.status import Status, routes
from tests.chat.scripted import ScriptedEngine
from tests.command import wait_until
from tests.models import CPU, loaded, random_ids, ranking_of, with_budgets


class Watched:
    def __init__(self, engine):
        self.engine, self.status, app = engine, Status(engine), FastAPI()
        app.include_router(routes(self.status))
        self.responder, self.get = Responder(engine), TestClient(app).get

    def ask(self, prompt="Hi", **options):
        options = Options(**options)
        if isinstance(prompt, str):
            return self.status.watch(self.responder.start(ChatRequest([Message("user", prompt)], options)))
        return self.status.watch(self.responder.start(TextRequest(prompt, options)))

    def overview(self):
        return self.get("/status").json()

    def metrics(self):
        """The keys are a metric's name, and then the value of its label, if any."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {" ".join([each.name, *each.labels.values()]): each.value for f in families for each in f.samples}

    def load(self):
        metrics = self.metrics()
        return metrics["llamacpp:requests_processing"], metrics["llamacpp:requests_deferred"]


@pytest.fixture
def watched():
    with ScriptedEngine("Hello, world.") as engine:
        yield Watched(engine)


def in_every_tier(path, **choices):
    plan, model = with_budgets(CPU, "40%", "50%"), model_of(pack := Pack(path))
    return Engine(
        replace(plan, threads=1, vram_cache=0.5, **choices), ModelFacts(pack, model, ranking_of(model.experts))
    )


def test_the_totals_are_those_of_the_replies(watched):
    prompts = ["Name a river.", "Name a river. And a lake.", "x" * 300]
    usages = [list(watched.ask(prompt, max_tokens=5 + 5 * at))[-1].usage for at, prompt in enumerate(prompts)]
    prompt_tokens, reused, tokens, _, prompt_s, decode_s = np.sum(usages, axis=0)
    metrics = watched.metrics()
    assert metrics["strata_reused_tokens_total"] == reused > 0
    assert metrics["llamacpp:prompt_tokens_total"] == prompt_tokens - reused
    assert metrics["llamacpp:tokens_predicted_total"] == tokens == watched.engine.picked
    assert metrics["llamacpp:prompt_seconds_total"] == pytest.approx(prompt_s)
    assert metrics["llamacpp:tokens_predicted_seconds_total"] == pytest.approx(decode_s)
    assert (metrics["strata_requests_total length"], metrics["strata_requests_total stop"]) == (2, 1)
    assert metrics["strata_parked_conversations"] >= 1
    assert 0 < metrics["strata_parked_bytes"] <= metrics["strata_parked_limit_bytes"]
    last = watched.overview()["last"]
    assert last["tokens_per_second"] == pytest.approx((usages[-1].completion_tokens - 1) / usages[-1].decode_seconds)


def test_both_routes_answer_while_the_engine_is_held_up(watched, monkeypatch):
    engine, secret, chunks = watched.engine, "my secret plan", threading.Semaphore(0)
    prefill = (executor := engine.call(lambda scheduler: scheduler.executor)).prefill
    monkeypatch.setattr(executor, "prefill", lambda *given: chunks.acquire(timeout=60) and prefill(*given))
    engine.gate.clear()
    events = watched.ask(secret * 100)
    first = next(events)
    [active] = watched.overview()["active"]
    assert active == {"phase": "reading", "position": 0, "total": first.total, "tokens_per_second": 0}
    chunks.release()
    next(events)
    assert watched.overview()["active"][0]["tokens_per_second"] > 0
    chunks.release(99)
    next(event for event in events if event.position == event.total)

    waiting = threading.Thread(target=list, args=[watched.ask()])
    waiting.start()
    wait_until(lambda: watched.load() == (1, 1))
    assert watched.overview()["active"] == [{"phase": "decoding", "tokens_per_second": 0}]
    assert watched.overview()["queued"] == 1
    assert secret not in watched.get("/status").text + watched.get("/metrics").text
    engine.gate.set()
    waiting.join()
    assert list(events)[-1].reason == "stop" and watched.load() == (0, 0)
    assert watched.metrics()["strata_decode_tokens_per_second"] == 0


def test_each_running_request_is_shown_with_its_own_speed_before_anyone_reads_it():
    with ScriptedEngine("x" * 900, parallel=2) as engine:
        watched, engine.gate_at = Watched(engine), 0
        engine.gate.clear()
        replies = [watched.ask(prompt) for prompt in "abc"]
        assert engine.is_waiting.wait(60)
        engine.gate_at = 800
        engine.gate.set()
        engine.gate.clear()
        wait_until(lambda: engine.picked > 800 and engine.is_waiting.is_set())
        speeds = [each["tokens_per_second"] for each in watched.overview()["active"] if each["phase"] == "decoding"]
        assert len(speeds) == 2 and min(speeds) > 0 and watched.load() == (2, 1)
        assert watched.metrics()["strata_decode_tokens_per_second"] == pytest.approx(sum(speeds))
        replies.clear()
        assert watched.load() == (0, 0)


def test_a_reader_that_leaves_cancels_the_reply_and_its_tokens_count(watched):
    watched.engine.gate_at = 4
    watched.engine.gate.clear()
    events = watched.ask()
    next(event for event in events if isinstance(event, Text))
    watched.engine.is_waiting.wait()
    events.close()
    metrics = watched.metrics()
    assert watched.load() == (0, 0) and metrics["strata_requests_total cancel"] == 1
    assert 1 <= metrics["llamacpp:tokens_predicted_total"] <= 4
    watched.engine.gate.set()
    assert watched.engine.call(lambda _: watched.engine.picked) == 5


def test_a_request_that_is_cancelled_in_the_queue_counts_no_tokens(watched):
    watched.engine.gate.clear()
    watched.ask()
    reply = watched.responder.start(ChatRequest([Message("user", "Hi")]))
    reply.cancel()
    assert list(watched.status.watch(reply))[-1].reason == "cancel"
    assert watched.metrics()["llamacpp:prompt_tokens_total"] == 0 and watched.overview()["last"] is None


def test_every_request_ends_in_one_outcome_however_it_is_read(watched):
    engine, outcomes = watched.engine, ("stop", "cancel", "error")

    @given(st.integers(1, 20), st.none() | st.integers(0, 5))
    def check(reads, fail_at):
        engine.call(lambda _: None)
        engine.failure, engine.fail_at = (None, 0) if fail_at is None else (StrataError("No disk."), fail_at)
        before, events, seen, expected = watched.metrics(), watched.ask(), [], None
        try:
            seen += (event for _, event in zip(range(reads), events, strict=False))
        except StrataError:
            expected = "error"
        if seen and isinstance(seen[-1], Finish):
            expected = "stop"
        events.close()
        after = watched.metrics()
        rises = {name: after[key] - before[key] for name in outcomes if (key := f"strata_requests_total {name}")}
        assert sorted(rises.values()) == [0, 0, 1] and (not expected or rises[expected]) and watched.load() == (0, 0)
        assert all(after[name] >= before[name] for name in after if "_total" in name)

    check()
    assert all(watched.metrics()[f"strata_requests_total {name}"] for name in ("stop", "error"))


def test_the_tiers_figures_are_the_engines_own(mixed_file):
    with in_every_tier(mixed_file, speculation=spec_of(Lookup)) as engine:
        watched, layout = Watched(engine), engine.facts.model.experts
        few = dict.fromkeys(random_ids(2), 100)  # An answer of so few tokens repeats itself, which gives drafts.
        list(watched.ask(random_ids(10) * 3, max_tokens=60, ignore_eos=True, temperature=0, logit_bias=few))
        engine.call(lambda scheduler: scheduler.executor.tiering.finish())
        counts, store = engine.call(lambda scheduler: (scheduler.counters(), scheduler.executor.store))
        metrics, experts = watched.metrics(), watched.overview()["experts"]
        names = np.array([[experts["places"][int(digit)]["name"] for digit in row] for row in experts["map"]])
        assert ((names == "vram") == (store.tiers == 0)).all() and ((names == "file") == (store.tiers == 2)).all()
        assert ((names == "vram_cache") == (store.visible_tiers() != store.tiers)).all()
    for place in experts["places"]:
        name, is_here = place["name"], names == place["name"]
        assert place["experts"] == is_here.sum() > 0 and place["bytes"] == is_here.sum(axis=1) @ layout.slot_bytes
        assert place["pairs"] == metrics[f"strata_pairs_total {name}"] > 0
    held = ("vram", "ram", "file")
    assert sum(metrics[f"strata_experts {tier}"] for tier in held) == names.size
    assert sum(metrics[f"strata_expert_bytes {tier}"] for tier in held) == layout.slot_bytes.sum() * layout.experts
    rows = counts["windows"] + counts["drafts_offered"]
    assert sum(place["pairs"] for place in experts["places"]) == rows * layout.layers * layout.top_k
    assert sum(value for name, value in metrics.items() if "file_reads" in name) == counts["file_reads"] > 0
    assert metrics["strata_drafts_offered_total"] == counts["drafts_offered"] > 0
    assert metrics["strata_drafts_accepted_total"] == counts["drafts_accepted"]


def test_a_snapshot_asks_nothing_of_the_device(mixed_file, monkeypatch):
    """On a GPU, reading the count of Foresight's copies would be a CUDA call."""
    with in_every_tier(mixed_file) as engine:
        store = engine.call(lambda scheduler: scheduler.executor.store)
        store.cache_policy = store.cache_policy._replace(foresight_budget=1)
        monkeypatch.setattr(store, "memory", None)
        assert engine.snapshot().cached.any()
        with pytest.raises(AttributeError):
            engine.call(lambda scheduler: scheduler.counters())


def test_a_snapshot_is_safe_while_experts_move_and_the_engine_closes(mixed_file):
    engine = in_every_tier(mixed_file, tier=spec_of(Follow), adapt_async=True, prompt_cache=True, parked_bytes=1 << 20)
    watched, windows = Watched(engine), []

    def work():
        for seed in range(10):
            list(watched.ask(random_ids(30, seed=seed), max_tokens=10, ignore_eos=True))
        engine.close()

    threading.Thread(target=work).start()
    while snapshot := engine.snapshot():
        assert snapshot.tiers.max() == 2
        windows.append(snapshot.counters["windows"])
    assert windows == sorted(windows) and len(set(windows)) > 2
    assert watched.overview()["experts"] is None and watched.metrics()["llamacpp:tokens_predicted_total"] == 100


def test_the_plan_is_shown_without_the_users_folders(mixed_file, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE_DIR", str(cache_dir()))
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setattr(Machine, "gpu", "cannot load /home/Ada Lovelace/env/libnvrtc.so or '/mnt/c/Users/Ada/x.so'")
    with loaded(mixed_file, device="auto", ram="50%") as engine:
        text = (watched := Watched(engine)).get("/status").text
    plan = {row["key"]: row for row in watched.overview()["plan"]}
    assert plan["device"] == {"key": "device", "choice": "cpu", "reason": "cannot load …/libnvrtc.so or '…/x.so'"}
    assert plan["context"]["choice"] == "700 tokens" and "KV cache" in plan["RAM"]["reason"]
    assert "Ada" not in text and str(mixed_file.parent) not in text
