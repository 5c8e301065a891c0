"""Read a study's points from a CSV file."""

import math
from pathlib import Path

from megasweep.analysis.study.points import DIVERGED, FINISHED, Point
from megasweep.analysis.study.rungs import by_size_and_budget
from megasweep.sweeps.errors import UsageError, either
from megasweep.sweeps.measured.table import Cells, number, read_table
from megasweep.sweeps.spec.fields import SUFFIXES

_TITLES = {
    "params": ("params", "parameters"),
    "tokens": ("tokens",),
    "loss": ("loss", "val_loss", "final_loss"),
    "lr": ("lr", "learning_rate", "train.lr"),
    "batch": ("global_batch_size", "batch_size", "train.global_batch_size"),
    "seed": ("seed", "train.seed"),
}
_NEEDED = ("params", "tokens", "loss")
_MOST_ROWS, _MOST_RUNGS = 100_000, 10_000
_ROUNDING = 0.02  # a budget is a whole number of batches, and spreadsheets show three digits
_NOT_FINITE = ("nan", "inf", "infinity", "diverged", "#num!", "#div/0!", "#value!", "#name?")
_LARGEST = 1e30
_HINT = "params, tokens, lr, global_batch_size and loss. docs/loss.md describes them"


def table_points(path: Path) -> tuple[list[Point], list[str]]:
    """Return the rows as points, and the titles of the columns that were not used."""
    table = read_table(path, {t for own in _TITLES.values() for t in own}, _HINT)
    titles = {
        field: title
        for field, own in _TITLES.items()
        if (title := next((t for t in own if t in table.titles), None))
    }
    if missing := [field for field in _NEEDED if field not in titles]:
        raise UsageError(f"{path} has no column called {either(missing)}. It needs {_HINT}.")
    if not 0 < len(table.rows) <= _MOST_ROWS:
        raise UsageError(f"{path} has {len(table.rows):,} rows. Give it 1 to {_MOST_ROWS:,}.")
    rows = [Cells(record, table.has_decimal_commas) for record in table.records()]
    titles = {f: t for f, t in titles.items() if f in _NEEDED or any(r.text(t) for r in rows)}
    points = []
    for place, row in enumerate(rows, 1):
        try:
            points.append(_point(row, titles, f"row {place} of {path.name}"))
        except ValueError as error:
            raise UsageError(f"Row {place} of {path}, below the titles: {error}.") from None
    if (rungs := len(by_size_and_budget(points))) > _MOST_RUNGS:
        raise UsageError(
            f"{path} has {rungs:,} pairs of size and budget, which is over {_MOST_RUNGS:,}. "
            "Keep each run's final loss, and not its whole curve."
        )
    return points, [title for title in table.titles if title and title not in titles.values()]


def _point(row: Cells, titles: dict[str, str], name: str) -> Point:
    lr, batch = (_positive(row, titles[f]) if f in titles else None for f in ("lr", "batch"))
    if row.record[titles["loss"]].lower().lstrip("+-") in _NOT_FINITE:
        loss, outcome = None, DIVERGED
    elif row.text(titles["loss"]) is None:
        loss, outcome = None, "no loss"
    else:
        loss, outcome = _positive(row, titles["loss"], most=math.inf), FINISHED
    # Without these columns, rows of one size may differ in anything, and are not taken for seeds.
    are_seeds = "seed" in titles or bool(lr and batch)
    return Point(
        name=name,
        params=_positive(row, titles["params"], is_size=True),
        tokens=_positive(row, titles["tokens"], is_size=True),
        lr=lr,
        batch=batch,
        loss=loss,
        outcome=outcome,
        others={} if are_seeds else {"": name},
        token_slack=_ROUNDING if lr or batch else 0,
    )


def _positive(row: Cells, title: str, most: float = _LARGEST, *, is_size: bool = False) -> float:
    """A size may be written as people say it: 125M or 2.5B."""
    cell = row.record[title]
    factor = SUFFIXES.get(cell[-1:].upper(), 1) if is_size else 1
    try:
        value = factor * number(cell[:-1].strip() if factor > 1 else cell, row.has_decimal_commas)
    except ValueError:
        value = math.nan
    if not 1 / _LARGEST < value < most:
        raise ValueError(f"{title} is {cell[:40]!r}. Write a positive number, such as 2.5e8")
    return value
