"""The report, the Markdown summary and the closing tables, read back by parsers that we did not write."""

import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from rich.cells import cell_len

from strata.config.compose import compose_request
from strata.errors import StrataError
from strata.runner.records.findings import one_line
from strata.runner.records.results import Result
from strata.runner.report import details, plots, series
from strata.runner.report.canvas import arm_label
from strata.runner.report.page import write_report
from strata.runner.summary import as_markdown, show_summary
from strata.runner.workload.requests import read_requests
from tests.sweeps import findings_of, replay_of, result_for, results_of, sweep_of

PLOTS = {"arms", "prompts", "conversation", "token_time", "residency"}
MARKUP = '<script>alert(1)</script> $\\frac{a$ `|` *b* [red]c</b> "東京" {{ 7 * 7 }}'
ANSWER = '</pre><img src=x onerror="alert(1)">\x1b[2J'
NAMES = [f"size={size},lookahead={mode}" for size in ("big", "small") for mode in ("none", "always", MARKUP)]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows, self._cell = set(), [], "", [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self._cell)

    def handle_data(self, data):
        self.text += data
        self._cell = (self._cell or "") + data


def report_of(findings):
    write_report(findings)
    return Page((findings.folder / "report.html").read_text(encoding="utf-8"))


def markdown_of(findings):
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(findings)))


