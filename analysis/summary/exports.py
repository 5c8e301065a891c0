"""The tables as CSV, Parquet, JSON or Markdown. Text stays text in each."""

import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from megasweep.analysis.formats import markdown_table, markdown_text, plain
from megasweep.analysis.notices import stand_in_notices
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.run_table import columns_for
from megasweep.analysis.summary.tables import SUMMARY_TABLES, TABLES, run_rows
from megasweep.sweeps.files import printable, write_atomically

_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def export(findings: Findings, path: Path, table: str | None) -> None:
    """Write the named table. Without a name, CSV and Parquet hold `runs` and the others all."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        content: str | bytes = csv_text(_table(findings, table or "runs"))
    elif suffix == ".parquet":
        content = _typed(_table(findings, table or "runs"), printable).to_parquet(index=False)
    else:
        write = _json if suffix == ".json" else _markdown
        content = write(findings, [table] if table else SUMMARY_TABLES)
    write_atomically(path, content)


def csv_text(frame: pd.DataFrame) -> str:
    return _typed(frame, _cell).to_csv(index=False)


def _table(findings: Findings, name: str) -> pd.DataFrame:
    """Return a table with its stand-in rows marked, since it may be read without the others."""
    frame = TABLES[name](findings)
    stood_in = [run.run_id for run in findings.runs if run.stand_in_kernels]
    if stood_in and "run_id" in frame and "stand_in_kernels" not in frame:
        return frame.assign(stand_in_kernels=frame["run_id"].isin(stood_in))
    return frame


def _cell(text: str) -> str:
    return f"'{printable(text)}" if _STARTS_A_FORMULA.match(text) else printable(text)


def _typed(frame: pd.DataFrame, clean: Callable[[str], str]) -> pd.DataFrame:
    """Give each column one type. Anything but numbers or booleans becomes text."""
    columns = {}
    for name, column in frame.items():
        kinds = set(map(type, column.dropna())) if column.dtype == object else None
        if kinds in ({bool}, {int}) and all(abs(value) < 2**63 for value in column.dropna()):
            column = column.astype("boolean" if kinds == {bool} else "Int64")
        elif kinds is not None and kinds <= {int, float}:
            column = column.astype("float64")
        elif name != "run_id" and (kinds or column.dtype == "str"):
            texts = [None if value is None else clean(plain(value)) for value in _values(column)]
            column = pd.Series(texts, dtype="string")
        columns[name] = column
    return pd.DataFrame(columns)


def _values(column: "pd.Series[Any]") -> list[Any]:
    """Return the values, with None for what is unknown or infinite, which JSON cannot hold."""
    return [
        None if v is pd.NA or (isinstance(v, float) and not math.isfinite(v)) else v
        for v in column.tolist()
    ]


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    rows = zip(*(_values(column) for _, column in frame.items()), strict=True)
    return [dict(zip(frame.columns, row, strict=True)) for row in rows]


def _json(findings: Findings, tables: Sequence[str]) -> str:
    return json.dumps({name: _records(_table(findings, name)) for name in tables}, indent=1) + "\n"


def _markdown(findings: Findings, tables: Sequence[str]) -> str:
    # Programs read a single table line by line, so it gets only the notice about stand-in kernels.
    stood_in = stand_in_notices(run.stand_in_kernels for run in findings.runs)
    notices = findings.notices(findings.runs) if len(tables) > 1 else stood_in
    sections = [f"{markdown_text(text)}\n" for text in notices]
    for name in tables:
        titles, rows = _readable(findings, name)
        if rows or len(tables) == 1:
            sections.append(f"## {name}\n\n{markdown_table(titles, rows)}")
    return "\n".join(sections)


def _readable(findings: Findings, table: str) -> tuple[list[str], list[list[str]]]:
    if table == "runs":
        is_long = any(run.has_full_job for run in findings.runs)
        columns = columns_for(rows := run_rows(findings), with_full_job=is_long)
        return [c.title for c in columns], [[c.text(row) for c in columns] for row in rows]
    frame = TABLES[table](findings)
    return list(frame.columns), [
        [f"{value:.7g}" if isinstance(value, float) else plain(value) for value in row.values()]
        for row in _records(frame)
    ]
