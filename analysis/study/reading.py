"""Make a study from runs and from tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megasweep.analysis.formats import count
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.study.ladders import Study
from megasweep.analysis.study.points import Series
from megasweep.analysis.study.run_points import can_be_studied, run_series, varies_training
from megasweep.analysis.study.table_points import table_points
from megasweep.sweeps.errors import UsageError

_UNKNOWN = "the parameters or the tokens cannot be counted"


def study_of(
    runs: Sequence[ComparedRun],
    tables: Sequence[Path] = (),
    targets: Sequence[tuple[float, float]] = (),
) -> Study:
    series, notes = run_series(runs), []
    if unknown := [run for run in runs if not can_be_studied(run)]:
        which = unknown[0].name + f" and {count(len(unknown) - 1, 'other run')}" * bool(unknown[1:])
        if not (series or tables):
            raise UsageError(
                f"For {which}, {_UNKNOWN}. That takes a Megatron log with its arguments. "
                "Otherwise give a CSV of params, tokens, lr, global_batch_size and loss."
            )
        notes.append(f"Left out, since {_UNKNOWN}: {which}.")
    rows = []
    for path in tables:
        points, unused = table_points(path)
        rows += points
        notes += [f"These columns of {path.name} are not used: {', '.join(unused)}."] * bool(unused)
    if rows and len(series) == 1:
        notes.append(f"The table's losses are taken to be the runs' {series[0].measure}.")
        series = [replace(series[0], points=series[0].points + rows)]
    elif rows:
        series.append(Series(points=rows, measure="loss", label="the table" * bool(series)))
    return Study(series, targets, notes)


def study_if_about_loss(runs: Sequence[ComparedRun]) -> Study | None:
    """Return a study where the runs vary the training, and not only the layout."""
    return study_of(runs) if varies_training(runs) else None
