"""Names and answers are strangers' text. A terminal shows them and obeys nothing in them, and the records keep them."""

import itertools
import json
import unicodedata
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.config.compose import compose_request
from strata.pack.pack import Pack
from strata.planner.machine import Machine
from strata.platform.terminal import escape_controls
from strata.runner.arm import child
from strata.runner.arm.answers import text_of
from strata.runner.arm.prepare import prepare
from strata.runner.arm.prompt_bar import prompt_bar
from strata.runner.server.answers import Answer, outcome_from
from tests.command import Command
from tests.runner.test_strangers import in_a_command

CODES, SPELLED = "\x1b]0;title\x07\x1b[2J\x9b1m\x08", r"\x1b]0;title\x07\x1b[2J\x9b1m\x08"
ORDINARY = "a\tb\n語 👩\u200d💻 ❤\ufe0f می\u200cخواهم \u2067שלום\u2069\u200f e\u0301\u00a0\u3000\\x"


def controls_in(text):
    return {character for character in text if unicodedata.category(character) == "Cc"} - {"\n", "\t"}


def test_controls_are_spelled_out_and_ordinary_text_is_left_alone():
    assert escape_controls(f"{CODES}\r\n\u202e{ORDINARY}") == f"{SPELLED}\n\\u202e{ORDINARY}"
    assert not controls_in(escape_controls("".join(map(chr, range(0x200)))))


@given(st.lists(st.text(CODES + ORDINARY + "\r")))
def test_a_stream_may_be_cut_anywhere(pieces):
    assert "".join(map(escape_controls, pieces)) == escape_controls("".join(pieces))


def test_both_engines_show_an_answer_harmlessly_and_record_it_exactly(mixed_file, tmp_path, capfd):
    [job] = prepare(compose_request([f"pack.path={mixed_file}", "device=cpu"], False).arms, Machine()).values()
    tokenizer, text = Pack(mixed_file).tokenizer, CODES + ORDINARY
    ids = list(itertools.chain.from_iterable(map(tokenizer.encode, text)))  # so that each sequence spans tokens
    job = replace(job, prompts={CODES: [1, 2]}, forced=[ids])
    [ours] = child.run_job(job, tmp_path)["requests"]
    figures = {"tokens": len(ids), "prompt_tokens": 2, "reused_tokens": 0, "first_token_s": 1, "decode_s": 1}
    [theirs] = outcome_from(job, [Answer(**figures, text=text_of(tokenizer, ids))], None, {})["requests"]
    assert capfd.readouterr().out == f"[{SPELLED}]\n{SPELLED}{ORDINARY}\n\n" * 2
    assert [(record["name"], record["text"]) for record in (ours, theirs)] == [(CODES, text)] * 2


def test_no_name_reaches_the_terminal_through_a_sweep(mixed_file, tmp_path):
    arms = [{"name": f"ok{CODES}", "overrides": []}, {"name": f"small{CODES}", "overrides": ["kv.max_context=8"]}]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\narms: {json.dumps(arms)}")
    (tmp_path / "prompts.json").write_text(json.dumps([{"name": CODES, "prompt": "Hi"}]))
    arguments = ["-m", "--config-dir=.", "+experiment=mine", "workload.path=prompts.json", "repeats=1"]
    assert not controls_in(compose_request(["+experiment=mine"], True, tmp_path).as_yaml())
    run = Command(tmp_path, mixed_file)(*arguments, status=1)
    assert not controls_in(run.out + run.err)
    assert f"ok{SPELLED} #0" in run.err and f"small{SPELLED}: Request {SPELLED}" in run.err and SPELLED in run.out
    assert (run.results[0]["arm"], run.results[0]["requests"][0]["name"]) == (f"ok{CODES}", CODES)


@pytest.mark.parametrize("error", ["OSError", "ValueError"])
def test_an_error_that_ends_a_command_is_harmless(error):
    done = in_a_command(f"raise {error}({CODES!r})", capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and done.stderr.endswith(f": {SPELLED}\n")


def test_the_bar_of_a_prompt_takes_its_name_for_neither_codes_nor_markup(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with prompt_bar(CODES + r"\[/b] :smile:", 5000) as on_progress:
        on_progress(5000, 5000)
    assert SPELLED + r"\[/b] :smile:" in capfd.readouterr().err
