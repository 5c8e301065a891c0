"""Follow a sweep from another command: show its runs' states, wait for them, or cancel them."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from megasweep.analysis.formats import count
from megasweep.analysis.logs.launch import Launch
from megasweep.analysis.logs.reader import read_log, read_tail
from megasweep.launchers.slurm.blame import may_be_the_nodes
from megasweep.launchers.slurm.control import cancel_jobs, settle
from megasweep.launching.conclusion import conclude
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.naming import find_by_name
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.store.attempts import Record, Status, new_attempt, now
from megasweep.sweeps.store.folder import State, SweepFolder
from megasweep.sweeps.store.states import Survey, survey
from megasweep.terminal import say

Finish = Callable[[SweepFolder, Sequence[Run]], int]  # reports on ended runs; gives the exit code
LONGEST_PAUSE_S = 30.0


def pauses() -> Iterator[float]:
    """Yield the seconds to wait between looks at the queue, which grow since Slurm is shared."""
    pause = 1.0
    while True:
        yield pause
        pause = min(1.05 * pause, LONGEST_PAUSE_S)


def status_row(run: Run, state: State) -> dict[str, Any]:
    launch = _read_progress(run, state)
    total = run.settings.get("train.train_iters") or launch.train_iters
    loss = launch.steps.value("loss", -1) if launch.steps else math.nan
    return {
        "id": run.id,
        "name": run.name,
        "status": state.status,
        "attempts": state.attempt.number if state.attempt else 0,
        "last_iteration": launch.last_iteration,
        "train_iters": total,
        "loss": loss if math.isfinite(loss) else None,
        "seconds_left": _seconds_left(launch, total) if state.status == Status.RUNNING else None,
        "cause": state.record.cause,
        "log": state.log and str(state.log),
        "slurm_job": state.slurm_job or state.record.slurm_job,
        "hosts": state.record.hosts,
        "stand_in_kernels": run.uses_stand_in_kernels,
    }


def _read_progress(run: Run, state: State) -> Launch:
    """Read only the end of Megatron's log. Another workload's log has to be read whole."""
    with suppress(OSError):
        if log := state.log:
            return read_log(log)[-1] if run.program else read_tail(log)
    return Launch()


def _seconds_left(launch: Launch, planned: int | None) -> int | None:
    times = [ms for ms in launch.steps["step_ms"][1:] if ms > 0]
    if not times or not (total := launch.train_iters or planned):
        return None
    steps_left = max(0, total - (launch.last_iteration or 0))
    return round(steps_left * statistics.median(times) / 1000)


def summary(found: Survey, runs: Sequence[Run]) -> str:
    statuses = Counter(found.states[run.id].status for run in runs)
    return ", ".join(f"{statuses[status]} {status}" for status in Status if statuses[status])


def watch(
    folder: SweepFolder, runs: Sequence[Run], sleep: Callable[[float], None] = time.sleep
) -> Iterator[Survey]:
    """Yield the sweep's state now and then, until nothing more will happen to `runs`."""
    manifest = folder.read()
    for pause in pauses():
        launching = folder.is_locked()  # before the survey, which then sees all that was launched
        found = survey(folder, manifest)
        yield found
        unfinished = [s for run in runs if not (s := found.states[run.id]).status.has_ended]
        if found.slurm_error and unfinished and "was not found" in str(found.slurm_error):
            raise found.slurm_error
        alive = launching or found.slurm_error or any(s.slurm_job for s in unfinished)
        goes_on = unfinished and (alive or any(s.status == Status.RUNNING for s in unfinished))
        may_be_retried = (may_be_the_nodes(found.states[run.id].record) for run in runs)
        if not goes_on and not (found.is_winding_up and any(may_be_retried)):
            return
        sleep(pause)


def wait_for(
    folder: SweepFolder,
    runs: Sequence[Run],
    finish: Finish = conclude,
    sleep: Callable[[float], None] = time.sleep,
) -> int:
    """Wait for the runs, and return the exit code of `finish`. Interrupting this stops no job."""
    said = None
    for found in watch(folder, runs, sleep):
        line = str(found.slurm_error or summary(found, runs))
        if line != said:
            say(f"{time.strftime('%H:%M:%S')} {line}")
            said = line
    return finish(folder, runs)


def find_run(runs: Sequence[Run], given: str) -> Run:
    return runs[find_by_name([(run.id, run.name) for run in runs], given)]


def cancel(folder: SweepFolder, names: Sequence[str] = ()) -> None:
    """Cancel the named runs, or the whole sweep if none is named."""
    manifest = folder.read()
    found = survey(folder, manifest)
    found.require_slurm()
    chosen = [find_run(manifest.runs, given) for given in names] or manifest.runs
    runs = [run for run in chosen if not found.states[run.id].status.has_ended]
    if names:
        slurm_ids = list(filter(None, (found.states[run.id].slurm_job for run in runs)))
        if not all("_" in slurm_id for slurm_id in slurm_ids):
            raise UsageError("These runs share one allocation. Cancel the whole sweep, or none.")
    else:
        slurm_ids = [str(batch.job_id) for batch in reversed(found.active)]  # dependents first
    if slurm_ids:
        cancel_jobs(slurm_ids)
        settle(folder)
    running_starts = [s for s in manifest.starts if found.states[s.id].status == Status.RUNNING]
    for job in (*runs, *([] if names else running_starts)):
        if not found.states[job.id].slurm_job:
            _cancel_here(folder, job, found.states[job.id])
    say(f"Cancelled {count(len(runs), 'run')}.")


def _cancel_here(folder: SweepFolder, job: Job, state: State) -> None:
    if state.attempt:
        state.attempt.cancel_request.touch()
    else:  # the local queue sees the new attempt, and leaves the job out
        cause = "cancelled before it started"
        record = Record(status=Status.CANCELLED, cause=cause, ended_at=now())
        new_attempt(folder.home(job)).write(record)
