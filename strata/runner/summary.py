"""The closing table: each arm's medians, and its decode speed as a ratio to the first arm's."""

import io
import statistics
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from strata.runner.results import Result

_UNBOUNDED = 1000  # columns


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


def _by_arm(arms: list[str], results: list[Result], lines: box.Box) -> Table:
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


def _by_request(arms: list[str], results: list[Result], lines: box.Box) -> Table:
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


def _table(lines: box.Box, *headers: str) -> Table:
    table = Table(box=lines)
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
