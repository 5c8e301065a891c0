"""Loss against each setting, and the scaling laws."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.formats import abbreviated
from megasweep.analysis.report.svg import COLOURS, MUTED, Look, drawn, looks
from megasweep.analysis.study.ladders import Ladder, Study
from megasweep.analysis.study.laws import Forecast, Laws
from megasweep.analysis.study.loss_law import LossLaw
from megasweep.analysis.study.points import DIVERGED, FINISHED
from megasweep.analysis.study.power_laws import PowerLaw
from megasweep.analysis.study.rungs import AXES, Rung, Setting

_MOST_PANELS = 16
_MOST_LADDERS = 3
_COLUMNS = 4
_MOST_LINES = 10
_MOST_POINTS = 300
_MARKS = {DIVERGED: "x", "pruned": "1"}
_OTHER = {"lr": "batch", "batch": "lr"}


def _swept_rungs(ladder: Ladder, axis: str) -> list[Rung]:
    return [rung for rung in ladder.rungs if rung.optimum(axis)]


def _setting_figure(ladder: Ladder, axis: str) -> str | None:
    """Draw a panel for each of the largest rungs, with a line for each value of the other axis."""
    if not (rungs := _swept_rungs(ladder, axis)[-_MOST_PANELS:]):
        return None
    other = _OTHER[axis]
    values = sorted({getattr(s.first, other) or 0 for rung in rungs for s in rung.finished})
    has_lines = len(values) <= _MOST_LINES  # a search's values never repeat
    look_of = looks(_label(other, value) for value in values) if has_lines else {}
    columns = min(_COLUMNS, max(len(rungs), 2))
    rows = math.ceil(len(rungs) / columns)

    def draw(figure: Figure) -> None:
        for position, rung in enumerate(rungs, 1):
            axes = figure.add_subplot(rows, columns, position)
            _panel(axes, rung, axis, look_of)
            axes.set_ylabel(ladder.series.measure if (position - 1) % columns == 0 else "")
        keys = {
            name: Line2D([], [], color=look.colour, linestyle=look.dash, marker=look.marker)
            for name, look in look_of.items()
            if name
        }
        keys["fitted optimum"] = Line2D([], [], color=MUTED, linestyle=":")
        for outcome, mark in _MARKS.items():
            if any(s.outcome == outcome for rung in rungs for s in rung.settings):
                keys[outcome] = Line2D([], [], color=COLOURS[4], linestyle="", marker=mark)
        figure.legend(keys.values(), keys, loc="outside upper left", ncols=7)

    return drawn(0.5 + 2.4 * rows, draw)


def _label(axis: str, value: float | None) -> str:
    return f"{axis} {value:.4g}" if value else ""


def _panel(axes: Axes, rung: Rung, axis: str, look_of: dict[str, Look]) -> None:
    def place(setting: Setting) -> float:
        return float(getattr(setting.first, axis) or math.nan)

    lines = grouped(rung.finished, lambda s: _label(_OTHER[axis], getattr(s.first, _OTHER[axis])))
    for name, settings in (lines if look_of else {"": rung.finished}).items():
        look = look_of.get(name, Look(COLOURS[0], "", "o"))
        best = [own[0] for _, own in sorted(grouped(settings, place).items())]
        x, y = list(map(place, best)), [setting.loss for setting in best]
        axes.plot(x, y, color=look.colour, linestyle=look.dash, marker=look.marker, markersize=4)
    # It is the rate that makes a run diverge, so a batch size is marked only if it never worked.
    worked = {place(setting) for setting in rung.finished if axis == "batch"}
    for outcome, mark in _MARKS.items():
        x = list({place(s) for s in rung.settings if s.outcome == outcome} - worked)
        top = axes.get_xaxis_transform()
        axes.plot(x, [0.96] * len(x), mark, color=COLOURS[4], transform=top, scaley=False)
    if optimum := rung.optimum(axis):
        axes.axvline(optimum.value, color=MUTED, linestyle=":")
    # The far ends of a grid would flatten the valley, which is what matters.
    losses = [setting.loss for setting in rung.settings if setting.outcome == FINISHED]
    span = float(np.quantile(losses, 0.75 if len(losses) > 12 else 1)) - losses[0] or 0.01
    axes.set_ylim(losses[0] - 0.08 * span, losses[0] + 1.2 * span)
    axes.set_title(f"{abbreviated(rung.params)} parameters, {abbreviated(rung.tokens)} tokens")
    axes.set_xlabel(AXES[axis])
    _logarithmic(axes, "x")


def _logarithmic(axes: Axes, which: str) -> None:
    (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps = (1,) if decades > 2.2 else (1, 3) if decades > 1.2 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps if decades > 0.7 else (1, 1.5, 2, 3, 5, 7)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: abbreviated(value, trimmed=True)))
    axis.set_minor_formatter(NullFormatter())


def _laws_figure(laws: Laws, forecasts: Sequence[Forecast]) -> str | None:
    """Draw what was measured against the budget, with each size's law, and the forecasts."""
    names = [axis for axis in AXES if laws.setting(axis)] + ["loss"] * bool(laws.loss)
    if not names:
        return None
    left_out = set(laws.left_out)
    rungs = [rung for rung in laws.rungs if rung.lowest_loss and rung not in left_out]
    rungs = rungs[:: math.ceil(len(rungs) / _MOST_POINTS) or 1]
    sizes = grouped(rungs, lambda rung: abbreviated(rung.params))
    look_of = looks(sizes) if len(sizes) <= _MOST_LINES else {}

    def draw(figure: Figure) -> None:
        for position, name in enumerate(names, 1):
            axes = figure.add_subplot(1, max(len(names), 2), position)
            for size, own in sizes.items():
                _size_and_law(axes, laws, name, own, look_of.get(size, Look(COLOURS[0], "-", ".")))
            for forecast in forecasts:
                _forecast(axes, name, forecast)
            if (law := _law(laws, name)).extent.is_line:
                places = [(rung.params, rung.tokens) for rung in rungs]
                places += [(f.params, f.tokens) for f in forecasts if name not in f.refusals]
                _curve(axes, law, sorted(places), MUTED)
            axes.set_title(f"Best {AXES.get(name, name)}")
            axes.set_xlabel("tokens")
            _logarithmic(axes, "x")
            if name != "loss":
                _logarithmic(axes, "y")
        keys = {
            f"{size} parameters": Line2D([], [], color=look.colour, marker=look.marker)
            for size, look in look_of.items()
        } or {"each size, and its law": Line2D([], [], color=COLOURS[0], marker=".")}
        if forecasts:
            keys["forecast"] = Line2D([], [], color=COLOURS[-1], marker="*", linestyle="")
        figure.legend(keys.values(), keys, loc="outside upper left", ncols=6)

    return drawn(3.6, draw)


