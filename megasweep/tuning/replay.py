"""Run the search against a table, where a row's result is revealed only once it is launched."""

from collections.abc import Sequence
from dataclasses import dataclass

from megasweep.analysis.formats import number
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.measured.gpus import Gpus
from megasweep.sweeps.measured.samples import Predictors, Row, rows_of
from megasweep.sweeps.measured.table import read_table
from megasweep.terminal import print_json, print_table, say
from megasweep.tuning.search import Search, candidate_of
from megasweep.tuning.speed_belief import Doubts


@dataclass(frozen=True, kw_only=True)
class Replayed:
    group: str
    rows: list[int]
    tried: list[int]
    chosen: int | None  # None where nothing that was tried ran


def replay(rows: Sequence[Row], doubts: Doubts | None = None) -> list[Replayed]:
    """Rows without a group are alternatives where their job and GPUs are the same."""
    groups: dict[object, list[int]] = {}
    for index, row in enumerate(rows):
        job = row.sample and (row.sample.training.job, row.sample.gpu, row.sample.layout.gpus)
        if key := row.measured.group or job:
            groups.setdefault(key, []).append(index)
    return [
        _replayed(key if isinstance(key, str) else f"like row {own[0]}", own, rows, doubts)
        for key, own in groups.items()
    ]


def _replayed(group: str, own: list[int], rows: Sequence[Row], doubts: Doubts | None) -> Replayed:
    samples = {index: sample for index in own if (sample := rows[index].sample)}
    if not samples:
        return Replayed(group=group, rows=own, tried=[], chosen=None)
    predictors, numbers, tried = Predictors(), list(samples), []
    search = Search(
        [
            candidate_of(predictors.of(s.training, s.gpu), s.layout, (str(s.training.fp8_recipe),))
            for s in samples.values()
        ],
        doubts,
    )
    while proposed := search.propose():
        (index,) = proposed
        tried.append(numbers[index])
        measured = rows[numbers[index]].measured
        if measured.seconds:
            search.timed(index, measured.seconds)
        elif measured.status == "oom":
            search.out_of_memory(index)
        else:
            search.failed(index)
    chosen = None if search.best is None else numbers[search.best]
    return Replayed(group=group, rows=own, tried=tried, chosen=chosen)


def main(table: str, overrides: list[str], config_dir: str | None, as_json: bool) -> int:
    rows = rows_of(read_table(user_path(table)), Gpus(overrides, config_dir))
    if not any(row.measured.seconds or row.measured.status for row in rows):
        raise UsageError(f"{table} has nothing to replay. Its rows need a status or a step_time_s.")
    groups = replay(rows)
    if as_json:
        print_json(
            {"groups": [{"group": g.group, "tried": g.tried, "chosen": g.chosen} for g in groups]}
        )
        return 0
    titles = ["group", ">rows", ">tried", ">chosen row", ">its step (s)", ">above the best"]
    print_table(titles, (_cells(group, rows) for group in groups))
    say(f"\n{sum(len(group.tried) for group in groups):,} launches in place of {len(rows):,}.")
    return 0


def _cells(group: Replayed, rows: Sequence[Row]) -> list[object]:
    best = min(filter(None, (rows[index].measured.seconds for index in group.rows)), default=None)
    seconds = None if group.chosen is None else rows[group.chosen].measured.seconds
    above = seconds / best - 1 if seconds and best else None
    figures = [number(seconds, ".3f"), number(above, ".1%")]
    return [group.group, len(group.rows), len(group.tried), group.chosen, *figures]
