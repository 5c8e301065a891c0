"""The runs' settings as typed columns, each under its config key, such as `train.lr`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

from megasweep.analysis.runs.columns import columns_of
from megasweep.sweeps.spec.layout import AXES, MESH_AXES, config_key
from megasweep.sweeps.spec.model import Model
from megasweep.sweeps.spec.records import Run

# A run does not record these while they are off.
_WHEN_OFF: dict[str, object] = {
    "preset": "none",
    **{f"model.{field.name}": False for field in fields(Model) if field.type is bool},
}
_AXIS_OF = {config_key(axis): axis for axis in AXES}
_LARGEST_INTEGER = 2**63


def with_setting_columns(runs: pd.DataFrame, planned: Sequence[Run | None]) -> pd.DataFrame:
    """Add a column for each key in `runs["settings"]`. `planned` has each row's run, if any."""
    settings: list[Mapping[str, Any]] = runs["settings"].tolist()
    settings = [
        {**run.swept, **own} if run and run.swept else own
        for own, run in zip(settings, planned, strict=True)
    ]
    columns = {config_key(axis): runs[axis] for axis in MESH_AXES}
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [
            own[key] if key in own else run and _unrecorded(run, key)
            for own, run in zip(settings, planned, strict=True)
        ]
        columns.setdefault(key, _column(values).set_axis(runs.index))
    added = {key: column for key, column in columns.items() if key not in runs}
    return pd.concat([runs, pd.DataFrame(added)], axis="columns")


def _unrecorded(run: Run, key: str) -> object:
    if key in _AXIS_OF:
        return getattr(run, _AXIS_OF[key])
    return None if run.program else _WHEN_OFF.get(key)


def typed_frame(
    rows: Sequence[Mapping[str, Any]], names: Iterable[str], record: type | None = None
) -> pd.DataFrame:
    """Return a table whose columns have the types of the record's fields, or else their values'."""
    declared = columns_of(record) if record else {}
    frame = pd.DataFrame(rows, columns=list(names), dtype=object)
    return frame.astype({name: declared.get(str(name)) or _dtype(frame[name]) for name in frame})


def _column(values: Sequence[Any]) -> "pd.Series[Any]":
    """Lists become tuples, which can be grouped by."""
    column = pd.Series([tuple(v) if isinstance(v, list) else v for v in values], dtype=object)
    return column.astype(_dtype(column))


def _dtype(values: Iterable[Any]) -> Any:
    known = [value for value in values if value is not None]
    kinds = set(map(type, known))
    if kinds == {int} and max(map(abs, known)) < _LARGEST_INTEGER:
        return "Int64"
    if kinds and kinds <= {int, float}:
        return "float64"
    return "boolean" if kinds == {bool} else "str" if kinds == {str} else "object"