def _size_and_law(axes: Axes, laws: Laws, name: str, rungs: list[Rung], look: Look) -> None:
    for rung in rungs:
        best = None if name == "loss" else rung.optimum(name)
        if value := rung.lowest_loss if name == "loss" else best and best.value:
            fill = "none" if best and best.edge else look.colour
            axes.plot(rung.tokens, value, look.marker, color=look.colour, markerfacecolor=fill)
    if not _law(laws, name).extent.is_line:
        tokens = np.geomspace(rungs[0].tokens / 1.15, rungs[-1].tokens * 1.15, 12)
        _curve(axes, _law(laws, name), [(rungs[0].params, one) for one in tokens], look.colour)


def _law(laws: Laws, name: str) -> LossLaw | PowerLaw:
    law = laws.loss if name == "loss" else laws.setting(name)
    assert law is not None
    return law


def _curve(
    axes: Axes,
    law: LossLaw | PowerLaw,
    places: Sequence[tuple[float, float]],
    colour: str,
) -> None:
    values = [law.at(np.log(place)) for place in places]
    axes.plot([tokens for _, tokens in places], values, color=colour, linewidth=1)


def _forecast(axes: Axes, name: str, forecast: Forecast) -> None:
    values = {"lr": forecast.lr, "batch": forecast.global_batch_size, "loss": forecast.loss}
    if not (value := values[name]):
        return
    axes.plot(forecast.tokens, value, "*", color=COLOURS[-1], markersize=11)
    if name == "loss" and forecast.loss_low and forecast.loss_high:
        axes.vlines(forecast.tokens, forecast.loss_low, forecast.loss_high, color=COLOURS[-1])


@dataclass(frozen=True)
class LadderView:
    ladder: Ladder
    setting_figures: dict[str, str]  # by the setting's name
    is_cut: bool
    laws_figure: str | None


def ladder_views(study: Study) -> Iterator[LadderView]:
    for ladder in study.ladders[:_MOST_LADDERS]:
        figures = {name: _setting_figure(ladder, axis) for axis, name in AXES.items()}
        yield LadderView(
            ladder,
            {name: svg for name, svg in figures.items() if svg},
            any(len(_swept_rungs(ladder, axis)) > _MOST_PANELS for axis in AXES),
            _laws_figure(ladder.laws, study.forecasts if ladder is study.ladders[0] else []),
        )
