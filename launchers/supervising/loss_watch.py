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
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.attempts import Attempt, Status, attempts_in


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a run is stopped for its loss."""

    if_diverged: bool
    vocabulary: int | None


def stopping_for(job: Job, launcher: Launcher) -> Stopping | None:
    """Only Megatron's loss is known to be a language model's."""
    if job.program or not isinstance(job, Run):
        return None
    vocabulary = vocabulary_in(Arguments.from_argv(job.argv))
    return Stopping(if_diverged=bool(launcher.stop_diverged), vocabulary=vocabulary)


class LossWatch:
    """It judges every line in turn, so the outcome does not depend on when it gets to look."""

    def __init__(self, stopping: Stopping, attempt: Attempt) -> None:
        self._stopping, self._attempt = stopping, attempt
        self._blow_up: BlowUp | None = None
        self._iteration = 0
        self._since_finite = Steps()  # the last line with a finite loss, and those after it
        self.lost: Outcome | None = None

    def see(self, output: str) -> None:
        for row in _steps_in(output):
            iteration = int(row["iteration"])
            if self._blow_up is None:
                self._blow_up = BlowUp(self._stopping.vocabulary, int(row[TOTAL]))
                for earlier in self._steps_before(iteration):
                    self._blow_up.see(int(earlier["iteration"]), earlier.get("loss", math.nan))
            if iteration > self._iteration and self._stopping.if_diverged and not self.lost:
                self._iteration, self.lost = iteration, self._judge(row, self._blow_up)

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
        for attempt in reversed(attempts_in(self._attempt.folder.parent)):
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
