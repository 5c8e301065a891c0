"""What a search has spent, and why it stops."""

import math
import time
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from megasweep.analysis.formats import count
from megasweep.sweeps.spec.records import Job
from megasweep.sweeps.spec.settings import Tune
from megasweep.sweeps.store.attempts import Attempt, Status, attempts_in
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.tuning.trials import Trials

HOUR = 3600
ASSUMED_STARTUP_S = {"cuda": 60, "cpu": 10}  # until a run has shown it
_MOST_FOR_REPEATS = 1 / 3  # the largest share of the budget that is kept back for repeats


class Stop(StrEnum):
    SETTLED = "settled"
    EXHAUSTED = "exhausted"
    NOTHING_FITS = "nothing_fits"
    MAX_RUNS = "max_runs"
    MAX_GPU_HOURS = "max_gpu_hours"
    SETUP_ERROR = "setup_error"
    CANCELLED = "cancelled"


def seconds_of(attempt: Attempt) -> float:
    """Return an attempt's duration. If its supervisor was killed, count until its last output."""
    record = attempt.read()
    if record.started_at is None:
        return 0
    start = datetime.fromisoformat(record.started_at).timestamp()
    if record.ended_at:
        return datetime.fromisoformat(record.ended_at).timestamp() - start
    return max(attempt.log.stat().st_mtime - start, 0) if attempt.log.exists() else 0


def in_words(limits: Tune) -> str:
    parts = [count(limits.max_runs, "run")] if limits.max_runs else []
    parts += [f"{limits.max_gpu_hours:g} GPU-hours"] if limits.max_gpu_hours else []
    return " and ".join(parts) or "unlimited"


@dataclass(frozen=True)
class Budget:
    """The runs and GPU-hours that a search has used and has left."""

    limits: Tune
    folder: SweepFolder
    trials: Trials

    @property
    def runs(self) -> int:
        return len(self.trials.manifest.runs)

    @property
    def runs_left(self) -> float:
        return (self.limits.max_runs or math.inf) - self.runs

    @cached_property
    def hours(self) -> float:
        manifest = self.trials.manifest
        return sum(map(self.hours_of, (*manifest.starts, *manifest.runs)))

    @property
    def hours_left(self) -> float:
        return (self.limits.max_gpu_hours or math.inf) - self.hours

    def kept_for(self, repeats: int, hours_each: float) -> tuple[int, float]:
        """Return the runs and GPU-hours to keep back still, for so many repeats in all."""
        done = [trial.run for trial in self.trials if trial.key.repeat]
        runs = min(repeats, math.floor(_MOST_FOR_REPEATS * (self.limits.max_runs or 0)))
        hours = min(repeats * hours_each, _MOST_FOR_REPEATS * (self.limits.max_gpu_hours or 0))
        return max(runs - len(done), 0), max(hours - sum(map(self.hours_of, done)), 0)

    def hours_of(self, job: Job) -> float:
        attempts = attempts_in(self.folder.home(job))
        seconds = [seconds_of(attempt) for attempt in attempts]
        state = self.trials.found.states[job.id]
        if state.status == Status.RUNNING and state.slurm_job and state.record.started_at:
            seconds[-1] = time.time() - datetime.fromisoformat(state.record.started_at).timestamp()
        return job.gpus * sum(seconds) / HOUR
