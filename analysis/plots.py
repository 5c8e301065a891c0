"""The report's figures, as SVG that goes straight into the page."""

import io
import itertools
import re
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from megasweep.analysis.comparison import ComparedRun, Group, grouped

# Okabe and Ito's palette for colour-blind readers. Dashes keep equal curves visible.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_DASHES: Any = ("-", (0, (6, 3)), (0, (4, 2, 1, 2)), (0, (3, 4)), (0, (1, 2)))
_MOST_IN_LEGEND = len(_COLOURS) * len(_DASHES)
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "megasweep",
    "text.parse_math": False,  # a run's name may hold a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.limits": (-3, 5),
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}


def loss_figure(group: Group) -> str | None:
    """A row for each precision, since their differences from the reference are orders apart."""
    runs = [run for run in group.runs if run.losses.notna().any()]
    if not runs:
        return None
    variants = grouped(runs, lambda run: run.variant)
    styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_DASHES), strict=False)
    style_of = dict(zip(dict.fromkeys(map(_label, runs)), styles, strict=False))
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(11, 0.6 + 2.3 * len(variants)), layout="constrained")
        rows = figure.subplots(len(variants), 2, sharex=True, squeeze=False)
        for (losses, differences), (variant, members) in zip(rows, variants.items(), strict=True):
            losses.set_title(f"{variant}: loss")
            differences.set_title(f"{variant}: loss minus the reference's")
            for run in members:
                _draw(run, losses, differences, *style_of[_label(run)])
            _finish_differences(differences)
        for axes in rows[-1]:
            axes.set_xlabel("iteration")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(style_of) <= _MOST_IN_LEGEND:
            lines = [Line2D([], [], color=c, linestyle=d) for c, d in style_of.values()]
            columns = max(1, min(6, 130 // (8 + max(map(len, style_of)))))
            figure.legend(lines, style_of, loc="outside upper left", ncols=columns)
        return _svg(figure)


def _label(run: ComparedRun) -> str:
    name: str = run.row["name"]
    return name.removeprefix(f"{run.row['model']}_").replace(f"_{run.variant}", "", 1)


def _draw(run: ComparedRun, losses: Axes, differences: Axes, colour: str, dash: Any) -> None:
    for axes, curve in ((losses, run.losses), (differences, run.differences)):
        if curve is not None:
            marker = "o" if curve.count() == 1 else ""
            axes.plot(
                curve.index, curve, color=colour, linestyle=dash, linewidth=1.3, marker=marker
            )


def _finish_differences(axes: Axes) -> None:
    if axes.lines:
        axes.axhline(0, color="#59636e", linewidth=0.8, zorder=1)
    else:
        axes.text(0.5, 0.5, "no other run to compare", ha="center", transform=axes.transAxes)
        axes.set_yticks([])


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    svg = text.getvalue()
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
