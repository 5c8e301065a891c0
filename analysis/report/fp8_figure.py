"""What a run's FP8 casts lose in each layer, and how their amax moves from step to step."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.report.svg import drawn, looks
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.fingerprints import Cast
from megasweep.analysis.verdicts.records import Judgement, Verdict
from megasweep.analysis.verdicts.tensors.places import block_of

_MOST_RUNS = 6
_LOOKS = looks(["input", "weight", "output_gradient"])
_Seen = tuple[int, int, Cast]  # the layer, the step, and the cast


def fp8_figures(judgement: Judgement) -> dict[ComparedRun, str]:
    """Draw the runs that fail, and one run of each recipe besides."""
    subjects = [(c.subject, c.verdict == Verdict.FAIL) for c in judgement.gravest_first]
    subjects += [(reference, False) for reference in judgement.references]
    chosen: dict[object, ComparedRun] = {}
    for subject, fails in subjects:
        if subject.first.uses_fp8 and subject.first.recorded.casts:
            chosen.setdefault(subject if fails else subject.first.variant, subject.first)
    return {run: _figure(run) for run in list(chosen.values())[:_MOST_RUNS]}


def _figure(run: ComparedRun) -> str:
    by_role: dict[str, list[_Seen]] = {role: [] for role in _LOOKS}
    for step, casts in run.recorded.casts.items():
        for name, cast in casts.items():
            if (layer := block_of(name).layer) is not None:
                by_role.get(name.rpartition(".")[2], []).append((layer, step, cast))
    # An empty line that is not clipped would break the figure's layout.
    by_role = {role: seen for role, seen in by_role.items() if seen}

    def draw(figure: Figure) -> None:
        *shares, amax = figure.subplots(1, 4)
        for axes, measure in zip(shares, ("underflow", "saturation", "error"), strict=True):
            _by_layer(axes, by_role, measure)
        _amax(amax, by_role)
        for axes in figure.axes:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.legend(*shares[0].get_legend_handles_labels(), loc="outside upper left", ncols=3)

    return drawn(2.6, draw)


def _by_layer(axes: Axes, by_role: dict[str, list[_Seen]], measure: str) -> None:
    for role, seen in by_role.items():
        layers = sorted(grouped(seen, lambda one: one[0]).items())
        worst = [max(getattr(cast, measure) for *_, cast in own) for _, own in layers]
        colour, dash, marker = _LOOKS[role]
        style = {"color": colour, "linestyle": dash, "marker": marker, "markersize": 3.5}
        axes.plot(
            [n for n, _ in layers], worst, label=role.replace("_", " "), clip_on=False, **style
        )
    axes.set(title=measure, xlabel="layer", ylim=(0, max(axes.get_ylim()[1], 0.01)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _amax(axes: Axes, by_role: dict[str, list[_Seen]]) -> None:
    for role, seen in by_role.items():
        colour, dash, marker = _LOOKS[role]
        for of_a_layer in grouped(seen, lambda one: one[0]).values():
            steps = sorted(grouped(of_a_layer, lambda one: one[1]).items())
            largest = [max(cast.amax for *_, cast in own) or math.nan for _, own in steps]
            style = {"color": colour, "linestyle": dash, "marker": marker * (len(steps) == 1)}
            axes.plot([n for n, _ in steps], largest, linewidth=0.8, markersize=3.5, **style)
    axes.set(title="amax, a line for each layer", xlabel="step", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
