"""The runs' settings as typed columns, each under its config key, such as `train.lr`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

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
    columns = {config_key(axis): runs[axis] for axis in MESH_AXES}
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [
            own[key] if key in own else run and _unrecorded(run, key)
            for own, run in zip(settings, planned, strict=True)
        ]
        columns.setdefault(key, typed(values).set_axis(runs.index))
    added = {key: column for key, column in columns.items() if key not in runs}
    return pd.concat([runs, pd.DataFrame(added)], axis="columns")


def _unrecorded(run: Run, key: str) -> object:
    if key in _AXIS_OF:
        return getattr(run, _AXIS_OF[key])
    return None if run.program else _WHEN_OFF.get(key)


def typed(values: Sequence[Any]) -> "pd.Series[Any]":
    """Return a column of the values' own type. Lists become tuples, which can be grouped by."""
    kinds = {type(value) for value in values if value is not None}
    dtype = "object"
    if kinds == {bool}:
        dtype = "boolean"
    elif kinds == {str}:
        dtype = "str"
    elif kinds == {int} and all(abs(value or 0) < _LARGEST_INTEGER for value in values):
        dtype = "Int64"
    elif kinds and kinds <= {int, float}:
        dtype = "float64"
    elif list in kinds:
        values = [tuple(value) if isinstance(value, list) else value for value in values]
    return pd.Series(values, dtype=object).astype(pd.api.types.pandas_dtype(dtype))
