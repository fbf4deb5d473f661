"""Requests through `Engine.submit`: from several threads, cancelled, interrupted, and failing."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest

import strata
from strata.backends.structs import Tier
from strata.engine.request import Done, Progress, Request, Tokens
from strata.errors import StrataError
from strata.policies.placement import Adaptive, Attentive
from strata.policies.speculation import Speculation
from tests.decoding import Witness, files_of
from tests.models import TINY, loaded, random_ids, tokens_of

PROMPT = random_ids(50, 200)


def answer(engine, prompt=PROMPT, count=12):
    """Returns the tokens, the logits that they were picked from, and how much of the prompt was reused."""
    first, *events = engine.submit(Request(prompt, count, witness := Witness(1.0), 7))
    return (tokens_of(events), witness.seen), first.reused


@contextmanager
def at_call(owner, name, number, action):
    """Runs `action` just before that call of a method, counted from 0."""
    method, calls = getattr(owner, name), count()

    def hooked(*arguments):
        if next(calls) == number:
            action()
        return method(*arguments)

    with patch.object(owner, name, hooked):
        yield


def scheduler_of(engine):
    return engine.call(lambda scheduler: scheduler)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """The model has recurrent layers and an MTP head."""
    return files_of("qwen35moe", tmp_path_factory)[0]


@pytest.fixture(scope="module")
def plain(path):
    with loaded(path, tier="static") as engine:
        yield lambda *arguments: answer(engine, *arguments)[0]


@pytest.fixture
def engine(path):
    settings = {"vram": "20%", "ram": "40%", "memory.file_io": "mmap", "prefill.chunk": 16, "speculation.window": 3}
    with loaded(path, tier=Adaptive(1, 96, 0.3, 8), speculation="mtp", prompt_cache=True, **settings) as engine:
        yield engine


def test_threads_get_their_own_answers(engine, plain):
    prompts = [[*PROMPT[: 20 + 3 * index], index] for index in range(8)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda prompt: answer(engine, prompt)[0], prompts))
    assert answers == list(map(plain, prompts))


def test_a_request_that_is_cancelled_in_the_queue_runs_no_pass_and_spares_the_cache(engine, plain):
    release = threading.Event()
    with at_call(scheduler_of(engine).executor, "prefill", 0, release.wait):
        running, queued = engine.submit(Request(PROMPT, 4)), engine.submit(Request([1, 2, 3], 4))
        queued.cancel()
        assert not queued.request.prompt  # Abandoned prompts would pile up behind a long answer.
        release.set()
        (*_, first), (progress, second) = running, queued
    assert (first.reason, second.reason, progress.position) == ("length", "cancel", 0)
    assert not any(second.prompt_counts.values()) and answer(engine) == (plain(), len(PROMPT) - 8)


@pytest.mark.parametrize(("step", "position", "windows"), [("prefill", 32, 0), ("windows", 50, 3)])
def test_a_cancel_ends_a_request_after_the_running_pass(engine, plain, step, position, windows):
    streams, submitted = [], threading.Event()
    with at_call(scheduler_of(engine).executor, step, 1, lambda: submitted.wait() and streams[0].cancel()):
        streams.append(engine.submit(Request(PROMPT, 600)))
        submitted.set()
        *events, done = streams[0]
    assert done.reason == "cancel" and sum(isinstance(event, Tokens) for event in events) == windows
    assert max(event.position for event in events if isinstance(event, Progress)) == position
    again, reused = answer(engine)
    assert again == plain() and reused >= 32


def test_dropping_an_unread_answer_cancels_it(mixed_file):
    release = threading.Event()
    with (
        strata.load(mixed_file, device="cpu") as model,
        at_call(scheduler_of(model._engine), "add", 0, release.wait),
    ):
        model.stream("Hi", max_tokens=500)
        release.set()
        assert scheduler_of(model._engine).sequence.tokens == []


def test_a_stream_that_has_ended_is_empty(engine):
    stream = engine.submit(Request(PROMPT, 2))
    assert isinstance(list(stream)[-1], Done) and list(stream) == []


def test_closing_fails_the_running_and_the_queued_requests(engine):
    running, queued = (iter(engine.submit(Request(PROMPT, 600))) for _ in range(2))
    next(running)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, queued)
        engine.close()
    for use in (waiting.result, lambda: next(running), lambda: engine.submit(Request(PROMPT, 1))):
        with pytest.raises(StrataError, match="closed"):
            use()


def places(scheduler):
    """Each lies between a pass and its commit, or inside a move."""
    executor = scheduler.executor
    return {
        "chunk": (executor.tiering, "after_chunk"),
        "commit of a chunk": (executor.drafter, "commit"),
        "window": (executor.tiering, "after_window"),
        "draft": (executor.drafter, "_next_draft"),
        "move's read": (executor.store, "read"),
        "move's copy": (executor.store, "copy_all"),
    }


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(
    ("place", "fault"),
    [
        *((place, fault) for place in ["chunk", "window", "move's read"] for fault in (MemoryError, "Ctrl-C")),
        ("chunk", KeyboardInterrupt),
        ("commit of a chunk", MemoryError),
        ("draft", MemoryError),
        ("move's copy", "Ctrl-C"),
    ],
)
def test_a_retry_after_an_interrupt_gives_the_same_bits(engine, plain, place, fault):
    seen, reading = threading.Event(), threading.Event()

    def fail():
        assert reading.wait(60)
        if fault != "Ctrl-C":
            raise fault
        ctrl_c()
        assert seen.wait(60)

    with at_call(*places(scheduler_of(engine))[place], 1, fail):
        events, tokens = iter(engine.submit(Request(PROMPT, 600, Witness(1.0), 7))), []
        with pytest.raises(KeyboardInterrupt if fault == "Ctrl-C" else fault):
            reading.set()
            for event in events:
                tokens += tokens_of([event])
        seen.set()
        # This prompt goes on from exactly where the sequence stands, so only its dirty state calls for a restore.
        prompt = max(PROMPT, engine.call(lambda scheduler: [*scheduler.sequence.tokens, 5]), key=len)
    assert answer(engine, prompt)[0] == plain(prompt)
    assert answer(engine)[0] == plain() and tokens == plain(PROMPT, len(tokens) + 1)[0][:-1]


def test_a_draft_outside_the_vocabulary_fails_its_request(mixed_file):
    class Wild(Speculation):
        def draft(self, most, head):
            return [TINY.vocabulary]

    with loaded(mixed_file, speculation=Wild(2)) as engine, pytest.raises(StrataError, match="outside the model's"):
        list(engine.submit(Request(PROMPT, 4)))


def test_a_policy_sees_the_cache_after_each_window(mixed_file):
    class Watching(Attentive):
        hits = 0

        def begin(self, start):
            self.look, self.pictures = start.visible_tiers, []

        def plan(self, tiers):
            assert (tiers == Tier.RAM).all()
            self.pictures.append(self.look())
            return []

        def observe(self, routed):
            self.hits += np.sum(np.take_along_axis(self.pictures[-1], routed[:, 0], 1) == Tier.VRAM)

    with loaded(mixed_file, vram="18slots", memory__vram_cache="100%", tier=(policy := Watching())) as engine:
        *_, done = engine.submit(Request(PROMPT, 20))
    assert {int((picture == Tier.VRAM).sum()) for picture in policy.pictures} == {18}
    assert len({picture.tobytes() for picture in policy.pictures}) > 1
    assert policy.hits == done.decode_counts["cached_pairs"] > 0
