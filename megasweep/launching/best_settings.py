"""A study as the terminal shows it, after `run` and in `study`."""

from collections.abc import Iterable

from megasweep.analysis.study import wording
from megasweep.analysis.study.ladders import Study
from megasweep.terminal import print_table, say

_MOST_ROWS = 40


def print_study(study: Study, *, with_refusals: bool = False) -> None:
    """`with_refusals` says why there is no law, even where none at all could be fitted."""
    for ladder in study.ladders:
        _paragraph([f"With {ladder.series.label}:"] * bool(ladder.series.label))
        if ladder.has_rivals or len(ladder.rungs) <= _MOST_ROWS:
            columns = wording.best_columns(ladder)
            say("")
            print_table(list(columns), zip(*columns.values(), strict=True))
        _paragraph([*wording.warnings(ladder), *wording.remarks(ladder)])
        if (lines := list(wording.law_lines(ladder.laws))) or with_refusals:
            _paragraph([*lines, *wording.law_remarks(ladder.laws)])
    for forecast in study.forecasts:
        remarks = wording.forecast_remarks(forecast, study.ladders[0].laws)
        _paragraph([wording.forecast_sentence(forecast), *remarks])
    _paragraph(wording.study_remarks(study))


def _paragraph(lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        say(f"\n{text}")
