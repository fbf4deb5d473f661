"""A shared prefix is re-used, and that changes no bit."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.backends.shapes import KvOptions
from strata.engine.request import Request
from strata.engine.sampling import Sampler
from strata.policies.speculation import Lookup, Mtp, Plain
from strata.runner.arm.prompt_bar import prompt_bar
from tests.decoding import DRAFT_ROUNDING, EVERY_MODEL, ONE_THREAD, WITH_HEADS, answer, files_of, speculating
from tests.models import random_ids

END = 200
SYSTEM = [*random_ids(40, END), END]


class Noting(Mtp):
    """A head in a wrong state would change no answer, so this notes what it says."""

    def begin(self, tokens):
        self.said = []

    def draft(self, most, head):
        return super().draft(most, (self.said.append(drafted) or drafted for drafted in head))


@pytest.mark.parametrize(("name", "device"), EVERY_MODEL)
def test_the_usual_cases_hit_and_change_no_bit(tmp_path_factory, name, device):
    path, head = files_of(name, tmp_path_factory)
    policies = [Noting(3, path=head) if name in WITH_HEADS else Lookup(3) for _ in range(2)]
    device = replace(device, chunk=32)  # on cuda, a wider pass rounds otherwise
    with (
        speculating(path, policies[0], device) as plain,
        speculating(path, policies[1], replace(device, prompt_cache=True), {END}) as cached,
    ):

        def ask(prompt, least):
            expected = answer(plain, prompt, 6, 1.0)
            assert answer(cached, prompt, 6, 1.0) == expected
            said = (getattr(policy, "said", []) for policy in policies)
            np.testing.assert_allclose(*said, rtol=0, atol=DRAFT_ROUNDING[device.device])
            assert (plain.reused, min(cached.reused, least)) == (0, least)
            assert cached.reused < len(prompt)
            return expected[0]

        first = SYSTEM + random_ids(20, END, 1)
        ask(first, 0)
        reply = ask(first, len(first) - 8)  # the same again
        grown = first + reply + random_ids(12, END, 2)
        reply = ask(grown, len(first + reply) - 1)
        ask(grown[:-4] + reply + random_ids(12, END, 3), len(grown) - 8)  # its template has dropped an opening
        ask(SYSTEM + random_ids(20, END, 4), len(SYSTEM))
        ask(SYSTEM[1:], 0)
        assert cached.reused == 0
        cached.position = 0
        ask(SYSTEM[1:], 0)
        assert cached.reused == 0


@pytest.mark.parametrize("kv", [KvOptions(), KvOptions("int8", resident=64)], ids=["f16", "paged"])
@pytest.mark.parametrize(("name", "device"), EVERY_MODEL)
def test_conversations_that_take_turns_compute_only_their_new_tokens(tmp_path_factory, name, device, kv):
    path, head = files_of(name, tmp_path_factory)
    policies = [Noting(3, path=head) if name in WITH_HEADS else Lookup(3) for _ in range(2)]
    device = replace(device, chunk=32, max_context=600, kv=kv)  # The last span is a short one.
    with (
        speculating(path, policies[0], device) as plain,
        speculating(path, policies[1], replace(device, prompt_cache=True, parked_bytes=1 << 30), {END}) as cached,
    ):
        system = random_ids(280, END)
        talks = [system + random_ids(240, END, 1), random_ids(300, END, 2), system + random_ids(20, END, 3)]
        known = [0, 0, len(system)]
        for turn in range(2):
            for index, talk in enumerate(talks):
                expected = answer(plain, talk, 5, 1.0)
                assert answer(cached, talk, 5, 1.0, anchors=[len(system), len(talk) - 3]) == expected
                said = (getattr(policy, "said", []) for policy in policies)
                np.testing.assert_allclose(*said, rtol=0, atol=DRAFT_ROUNDING[device.device])
                assert cached.reused == known[index]
                known[index] = len(talk) + 4
                talk += expected[0] + random_ids(9, END, turn)


@pytest.mark.parametrize(("name", "device"), [each for each in EVERY_MODEL if each.values[1].device == "cuda"])
def test_on_a_gpu_a_cached_answer_stays_near_the_cold_one(tmp_path_factory, name, device):
    """A cold prompt is one long chunk, which rounds otherwise than the windows and short chunks of earlier turns."""
    path, _ = files_of(name, tmp_path_factory)
    device, divergences = replace(device, chunk=512, max_context=600), []
    with (
        speculating(path, Plain(), device) as plain,
        speculating(path, Plain(), replace(device, prompt_cache=True, parked_bytes=1 << 30), {END}) as cached,
    ):
        talks = [random_ids(100, END, seed) for seed in range(2)]
        for turn, talk in product(range(10), talks):
            cold, warm = (first_logprobs(engine, talk) for engine in (plain, cached))
            assert cached.reused >= (turn and len(talk) - 28)
            divergences.append(np.exp(cold) @ (cold - warm))
            talk += [*cached.generate(talk, 16, Sampler(1.0), turn), *random_ids(12, END, turn)]
    print(f"{name}: mean KL {np.mean(divergences):.2g}, most {max(divergences):.2g}")
    assert np.mean(divergences) < 3e-3  # Rounding the inputs to int8 costs a random model about 1e-3.


def first_logprobs(engine, prompt):
    request = Request(prompt, 1, top_scores=engine.model.vocabulary)
    *_, progress, tokens, _ = engine.scheduler.answer(request, lambda: False)
    engine.reused = progress.reused
    return np.array([logprob for _, logprob in sorted(tokens.scores[0].top)])


@pytest.fixture(scope="module", params=["granitemoe", "qwen4exp"])
def engines(request, tmp_path_factory):
    path, _ = files_of(request.param, tmp_path_factory)
    with (
        speculating(path, Plain()) as plain,
        speculating(
            path, Lookup(8), replace(ONE_THREAD, chunk=16, prompt_cache=True, parked_bytes=1 << 24), {0}
        ) as cached,
    ):
        yield plain, cached


STOPS = ["stop at once", "stop in the prompt", "stop in the answer"]
FAULTS = ["after_chunk", "before_window", "after_window"]  # The first and the last lie between a pass and its commit.


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.just(0) | st.integers(0, 30),
            st.lists(st.integers(0, 3), min_size=1, max_size=24),
            st.sampled_from(["whole", "whole", "unkept", *STOPS, *FAULTS]),
        ),
        min_size=3,
        max_size=6,
    )
)
def test_no_history_of_requests_changes_a_bit(engines, requests):
    plain, cached = engines
    conversations = [list(SYSTEM), list(SYSTEM), SYSTEM[1:]]
    for which, dropped, new, kind in requests:
        sequence = conversations[which] = conversations[which][: max(len(conversations[which]) - dropped, 0)] + new

        def stop(position, total, kind=kind):
            if kind == "stop at once" or (kind == "stop in the prompt" and position > cached.reused):
                raise InterruptedError

        if kind.startswith("stop"):
            with suppress(InterruptedError):
                list(zip(range(2), cached.generate(sequence, 9, Sampler(), 0, on_progress=stop), strict=False))
        elif kind in FAULTS:
            with patch.object(cached.tiering, kind, side_effect=InterruptedError), pytest.raises(InterruptedError):
                answer(cached, sequence, 4)
        else:
            expected = answer(plain, sequence, 4)
            assert answer(cached, sequence, 4, keep_state=kind == "whole") == expected
            sequence += expected[0][:-1]
    assert answer(cached, [*sequence, 1], 2) == answer(plain, [*sequence, 1], 2)


@pytest.mark.parametrize(("name", "remembers"), [("synthetic", True), ("synthetic", False), ("granitemoe", True)])
def test_a_later_turn_saves_its_state_in_ram_that_was_made_ready(tmp_path_factory, name, remembers):
    path, _ = files_of(name, tmp_path_factory)
    with speculating(path, Plain(), replace(ONE_THREAD, prompt_cache=remembers)) as engine:
        ready, touch_ahead = [], engine.store.memory.touch_ahead
        engine.store.memory.touch_ahead = lambda count: ready.append(touch_ahead(count)) or ready[-1]
        for turn in (1, 2, 2, 3):  # A repeated prompt saves nothing, so it leaves that RAM to the next.
            answer(engine, random_ids(90, END)[: 30 * turn], 2)
        later = list(engine.scheduler.cache.slots[0].live.checkpoints.values())[1:]
        assert len(ready) == (3 if (name, remembers) == ("synthetic", True) else 0)
        for saved, room in zip(later, ready[:-1], strict=True):
            assert all(part.base is room.result() for part in saved.state)


@pytest.mark.parametrize(("tokens", "shown"), [(100, False), (5000, True)])
def test_only_a_long_prompt_gets_a_bar(capfd, tokens, shown):
    with prompt_bar("[/ja]", tokens) as on_progress:
        for position in (0, tokens // 2, tokens):
            on_progress(position, tokens)
    out, err = capfd.readouterr()
    assert (out, f"{tokens}/{tokens}" in err, "[/ja]" in err) == ("", shown, shown)
