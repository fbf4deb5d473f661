"""The plots, as SVG. Their words stay text, so a browser draws any script with its own fonts."""

import io
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from strata.runner.findings import ArmFindings, Findings
from strata.runner.report import series
from strata.runner.report.labels import arm_label, cut, width

_WIDTH = 10.0  # inches
_LABEL_COLUMNS = 44
_MOST_PROMPTS = 12  # that get a name on an axis
_INK, _FAINT = "#1f2328", "#d0d7de"
_TIER_COLOURS = ("#1b4f8a", "#8fc1e3", "#f3e3c3")
_PART_COLOURS = dict(zip(series.PARTS, ("#3b7a6a", "#c8553d", "#e8c170", "#a99bd4", "#aab4be", "#dfe3e8"), strict=True))
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "strata",
    "text.parse_math": False,  # a $ in a name is a dollar
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # about as wide, so the layout holds in either
    "font.size": 8.5,
    "text.color": _INK,
    "axes.edgecolor": "#8c959f",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "grid.color": "#eaeef2",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def draw_all(findings: Findings) -> dict[str, str]:
    """By name, those that the results have the figures for."""
    plots: dict[str, Callable[[Findings], Figure | None]] = {
        "arms": _arms,
        "prompts": _prompts,
        "conversation": _conversation,
        "token_time": _token_time,
        "residency": _residency,
    }
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's matplotlibrc may ask for TeX, say
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figures = ((name, plot(findings)) for name, plot in plots.items())
        return {name: _svg(figure) for name, figure in figures if figure}


def _arms(findings: Findings) -> Figure | None:
    if not _measured(findings.arms):
        return None
    compared = any(arm.comparison.ratio and not arm.is_baseline for arm in findings.arms)
    figure, axes = _by_arm(findings.arms, panels=1 + compared)
    for row, arm in enumerate(findings.arms):
        if speed := arm.metrics.get("decode_tok_s"):
            speeds = [result.metrics["decode_tok_s"] for result in arm.finished if "decode_tok_s" in result.metrics]
            axes[0].barh(row, speed, 0.55, color=arm.colour)
            axes[0].plot(speeds, [row] * len(speeds), "o", markersize=3.5, color="white", mec=_INK, mew=0.6)
            _beside(axes[0], f"{speed:,.1f}", max(speeds), row)
        else:
            _beside(axes[0], "no decode tokens" if arm.finished else arm.verdict, 0, row)
    axes[0].margins(x=0.16)
    axes[0].set(xlim=(0, None), xlabel="decode tok/s")
    if compared:
        _ratios(axes[1], findings.arms)
    return figure


def _ratios(axes: Axes, arms: list[ArmFindings]) -> None:
    ratios = [1.0, *(arm.comparison.ratio for arm in arms if arm.comparison.ratio)]
    ends = [*ratios, *(end for arm in arms for end in arm.comparison.interval or ())]
    # An interval from two rounds can be so wide that it would squeeze all else to a dot.
    low, high = max(min(ends), min(ratios) / 2), min(max(ends), max(ratios) * 2)
    margin = max(high - low, 0.04) * 0.08
    axes.set(xlim=(low - margin, high + margin), xlabel="against the baseline, with its 95% interval")
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda ratio, _: f"{round(100 * (ratio - 1), 3):+g}%".replace("+0%", "0"))
    )
    for row, arm in enumerate(arms):
        if not (ratio := arm.comparison.ratio):
            continue
        if arm.comparison.interval and not arm.is_baseline:
            axes.plot(arm.comparison.interval, [row, row], "|-", color=arm.colour, linewidth=2, markersize=8, mew=2)
        axes.plot(ratio, row, "o", color=arm.colour, mec=_INK, mew=0.6, markersize=7)
        verdict = "baseline" if arm.is_baseline else f"{ratio - 1:+.1%}, {arm.verdict}"
        axes.text(1.02, row, verdict, transform=axes.get_yaxis_transform(), va="center")


