"""Scaling curves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..core.errors import InputError, import_extra
from .counts import Counts
from .formats import printable
from .layout import convention_sentence


def new_figure(panels: int) -> tuple[Any, list[Any]]:
    """Not through pyplot, which would choose a back end for the whole process."""
    figure = import_extra("matplotlib.figure").Figure(figsize=(6.4 * panels, 4.4), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def as_text(name: str) -> str:
    return printable(name).replace("$", r"\$")


def engineering(axis: Any, unit: str = "") -> None:
    ticker = import_extra("matplotlib.ticker")
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(ticker.EngFormatter(unit))
    axis.set_minor_formatter(ticker.EngFormatter(unit) if high < 3 * low else ticker.NullFormatter())


def save(figure: Any, path: str) -> None:
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot write the plot: {error}") from error


def plot_scaling(reports: Sequence[Counts], path: str) -> None:
    axes_of = {
        "size": "Image side (pixels)",
        "seq_len": "Tokens already seen" if reports[0].input.get("decode") else "Tokens",
    }
    panels = [(key, "total") for key in axes_of if any(key in report.input for report in reports)]
    if any(report.state_bytes for report in reports):
        panels.append(("seq_len", "state_bytes"))
    if not panels:
        raise InputError("--plot needs models that are counted by --size or --seq-len")
    figure, plots = new_figure(len(panels))
    for plot, (key, quantity) in zip(plots, panels, strict=True):
        curves: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for report in reports:
            if key in report.input and getattr(report, quantity):
                x = math.prod(report.input[key]) ** (1 / len(report.input[key])) if key == "size" else report.input[key]
                label = f"{report.name} (incomplete)" if report.unsupported else report.name
                curves[label].append((x, getattr(report, quantity)))
        lines = [
            plot.loglog(*zip(*sorted(points), strict=True), marker="os^Dv<>"[index % 7])[0]
            for index, points in enumerate(curves.values())
        ]
        ticks = sorted({x for points in curves.values() for x, _ in points})
        plot.set_xticks(ticks, [_tick(x, key) for x in ticks])
        plot.set_xticks([], minor=True)
        engineering(plot.yaxis, "B" if quantity == "state_bytes" else "")
        plot.set(xlabel=axes_of[key], ylabel=reports[0].unit if quantity == "total" else "State and cache held")
        plot.grid(alpha=0.3)
        plot.legend(lines, [*map(as_text, curves)], frameon=False)
    figure.supxlabel(convention_sentence(reports[0]), fontsize="small", color="0.35")
    save(figure, path)


def _tick(x: float, key: str) -> str:
    for unit, letter in ((2**20, "M"), (2**10, "k")):
        if key == "seq_len" and x % unit == 0:
            return f"{x // unit:.0f}{letter}"
    return f"{x:.0f}"
