"""Follow a run's loss as it is logged, and tell its supervisor when the run is lost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.divergence import BlowUp, stays_not_finite, vocabulary_in
from megasweep.analysis.logs.launch import Row, Steps
from megasweep.analysis.logs.log import TOTAL
from megasweep.analysis.logs.outcomes import Outcome
from megasweep.analysis.logs.reader import read_log
from megasweep.analysis.logs.step_lines import HEAD, parse_step
from megasweep.launchers.supervising import pruning
from megasweep.sweeps.files import write_atomically, write_json
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.attempts import Attempt, Status, attempts_in

_PUBLICATIONS = 16  # in a run


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a run is stopped for its loss."""

    if_diverged: bool
    vocabulary: int | None
    entrant: pruning.Entrant | None = None
    rungs: tuple[int, ...] = ()  # the steps at which it is pruned if it is behind


def stopping_for(job: Job, launcher: Launcher) -> Stopping | None:
    """Only Megatron's loss is known to be a language model's."""
    if job.program or not isinstance(job, Run):
        return None
    return Stopping(
        if_diverged=bool(launcher.stop_diverged),
        vocabulary=vocabulary_in(Arguments.from_argv(job.argv)),
        entrant=pruning.Entrant.of(job),
        rungs=pruning.rungs_of(job) if launcher.prune is True else (),
    )


class LossWatch:
    """It judges every line in turn, so the outcome does not depend on when it gets to look.

    At a rung the ranks wait for its answer, which `ranks/pruning.py` reads.
    """

    def __init__(self, stopping: Stopping, attempt: Attempt) -> None:
        self._stopping, self._attempt, self._home = stopping, attempt, attempt.folder.parent
        self._blow_up: BlowUp | None = None
        self._iteration = self._published = 0
        self._since_finite = Steps()  # the last line with a finite loss, and those after it
        self._points: list[tuple[float, float]] = []
        self.lost: Outcome | None = None
        if stopping.rungs:
            write_json(attempt.folder / "rungs.json", {"steps": stopping.rungs})

    def see(self, output: str) -> None:
        for row in _steps_in(output):
            iteration = int(row["iteration"])
            if self._blow_up is None:
                self._blow_up = BlowUp(self._stopping.vocabulary, int(row[TOTAL]))
                for earlier in self._steps_before(iteration):
                    self._blow_up.see(int(earlier["iteration"]), earlier.get("loss", math.nan))
                    self._note(earlier)
            if iteration <= self._iteration or self.lost:
                continue
            self._iteration = iteration
            if self._stopping.if_diverged and (lost := self._judge(row, self._blow_up)):
                self.lost = lost
                pruning.withdraw(self._home)
            else:
                self._note(row)
                self._compete(row)
        # Its head is enough, since the ranks are waiting even if the line was cut short.
        heads = HEAD.findall(output) if self._stopping.rungs and not self.lost else ()
        for iteration in {int(step) for step, _ in heads}.intersection(self._stopping.rungs):
            write_atomically(self._attempt.folder / f"rung-{iteration}", self._behind() or "")

    def _note(self, row: Row) -> None:
        point = row.get("consumed_samples", math.nan), row.get("loss", math.nan)
        if math.isfinite(sum(point)):
            self._points.append(point)

    def _compete(self, row: Row) -> None:
        """Every run shows its curve, since a later launch into the folder may prune."""
        due = int(_PUBLICATIONS * row["iteration"] / max(row[TOTAL], 1))
        if due > self._published and self._stopping.entrant and self._points:
            self._published = due
            pruning.publish(self._home, self._stopping.entrant, self._points)

    def _behind(self) -> str | None:
        is_blowing_up = self._blow_up and self._blow_up.is_far_above  # it will end as diverged
        if is_blowing_up or not (self._stopping.entrant and self._points):
            return None
        return pruning.how_far_behind(self._home, self._stopping.entrant, self._points)

    def _judge(self, row: Row, blow_up: BlowUp) -> Outcome | None:
        if math.isfinite(loss := row.get("loss", math.nan)):
            self._since_finite = Steps()
        self._since_finite.append(row)
        if cause := blow_up.see(int(row["iteration"]), loss):
            return Outcome(Status.DIVERGED, cause)
        cause = stays_not_finite(self._since_finite)
        return Outcome(Status.NAN, cause) if cause else None

    def _steps_before(self, iteration: int) -> list[Row]:
        """Return the steps of earlier attempts that a resumed one goes on from."""
        rows: list[Row] = []
        for attempt in reversed(attempts_in(self._home)):
            if iteration > 1 and attempt != self._attempt and attempt.log.exists():
                steps = read_log(attempt.log)[-1].steps
                kept = [steps.row(n) for n, at in enumerate(steps["iteration"]) if at < iteration]
                rows = kept + rows
                iteration = int(rows[0]["iteration"]) if rows else iteration
        return rows


def _steps_in(output: str) -> Iterator[Row]:
    """Yield the step lines that are whole. Another rank's text may have cut one short."""
    for line in output.splitlines():
        row = parse_step(line[head.start() :]) if (head := HEAD.search(line)) else None
        if row and "skipped_iterations" in row:
            yield row