def _prompts(findings: Findings) -> Figure | None:
    arms = _measured(findings.arms)
    if not arms:
        return None
    names = list(dict.fromkeys(name for arm in arms for name in arm.request_metrics))
    figure = _with_legend(arms, height=2.5)
    axes, pitch = figure.subplots(), 0.8 / len(arms)
    for index, arm in enumerate(arms):
        speeds = [arm.request_metrics.get(name, {}).get("decode_tok_s", np.nan) for name in names]
        places = np.arange(len(names)) + (index - (len(arms) - 1) / 2) * pitch
        if len(names) > _MOST_PROMPTS:
            axes.plot(speeds, "o", color=arm.colour, markersize=3)
        else:
            bars = axes.bar(places, speeds, pitch * 0.92, color=arm.colour)
            if len(names) * len(arms) <= 24:
                axes.bar_label(bars, fmt=lambda speed: f"{speed:,.{int(speed < 100)}f}", fontsize=7.5, padding=2)
    step = -(-len(names) // _MOST_PROMPTS)
    axes.set_xticks(range(0, len(names), step), [cut(name, 110 * step // len(names)) for name in names[::step]])
    axes.margins(y=0.1)
    axes.set(ylabel="decode tok/s", ylim=(0, None))
    axes.grid(axis="y")
    return figure


def _conversation(findings: Findings) -> Figure | None:
    """Each request gets the room of its longest answer, so that the arms stay in step."""
    arms = _measured(findings.arms)
    talks = [series.conversation(arm) for arm in arms]
    lengths: dict[tuple[str, int], int] = {}
    for request, stretches in (item for talk in talks for item in talk.items() if item[1]):
        lengths[request] = max(lengths.get(request, 0), stretches[-1].end)
    if not lengths:
        return None
    starts, total = (
        dict(zip(lengths, itertools.accumulate(lengths.values(), initial=0), strict=False)),
        sum(lengths.values()),
    )
    panels = {"tok_s": "decode tok/s"}
    if any(arm.metrics.get("file_reads_per_token") for arm in arms):
        panels["file_reads_per_token"] = "file reads/token"

    figure = _with_legend(arms, height=0.7 + 1.8 * len(panels))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (key, label) in zip(column, panels.items(), strict=True):
        for arm, talk in zip(arms, talks, strict=True):
            thickness = 3 if arm.is_baseline else 1.3  # so that an equal curve does not hide it
            points: list[tuple[float, float]] = []
            for request, stretches in talk.items():
                for stretch in stretches:
                    edges = (starts[request] + stretch.start, starts[request] + stretch.end)
                    # A lone stretch is a level. Several are a curve through their middles.
                    places = edges if len(stretches) == 1 else [sum(edges) / 2]
                    points += [(place, stretch.figures.get(key, np.nan)) for place in places]
                points.append((np.nan, np.nan))
            axes.plot(*np.reshape(points, (-1, 2)).T, color=arm.colour, linewidth=thickness, clip_on=False)
        axes.vlines(list(starts.values())[1:], 0, 1, _FAINT, transform=axes.get_xaxis_transform(), zorder=0)
        axes.set(ylabel=label, xlim=(0, total), ylim=(0, axes.dataLim.ymax * 1.08))
        axes.grid(axis="y")
    several_seeds = len({seed for _, seed in starts}) > 1
    for (name, seed), start in starts.items():
        if (room := 115 * lengths[name, seed] // total) >= 2:
            title = cut(f"{name}, seed {seed}" if several_seeds else name, room)
            column[0].text(start, 1.03, f"\xa0{title}", transform=column[0].get_xaxis_transform())
    column[-1].set_xlabel("decode tokens")
    return figure


def _token_time(findings: Findings) -> Figure | None:
    arms = _measured(findings.arms)
    if not arms:
        return None
    figure, [axes] = _by_arm(arms, extra_height=0.3)
    times = [series.token_time(arm) for arm in arms]
    longest, lefts = max(sum(time.values()) for time in times), np.zeros(len(arms))
    for part, colour in _PART_COLOURS.items():
        widths = np.array([time.get(part, 0) for time in times])
        if widths.any():
            bars = axes.barh(range(len(arms)), widths, 0.55, lefts, color=colour, label=part)
            labels = [f"{ms:.3g}" if ms > longest / 18 and part != series.PARTS[-1] else "" for ms in widths]
            axes.bar_label(bars, labels, label_type="center", color="white" if part in series.PARTS[:2] else _INK)
            lefts += widths
    for row, whole in enumerate(lefts):
        _beside(axes, f"{whole:,.{1 + (whole < 10)}f} ms", whole, row)
    axes.set(xlim=(0, longest * 1.12), xlabel="milliseconds per decode token")
    figure.legend(loc="outside upper right", ncols=len(_PART_COLOURS), handlelength=1)
    return figure


def _residency(findings: Findings) -> Figure | None:
    maps = [(arm, found) for arm in findings.arms if (found := series.residency(arm))]
    if not maps:
        return None
    figure = Figure((_WIDTH, 0.6 + 1.8 * len(maps)))
    grid = figure.subplots(len(maps), 2, squeeze=False, sharey="row")
    for row, (arm, found) in zip(grid, maps, strict=True):
        for axes, when in zip(row, ("start", "end"), strict=True):
            axes.imshow(found[when], ListedColormap(_TIER_COLOURS), vmin=0, vmax=2, aspect="auto", interpolation="none")
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5, 10]))
            axes.spines[:].set_visible(False)
        moved = int((found["start"] != found["end"]).sum())
        row[0].set(title=f"{arm_label(arm, 70)}\nat the start", ylabel="layer")
        row[1].set_title(f"at the end: {moved:,} of {found['end'].size:,} experts are in another tier")
    for axes in grid[-1]:
        axes.set_xlabel("experts, sorted by their tier at the start")
    keys = [Patch(color=colour) for colour in _TIER_COLOURS]
    figure.legend(keys, series.TIERS.values(), loc="outside upper right", ncols=len(keys))
    return figure


def _measured(arms: list[ArmFindings]) -> list[ArmFindings]:
    return [arm for arm in arms if arm.metrics.get("decode_tok_s")]


def _by_arm(arms: list[ArmFindings], panels: int = 1, extra_height: float = 0) -> tuple[Figure, Sequence[Axes]]:
    """A row for each arm, and a rule between groups."""
    labels = [arm_label(arm, _LABEL_COLUMNS) for arm in arms]
    row_height = 0.2 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 0.6 + extra_height + row_height * len(arms)))
    row = list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])
    row[0].set_yticks(range(len(arms)), labels)
    for axes in row:
        axes.set_ylim(len(arms) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
        for index, (above, below) in enumerate(itertools.pairwise(arms)):
            if above.comparison.baseline_arm != below.comparison.baseline_arm:
                axes.axhline(index + 0.5, color=_FAINT, linewidth=1)
    return figure, row


def _with_legend(arms: list[ArmFindings], height: float) -> Figure:
    labels = [arm_label(arm, 62) for arm in arms]
    lines = [line for label in labels for line in label.split("\n")]
    columns = min(len(arms), max(1, 140 // (8 + max(map(width, lines)))))
    figure = Figure((_WIDTH, height + 0.2 * -(-len(lines) // columns)))
    figure.legend([Patch(color=arm.colour) for arm in arms], labels, loc="outside lower center", ncols=columns)
    return figure


def _beside(axes: Axes, text: str, x: float, row: int) -> None:
    axes.annotate(text, (x, row), (6, 0), textcoords="offset points", va="center")


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
