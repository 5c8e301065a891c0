"""`megasweep cancel`."""

from megasweep.analysis.formats import count
from megasweep.commands.arguments import folder_parser
from megasweep.following import find_run
from megasweep.launchers.slurm.control import cancel_jobs, settle
from megasweep.sweeps.attempts import Record, Status, new_attempt, now
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.folder import State, SweepFolder
from megasweep.sweeps.records import Job
from megasweep.sweeps.states import survey
from megasweep.terminal import say


def main(arguments: list[str]) -> int:
    parser = folder_parser("cancel", "Cancel a sweep, or some of its runs. Results are kept.")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a name, or the start of an id")
    args = parser.parse_args(arguments)
    folder: SweepFolder = args.folder
    manifest = folder.read()
    found = survey(folder, manifest)
    found.require_slurm()
    chosen = [find_run(manifest.runs, given) for given in args.runs] or manifest.runs
    runs = [run for run in chosen if not found.states[run.id].status.has_ended]
    if args.runs:
        slurm_ids = list(filter(None, (found.states[run.id].slurm_job for run in runs)))
        if not all("_" in slurm_id for slurm_id in slurm_ids):
            raise UsageError("These runs share one allocation. Cancel the whole sweep, or none.")
    else:
        slurm_ids = [str(batch.job_id) for batch in reversed(found.active)]  # dependents first
    if slurm_ids:
        cancel_jobs(slurm_ids)
        settle(folder)
    running_starts = [s for s in manifest.starts if found.states[s.id].status == Status.RUNNING]
    for job in (*runs, *([] if args.runs else running_starts)):
        if not found.states[job.id].slurm_job:
            _cancel_here(folder, job, found.states[job.id])
    say(f"Cancelled {count(len(runs), 'run')}.")
    return 0


def _cancel_here(folder: SweepFolder, job: Job, state: State) -> None:
    if state.attempt:
        state.attempt.cancel_request.touch()
    else:  # the local queue sees the new attempt, and leaves the job out
        cause = "cancelled before it started"
        new_attempt(folder.home(job)).write(
            Record(status=Status.CANCELLED, cause=cause, ended_at=now())
        )
