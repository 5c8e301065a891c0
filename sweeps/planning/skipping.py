"""Leave out of a launch the runs that will not fit in memory, and those that were stopped."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from megasweep.sweeps.files import write_atomically
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.attempts import Status, did_not_fit
from megasweep.sweeps.store.folder import Manifest, State, SweepFolder
from megasweep.sweeps.store.states import Survey, missing_jobs

SWITCH = "skip_oversized=false"


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What a launch does with the runs that have neither completed nor been queued."""

    jobs: list[Job]  # to launch, with starts before runs
    skipped: list[Run]
    confirmed: list[Run]  # ran out of memory as predicted, and keep that result
    stopped: list[Run]  # for their loss, and would be stopped again


def final_stops(launcher: Launcher) -> list[Status]:
    """Return the statuses of the stopped runs that this launcher does not launch again."""
    is_on = {Status.DIVERGED: launcher.stop_diverged, Status.PRUNED: launcher.prune is True}
    return [status for status in is_on if is_on[status]]


def select(
    folder: SweepFolder,
    manifest: Manifest,
    found: Survey,
    *,
    skip: bool,
    final: Collection[Status] = (),
) -> Selection:
    states = found.states
    stopped = {run.id: run for run in manifest.runs if states[run.id].status in final}
    left_out = {r.id: r for r in manifest.runs if skip and _will_not_fit(r, states[r.id])}
    unwanted = left_out.keys() | stopped.keys()
    wanted = replace(manifest, runs=[run for run in manifest.runs if run.id not in unwanted])
    return Selection(
        jobs=missing_jobs(folder, wanted, found),
        skipped=[run for run in left_out.values() if not _overflowed(states[run.id])],
        confirmed=[run for run in left_out.values() if _overflowed(states[run.id])],
        stopped=list(stopped.values()),
    )


def _will_not_fit(run: Run, state: State) -> bool:
    """Whether the run is predicted not to fit, and has not disproved that by taking steps."""
    if run.pred_fits != "no" or state.slurm_job or state.status == Status.COMPLETED:
        return False
    return _overflowed(state) or not state.record.last_iteration


def _overflowed(state: State) -> bool:
    return did_not_fit(state.status, state.record.cause)


def record_skips(folder: SweepFolder, selection: Selection) -> None:
    """Write a notice for each skipped run, and remove it from those that are launched after all."""
    for run in selection.skipped:
        folder.home(run).mkdir(parents=True, exist_ok=True)
        write_atomically(folder.skip_notice(run), f"{shortfall(run)}; {SWITCH} runs it anyway\n")
    for job in selection.jobs:
        folder.skip_notice(job).unlink(missing_ok=True)


def shortfall(run: Run) -> str:
    return (
        f"predicted to need {run.pred_peak_mem_gb:.4g} GiB on a rank, where "
        f"{run.usable_memory_gb:.4g} GiB can be allocated"
    )