def words_of(findings, plot):
    return [text.text for text in ElementTree.parse(findings.folder / "plots" / f"{plot}.svg").findall(".//{*}text")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two groups of three synthetic arms. The third is lossy, and the last never finishes."""
    prompts = ("_en", "$a$ 東京")
    sweep = sweep_of(NAMES, ["size=big"] * 3 + ["size=small"] * 3, prompts=prompts, synthetic=True)
    sweep.jobs[NAMES[2]] = replace(sweep.jobs[NAMES[2]], lossy=True)
    sweep.fidelity[NAMES[2]] = {"kl_divergence": 0.0123, "top1_agreement": 0.962, "scored_tokens": 130}
    decisions = {"speculation": "none: the pack has no MTP head"}
    results = results_of(
        sweep, [30, 24, 36, 50, 50, 1], prompts=prompts, shape=(48, 512), text=ANSWER, decisions=decisions
    )
    results = [
        Result(r.arm, r.repeat, 1, error="It crashed <b>.", log="stderr.log") if r.arm == NAMES[5] else r
        for r in results
    ]
    results[1] = replace(results[1], warnings=["Pinning was refused."], conditions={"disk_read_mib": 1234.0})
    findings = findings_of(tmp_path_factory.mktemp("study"), sweep, results, ["The machine was busy."])
    (findings.folder / "stderr.log").write_bytes(b"early\n" * 5000 + b"the last <words> \xff")
    return findings, report_of(findings)


def test_the_table_has_each_arm_against_its_own_baseline(study):
    findings, page = study
    headers, *rows = page.rows[:9]
    assert [row for row in rows if len(row) == 1] == [["size=big"], ["size=small"]]
    table = [dict(zip(headers, row, strict=True)) for row in rows if len(row) > 1]
    assert [row["verdict"] for row in table] == ["baseline", "slower", "faster", "baseline", "unclear", "failed"]
    low, high = map(float, table[2]["95% interval"].split("–"))
    assert low < 36 / 30 < high and float(table[2]["ratio"].rstrip("x")) == pytest.approx(1.2, abs=0.02)
    assert (table[2]["KL"], table[2]["top-1"], table[1]["KL"]) == ("0.0123", "96.2%", "-")
    assert ["(lossy)" in row["arm"] for row in table] == [False, False, True, False, False, False]
    assert all("(synthetic)" in row["arm"] for row in table)
    prefill = page.rows[page.rows.index(["arm", "prompt tok/s", "ratio", "95% interval", "first token ms"]) + 4]
    assert prefill[2:4] == [table[2]["ratio"], table[2]["95% interval"]]  # these prompts are as much faster
    assert [row[1:] for row in markdown_of(findings).rows[1:]] == [row[1:] for row in rows if len(row) > 1]


def test_the_report_and_the_summary_say_how_it_was_measured_and_what_went_wrong(study):
    findings, page = study
    facts = ["strata-run -m threads=1,2", "Ryzen 5 5600", "model.gguf (synthetic)", "the pack has no MTP head"]
    facts += ["The machine was busy.", f"{NAMES[1]}: Pinning was refused.", "round 0, 1, 2: It crashed <b>."]
    for text in (page.text, markdown_of(findings).text):
        assert [fact for fact in facts if fact not in text] == [] and "/home/me" not in text
    assert "the last <words>" in page.text and page.text.count("early") < 30
    assert ["disk_read_mib", "-", "1,234", "-", "-", "-", "-"] in page.rows


def test_the_report_needs_no_other_file_and_runs_nothing(study):
    _, page = study
    assert "svg" in page.tags and not page.tags & {"script", "link", "img", "iframe", "b", "a"}
    addresses = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert addresses and all(address.startswith(("#", "data:image/png")) for address in addresses)
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert MARKUP in page.text and ANSWER.replace("\x1b", "\\x1b") in page.text


def test_every_plot_keeps_names_as_text_and_says_synthetic(study):
    findings, _ = study
    assert {path.stem for path in findings.folder.glob("plots/*")} == PLOTS
    for plot in PLOTS:
        text = " ".join(words_of(findings, plot))
        assert "$\\frac{a$" in text and "東京" in text and "(lossy)" in text and text.count("(synthetic)") >= 5
    for plot in ("prompts", "conversation"):
        assert {"_en", "$a$ 東京"} <= {word.strip() for word in words_of(findings, plot)}


@pytest.mark.parametrize(
    ("metric", "labels"), [("decode_tok_s", ["20.0", "30.0"]), ("prompt_tok_s", ["180.0", "270.0"])]
)
def test_a_median_is_labelled_at_the_end_of_its_bar_however_far_a_process_lies(tmp_path, metric, labels):
    sweep = sweep_of(["a", "b"])
    sweep.compare.metric = metric
    speeds = {"a": [19, 20, 60], "b": [9, 30, 31]}
    results = [result_for(arm, repeat, speeds[arm][repeat]) for repeat in range(3) for arm in speeds]
    axes = plots._arms(findings := findings_of(tmp_path, sweep, results)).axes[0]
    assert [text.get_text() for text in axes.texts] == labels
    assert [text.xy for text in axes.texts] == [
        (bar.get_width(), pytest.approx(bar.get_center()[1])) for bar in axes.patches
    ]
    assert details.rounds(findings)["round 1"][1].startswith(labels[1])


def test_the_residency_picture_has_a_pixel_for_each_expert(study):
    findings, _ = study
    svg, recorded = (findings.folder / "plots" / "residency.svg").read_text(), findings.results[0].residency
    start, end, *_ = (
        np.array(Image.open(io.BytesIO(base64.b64decode(png)))) for png in re.findall(r"base64,([^\"]+)", svg)
    )
    assert start.shape[:2] == (48, 512)
    moved = [sum(a != b for a, b in zip(*layer, strict=True)) for layer in zip(*recorded.values(), strict=True)]
    assert (start != end).any(axis=2).sum(axis=1).tolist() == moved
    assert any(f"{sum(moved):,} of 24,576" in word for word in words_of(findings, "residency"))


def test_one_round_of_results_from_before_timelines_gives_a_report(tmp_path):
    sweep = sweep_of(["a", "b"])
    findings = findings_of(tmp_path, sweep, results_of(sweep, [40, 44], rounds=1, timeline=[], residency={}))
    page = report_of(findings)
    assert "An interval needs two rounds." in page.text and "95% interval" not in page.rows[0]
    assert {path.stem for path in tmp_path.glob("plots/*")} == PLOTS - {"residency"}
    assert "file reads/token" in words_of(findings, "conversation")


def test_the_report_shows_a_configs_prompts_in_any_of_their_shapes(tmp_path):
    requests = "[bare,{Prompt:unnamed},[{role:user,content:turns}],{name:x,text:raw},beyond]"
    [arm] = compose_request([f"workload.requests={requests}", "workload.limit=4"], False).arms
    names = [request.name for request in read_requests(arm.config["workload"])]
    sweep = replace(sweep_of([arm.name], prompts=names), arms=[arm])
    shown = details.prompts(findings_of(tmp_path, sweep, []))
    assert shown == {"request-1": "bare", "request-2": "unnamed", "request-3": "", "x": "raw"}


def test_a_sweep_with_no_speeds_gives_a_report(tmp_path):
    only_prompt = result_for("a", 0, 40, tokens=0, residency={}, metrics={"prompt_tok_s": 360.0})
    results = [only_prompt, Result("b", 0, 1, "interrupted", "The sweep was interrupted.")]
    page = report_of(findings_of(tmp_path, sweep_of(["a", "b", "c"]), results))
    verdicts = [row[page.rows[0].index("verdict")] for row in page.rows[1:4]]
    assert verdicts == ["baseline", "interrupted", "not run"] and "svg" not in page.tags
    assert "not run" in report_of(findings_of(tmp_path, sweep_of(["a", "b"]), [])).text


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(StrataError, match="Cannot write the report"):
        write_report(findings_of(tmp_path, sweep_of(["a"]), []))


def test_the_terminal_shows_verdicts_and_warnings_and_obeys_no_name(tmp_path, capsys):
    sweep = sweep_of(["[bold]a", "b\x1b[2J"])
    show_summary(findings_of(tmp_path, sweep, results_of(sweep, [40, 20]), ["The machine was [busy]."]))
    shown = capsys.readouterr().out
    assert re.search(r"b\\x1b\[2J +0\.\d{3}x +0\.\d{3}–0\.\d{3} +slower +same", shown)
    assert "[bold]a" in shown and "The machine was [busy]." in shown and "\x1b" not in shown


@pytest.mark.parametrize("decodes", [False, True])
def test_a_sweep_about_prompts_gets_a_verdict_on_them(tmp_path, capsys, decodes):
    sweep = sweep_of(["a", "b"], max_tokens=65 if decodes else 1)
    sweep.jobs["a"].prompts["en"] *= 256 if decodes else 1
    results = results_of(sweep, [40, 80])
    if not decodes:
        results = [replace(each, metrics={"prompt_tok_s": each.metrics["prompt_tok_s"]}) for each in results]
    show_summary(findings := findings_of(tmp_path, sweep, results))
    assert len(re.findall(r"[\d.]+x +[\d.]+–[\d.]+ +faster", capsys.readouterr().out)) == 1 + decodes
    headers, _, cells = markdown_of(findings).rows
    row = dict(zip(headers, cells, strict=True))
    assert float(row["prompt ratio"].rstrip("x")) == pytest.approx(2, abs=0.04) and row["prompt verdict"] == "faster"
    assert row.get("verdict") == ("faster" if decodes else None)


def test_the_conversation_is_the_median_of_rounds_of_any_length(tmp_path):
    results = [
        result_for("a", repeat, speed, tokens=n) for repeat, (speed, n) in enumerate([(10, 32), (90, 48), (20, 32)])
    ]
    [arm] = findings_of(tmp_path, sweep_of(["a"]), results).arms
    stretches = series.conversation(arm)["ja", 101]
    assert [(stretch.start, stretch.end) for stretch in stretches] == [(0, 16), (16, 32), (32, 48)]
    expected = [results[2].timeline[2], results[2].timeline[3], results[1].timeline[5]]
    assert [stretch.figures["tok_s"] for stretch in stretches] == [point["tok_s"] for point in expected]


@given(st.lists(st.floats(0, 100), min_size=4, max_size=4), st.floats(1, 1000))
def test_the_parts_of_a_token_add_up_to_its_time(tmp_path_factory, times, speed):
    names = (f"{part}_ms_per_token" for part in ("cpu_expert", "file_wait", "host_pool", "gpu_reach"))
    result = Result("a", 0, 1, "ok", metrics={"decode_tok_s": speed, **dict(zip(names, times, strict=True))})
    [arm] = findings_of(tmp_path_factory.getbasetemp(), sweep_of(["a"]), [result]).arms
    parts = series.token_time(arm)
    assert min(parts.values()) >= 0 and sum(parts.values()) == pytest.approx(1000 / speed)
    assert parts["experts on the CPU"] == min(times[0], 1000 / speed)


@given(
    st.lists(st.sampled_from([*"`|\\*_<>&$#[]()!~ ,=/\n\x00東a", "``", "&amp;", "x" * 30]), max_size=20).map("".join)
)
def test_any_name_stays_text_in_markdown_and_fits_a_plot(tmp_path_factory, text):
    name = f"k={text}."
    results = [Result(name, 0, 1, error=text, warnings=[name])]
    findings = findings_of(tmp_path_factory.getbasetemp(), sweep_of([name, "other"]), results)
    page = markdown_of(findings)
    assert page.rows[1][0] == one_line(name) and len(page.rows[1]) == len(page.rows[0])
    assert page.tags <= {"p", "code", "strong", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    lines = arm_label(findings.arms[0], 44).split("\n")
    assert len(lines) <= 4 and max(map(cell_len, lines)) <= 45


@pytest.mark.parametrize(("budgets", "axis"), [([16], "file reads/token"), ([32, 16], "RAM for experts, GiB")])
def test_replayed_arms_show_their_distance_from_the_optimum_and_get_no_verdict(tmp_path, budgets, axis):
    findings = replay_of(tmp_path, ["lru", "static"], budgets)
    headers, *rows = report_of(findings).rows[: 1 + len(findings.arms)]
    assert headers == ["arm", "runs", "estimated tok/s", "file reads/token", "fewest possible", "reads/fewest"]
    assert rows[-1][1:] == ["1", "46.0", "12.0", "4.0", "3.00x"] and "(replay, estimated)" in rows[-1][0]
    assert {path.stem for path in tmp_path.glob("plots/*")} == {"reads", "conversation", "residency"}
    words = words_of(findings, "reads")
    assert {axis, "the optimum"} <= set(words) and sum("tier=lru" in word for word in words) == 1
