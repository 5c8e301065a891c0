"""Logged iterations, as a column of floats for each field. NaN stands for a missing value."""

import math
from array import array
from collections.abc import Mapping

Row = dict[str, float]

_MOST_FIELDS = 200  # garbled lines must not make a column each


def _unknown(length: int) -> "array[float]":
    return array("d", [math.nan]) * length


class Steps:
    def __init__(self, columns: "Mapping[str, array[float]] | None" = None) -> None:
        self.columns = dict(columns or {"iteration": array("d")})

    def __len__(self) -> int:
        return len(self.columns["iteration"])

    def __getitem__(self, name: str) -> "array[float]":
        return self.columns[name] if name in self.columns else _unknown(len(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self.as_bytes() == other.as_bytes()

    def __repr__(self) -> str:
        return f"Steps({self.columns})"

    def as_bytes(self) -> dict[str, bytes]:
        return {name: column.tobytes() for name, column in self.columns.items()}

    def row(self, index: int) -> Row:
        return {name: column[index] for name, column in self.columns.items()}

    def value(self, name: str, index: int) -> float:
        return self.columns[name][index] if name in self.columns else math.nan

    def append(self, row: Row) -> None:
        self._make_room(row)
        for name, column in self.columns.items():
            column.append(row.get(name, math.nan))

    def update(self, index: int, row: Row) -> None:
        self._make_room(row)
        for name in row.keys() & self.columns.keys():
            self.columns[name][index] = row[name]

    def extend(self, other: "Steps", start: int = 0, stop: int | None = None) -> None:
        self._make_room(other.columns)
        added = (len(other) if stop is None else stop) - start
        for name, column in self.columns.items():
            known = other.columns.get(name)
            column.extend(_unknown(added) if known is None else known[start : start + added])

    def part(self, start: int, stop: int | None = None) -> "Steps":
        return Steps({name: column[start:stop] for name, column in self.columns.items()})

    def drop_empty_fields(self) -> None:
        self.columns = {
            name: column
            for name, column in self.columns.items()
            if name == "iteration" or not all(map(math.isnan, column))
        }

    def _make_room(self, names: Mapping[str, object]) -> None:
        if not names.keys() <= self.columns.keys():
            for name in names:
                if name not in self.columns and len(self.columns) < _MOST_FIELDS:
                    self.columns[name] = _unknown(len(self))
