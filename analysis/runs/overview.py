"""How a plan and results show themselves at Python's prompt and in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd

from megasweep.analysis.formats import plain
from megasweep.sweeps.files import printable

_MOST_ROWS, _MOST_SETTINGS, _WIDEST_CELL = 60, 8, 80


@dataclass(frozen=True)
class Overview:
    """A few columns of the runs: their names, the settings that vary, and the known figures."""

    title: str
    runs: pd.DataFrame
    figures: Sequence[str]
    notes: Sequence[str]

    def _table(self) -> pd.DataFrame:
        runs = self.runs
        settings = (key for key in runs if "." in str(key) and not str(key).startswith("parallel."))
        varying = [key for key in settings if runs[key].astype(str).nunique(dropna=False) > 1]
        known = [key for key in self.figures if key in runs and runs[key].notna().any()]
        shown = runs[["name", *varying[:_MOST_SETTINGS], *known]].head(_MOST_ROWS)
        return shown.astype(object).map(_cell)

    def _notes(self) -> list[str]:
        more = len(self.runs) - _MOST_ROWS
        return [f"{more:,} more rows are in .runs."] * (more > 0) + list(self.notes)

    def text(self) -> str:
        return printable("\n".join([self.title, self._table().to_string(), *self._notes()]))

    def html(self) -> str:
        title, *notes = (f"<p>{escape(text)}</p>" for text in (self.title, *self._notes()))
        with pd.option_context("display.max_colwidth", None):
            table = self._table().to_html(escape=True)
        # The classes keep a notebook from reading the text between two dollar signs as TeX.
        body = printable("".join([title, table, *notes]))
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _cell(value: object) -> str:
    if value is pd.NA:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) and value == value else plain(value)
    return text if len(text) <= _WIDEST_CELL else f"{text[:_WIDEST_CELL]}..."
