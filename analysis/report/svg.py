"""Figures as SVG that goes straight into the page, and takes its colours from it."""

import io
import itertools
import re
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

from megasweep.analysis.runs.compared_run import ComparedRun

# Okabe and Ito's palette for colour-blind readers. Dashes and markers repeat what colour says.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
MUTED = "#59636e"
_GRID = "#e6e8eb"
_DASHES = ("-", (0, (6, 3)), (0, (4, 2, 1, 2)), (0, (3, 4)), (0, (1, 2)), (0, (8, 2, 2, 2)))
_MARKERS = "osD^vPX*"
_THEMED = {"#000000": "ink", "#0072b2": "accent", MUTED: "muted", _GRID: "line"}
_LONGEST_LABEL = 44
_WIDTH_IN = 12.5
_DRAWING = threading.Lock()  # matplotlib's settings are shared by all threads
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "megasweep",
    "text.parse_math": False,  # a run's name may hold a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.limits": (-3, 7),
    "axes.formatter.useoffset": False,
    "grid.color": _GRID,
    "legend.frameon": False,
}


class Look(NamedTuple):
    colour: str
    dash: Any
    marker: str


def looks(names: Iterable[str]) -> dict[str, Look]:
    cycles = map(itertools.cycle, (COLOURS, _DASHES, _MARKERS))
    return dict(zip(dict.fromkeys(names), map(Look, *cycles), strict=False))


def label(run: ComparedRun, *, with_variant: bool = True) -> str:
    name = run.name.removeprefix(f"{run.model}_")
    return shortened(name if with_variant else name.replace(f"_{run.variant}", "", 1))


def shortened(text: str, most: int = _LONGEST_LABEL) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def drawn(height: float, draw: Callable[[Figure], None]) -> str:
    text = io.StringIO()
    # Without the user's matplotlibrc, whose colours the page could not theme.
    with _DRAWING, mpl.rc_context({**mpl.rcParamsDefault, **_STYLE}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # it is the browser that draws the text
        figure = Figure(figsize=(_WIDTH_IN, height), layout="constrained")
        draw(figure)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    return re.sub(r"<[^<>]+>", _smaller_and_themed, svg)


def _smaller_and_themed(tag: re.Match[str]) -> str:
    text = re.sub(r"(\d\.\d\d)\d+", r"\1", tag[0])
    for colour, name in _THEMED.items():
        text = text.replace(f": {colour}", f": var(--{name})")
    return text
