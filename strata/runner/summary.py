"""The closing tables in the terminal, and the summary in Markdown."""

import io
import re
import statistics
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from strata.runner import tables
from strata.runner.findings import Findings, one_line
from strata.runner.results import Result
from strata.runner.tables import Table

_UNBOUNDED = 1000  # columns


def show_summary(findings: Findings) -> None:
    terminal = Console()
    console = terminal if terminal.is_terminal else Console(width=_UNBOUNDED)  # a file has no edge to wrap at
    shown = [tables.by_request(findings), tables.speeds(findings)]
    if len(findings.arms) > 1:
        shown.append(tables.verdicts(findings))
    for table in shown:
        if table.rows and table.headers:
            console.print(_rich(table))
    for warning in findings.warnings:
        console.print(Text(f"Warning: {one_line(warning)}"), soft_wrap=True)


def markdown_table(findings: Findings, gap: str = "") -> str:
    """`gap` follows each cell, for a viewer whose tables have no padding."""
    table = tables.overview(findings)
    rows = [[_code(row.arm.name).replace("|", r"\|") + row.arm.marks, *row.cells] for row in table.rows]
    rule = [":--" if header in tables.WORDS else "--:" for header in table.headers]
    header, *body = ([cell + gap for cell in row] for row in [["arm", *table.headers], *rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, [":--", *rule], *body])


def as_markdown(findings: Findings) -> str:
    """To paste into a bug tracker."""
    failures = [tables.failure(results) for results in findings.failures]
    parts = [_code(findings.command), markdown_table(findings), " ".join(tables.notes(findings))]
    parts.append("\n".join(f"- {label}: {_plain(text)}" for label, text in tables.setup(findings)))
    decisions = [
        f"{key}: {text}" + f" [{'; '.join(arm.name for arm in arms)}]" * bool(arms)
        for key, text, arms in tables.decisions(findings)
        if not key.endswith("_reason")
    ]
    for title, lines in [("Decisions", decisions), ("Warnings", findings.all_warnings), ("Not finished", failures)]:
        if lines:
            parts += [f"**{title}**", "\n".join(f"- {_code(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def _rich(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, collapse_padding=True)
    drawn.add_column("arm", overflow="fold")
    for header in table.headers:
        drawn.add_column(header, justify="left" if header in tables.WORDS else "right", overflow="fold")
    for row, above in zip(table.rows, [None, *table.rows], strict=False):
        drawn.add_row(Text("" if above and above.arm is row.arm else row.arm.label), *map(Text, row.cells))
    return drawn


def _code(text: str) -> str:
    """Inside a code span, nothing is markup, a link, a formula or a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {one_line(text)} {fence}" if "`" in text else f"`{one_line(text)}`"


def _plain(text: str) -> str:
    """As it is, if no character of it can be markup."""
    return text if re.fullmatch(r"(?:[^\W_]|[ ,.;:()%=+-])*", text) else _code(text)


def print_summary(arms: list[str], results: list[Result]) -> None:
    terminal = Console()
    console = terminal if terminal.is_terminal else Console(width=_UNBOUNDED)  # a file has no edge to wrap at
    if any(result.status == "ok" for result in results):
        console.print(_by_request(arms, results, box.SIMPLE_HEAD))
    console.print(_by_arm(arms, results, box.SIMPLE_HEAD))


def markdown_summary(arms: list[str], results: list[Result]) -> str:
    text = io.StringIO()
    Console(file=text, width=_UNBOUNDED, color_system=None).print(_by_arm(arms, results, box.MARKDOWN))
    return text.getvalue().strip()


def _by_arm(arms: list[str], results: list[Result], lines: box.Box) -> RichTable:
    table = _table(lines, "arm", "runs", "decode tok/s", "ratio", "prompt tok/s", "file reads/token", "answers")
    baseline = _finished(results, arms[0])
    baseline_speed = _median((result.metrics for result in baseline), "decode_tok_s")
    for arm in arms:
        finished = _finished(results, arm)
        speed, prompt_speed, reads = (
            _median((result.metrics for result in finished), metric)
            for metric in ("decode_tok_s", "prompt_tok_s", "file_reads_per_token")
        )
        hashes = {result.answer_hash for result in [*finished, *baseline]}
        answers = "-" if not (finished and baseline) or len(results) == 1 else "same" if len(hashes) == 1 else "differ"
        ratio = f"{speed / baseline_speed:.3f}x" if speed and baseline_speed else "-"
        table.add_row(
            _name(results, arm),
            str(len(finished)),
            _figure(speed),
            ratio,
            _figure(prompt_speed),
            _figure(reads),
            answers,
        )
    return table


def _by_request(arms: list[str], results: list[Result], lines: box.Box) -> RichTable:
    table = _table(lines, "arm", "request", "decode tok/s", "first token ms", "file reads/token")
    for arm in arms:
        requests = [request for result in _finished(results, arm) for request in result.requests]
        for index, name in enumerate(dict.fromkeys(request["name"] for request in requests)):
            figures = (
                _figure(_median((request["metrics"] for request in requests if request["name"] == name), metric))
                for metric in ("decode_tok_s", "first_token_ms", "file_reads_per_token")
            )
            table.add_row("" if index else _name(results, arm), Text(name), *figures)
    return table


def _table(lines: box.Box, *headers: str) -> RichTable:
    table = RichTable(box=lines)
    for header in headers:
        table.add_column(header, justify="left" if header in ("arm", "request") else "right", overflow="fold")
    return table


def _name(results: list[Result], arm: str) -> Text:
    return Text(arm + next((result.label for result in results if result.arm == arm), ""))


def _finished(results: list[Result], arm: str) -> list[Result]:
    return [result for result in results if result.arm == arm and result.status == "ok"]


def _median(metrics: Iterable[dict[str, float]], name: str) -> float | None:
    values = [each[name] for each in metrics if name in each]
    return statistics.median(values) if values else None


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
