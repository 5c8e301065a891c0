"""The one way to launch a plan, which `run`, rehearsals, `tune` and `selftest` all take.

`checked` makes every check and writes nothing, `locked` takes the sweep folder, and
`launch_missing` records the runs and starts them. `launch` does the three in turn, and a search
repeats the last.
"""

import math
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from megasweep.analysis.formats import count
from megasweep.launchers.command.containers import make_output_folders
from megasweep.launchers.command.frozen_code import freeze_code
from megasweep.launchers.command.snapshots import Snapshots
from megasweep.launchers.command.tracking import destinations
from megasweep.launchers.slurm.control import cancel_stranded
from megasweep.launchers.validation.validator import Validator
from megasweep.launching.backends import Backend, LocalBackend, SlurmBackend
from megasweep.launching.conclusion import conclude
from megasweep.launching.following import Finish, wait_for
from megasweep.launching.validating import validated_for_launch
from megasweep.ranks.snapshot.guard import some_of
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.planning.skipping import SWITCH, Selection, final_stops, record_skips, select
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.versions import require_installed
from megasweep.sweeps.store.attempts import Status
from megasweep.sweeps.store.folder import Manifest, SweepFolder
from megasweep.sweeps.store.saved_launcher import save_launcher
from megasweep.sweeps.store.states import Survey, survey
from megasweep.terminal import say


def launch(plan: Plan, finish: Finish = conclude) -> int:
    """Launch what the plan's folder lacks. Once all has ended, `finish` gives the exit code."""
    folder = SweepFolder(plan.out)
    with checked(plan) as backend:
        plan = backend.plan
        if isinstance(backend, SlurmBackend) and plan.launcher.dry_run:
            found, selection = _what_is_missing(plan, plan.manifest)
            _announce(plan, found, selection)
            attached = backend.validator.snapshots.attached
            backend.show_scripts([attached(job, folder.root) for job in selection.jobs], found)
            return 0
        with locked(backend) as lock:
            runs, is_queued = launch_missing(plan, backend, lock, announce=True)
            if not is_queued:
                return finish(folder, runs)
    if plan.launcher.wait:
        return wait_for(folder, runs, finish)
    say(f"Follow it with: megasweep wait {shlex.quote(str(folder.root))}")
    return 0


def require_launchable(plan: Plan) -> None:
    """Refuse a plan that has no runs, or that is for a Megatron release which is not here."""
    plan.require_runs()
    require_installed(plan.runs)


@contextmanager
def checked(plan: Plan, *, is_search: bool = False) -> Iterator[Backend]:
    """Yield a backend whose `plan` has passed every check. A refused plan leaves no folder."""
    require_launchable(plan)
    on_slurm = plan.launcher.name == "slurm"
    with Validator(plan, say) as validator:
        validator.snapshots.take([*plan.starts, *plan.runs])
        if is_search:  # it validates each layout as it comes to it, and may launch any of them
            jobs = [*plan.starts, *plan.runs]
        else:
            plan = validated_for_launch(plan, validator)
            plan.require_runs()
            if on_slurm or all(run.device != "cpu" for run in plan.runs):
                validator.servers.close()  # only jobs on this CPU can fork from its imports
            jobs = _what_is_missing(plan, plan.manifest)[1].jobs
        backend = (SlurmBackend if on_slurm else LocalBackend)(plan, validator, is_search)
        backend.check(jobs)
        yield backend


@contextmanager
def locked(backend: Backend) -> Iterator[int]:
    """Create the sweep folder, and yield the lock that keeps other commands from launching."""
    folder = SweepFolder(backend.plan.out)
    waiting = f"Waiting for another megasweep command in {folder.root}"
    with folder.locked(lambda: say(waiting)) as lock:
        try:
            yield lock
        except KeyboardInterrupt:
            say(backend.when_interrupted)
            raise


def launch_missing(
    plan: Plan, backend: Backend, lock: int, hours_left: float = math.inf, *, announce: bool = False
) -> tuple[list[Run], bool]:
    """Add the plan to its folder, and launch the runs that have neither completed nor been queued.

    Returns the plan's runs under their names in the folder, and whether Slurm now has any of them.
    """
    folder, on_slurm = SweepFolder(plan.out), plan.launcher.name == "slurm"
    manifest = folder.add(plan.manifest)
    found, selection = _what_is_missing(plan, manifest)
    if on_slurm and cancel_stranded(folder, manifest, found):
        found, selection = _what_is_missing(plan, manifest)
    was_queued = any(state.slurm_job for state in found.states.values())
    if was_queued and not on_slurm:
        raise UsageError("Slurm has some of these runs. Use `megasweep wait` or `cancel` first.")
    snapshots = backend.validator.snapshots
    if announce:
        _announce(plan, found, selection)
        _warn_of_other_code(plan, found, snapshots)
    snapshots.warn_of_watched(selection.jobs, say)
    record_skips(folder, selection)
    if selection.jobs or was_queued:
        freeze_code(folder)
    if selection.jobs:
        snapshots.save(selection.jobs, folder.root)
        save_launcher(folder, plan.launcher)
    make_output_folders(map(folder.as_launched, selection.jobs), plan.launcher, [folder.root])
    jobs = [snapshots.attached(job, folder.root) for job in selection.jobs]
    backend.launch(jobs, found, hours_left, lock)
    return manifest.runs, on_slurm and (was_queued or bool(selection.jobs))


def _what_is_missing(plan: Plan, manifest: Manifest) -> tuple[Survey, Selection]:
    folder = SweepFolder(plan.out)
    found = survey(folder, manifest)
    if plan.launcher.name == "slurm":
        found.require_slurm()
    final = final_stops(plan.launcher)
    return found, select(folder, manifest, found, skip=plan.skip_oversized, final=final)


def _warn_of_other_code(plan: Plan, found: Survey, snapshots: Snapshots) -> None:
    states = (found.states[run.id] for run in plan.runs)
    if changed := snapshots.changed_since(s for s in states if s.status == Status.COMPLETED):
        say(
            f"Warning: completed runs had another version of {some_of(changed)}, which a run's id "
            "does not cover. If that changes their results, use a new out=."
        )


def _announce(plan: Plan, found: Survey, selection: Selection) -> None:
    hardware = ", ".join(dict.fromkeys(run.hardware for run in plan.runs))
    say(f"{count(len(plan.runs), 'run')} on {hardware}, in {plan.out}")
    if plan.rejected:
        say(f"{count(len(plan.rejected), 'point')} rejected; the report says why.")
    for warning in plan.warnings:
        say(warning)
    if plan.secrets:
        say(f"Taken for secrets, so neither recorded nor swept: {', '.join(plan.secrets)}")
    if queued := sum(found.states[run.id].slurm_job is not None for run in plan.runs):
        say(f"{queued} already in Slurm's queue.")
    if (skipped := len(selection.skipped)) == len(plan.runs):
        say(
            "Every run is predicted not to fit in memory, so nothing is launched. Try more GPUs, a "
            f"smaller micro-batch or recomputation, or run them anyway with {SWITCH}."
        )
    elif skipped:
        say(f"{skipped} skipped, as predicted not to fit; {SWITCH} runs them.")
    if confirmed := len(selection.confirmed):
        say(f"{confirmed} ran out of memory as predicted, and will run again only with {SWITCH}.")
    stops = Counter(found.states[run.id].status for run in selection.stopped)
    if diverged := stops[Status.DIVERGED]:
        say(f"{diverged} diverged, and will run again only with launcher.stop_diverged=false.")
    if pruned := stops[Status.PRUNED]:
        say(f"{pruned} pruned; launcher.prune=false continues them from their checkpoints.")
    to_run = sum(isinstance(job, Run) for job in selection.jobs)
    if done := len(plan.runs) - to_run - queued - skipped - confirmed - stops.total():
        rest = f"running the other {to_run}" if to_run else "nothing is left to launch"
        say(f"{done} already completed and will not run again; {rest}.")
    _announce_trackers(plan, found, selection)


def _announce_trackers(plan: Plan, found: Survey, selection: Selection) -> None:
    folder = SweepFolder(plan.out)
    if tracked := next((job for job in selection.jobs if job.tracking), None):
        for line in destinations(folder.as_launched(tracked), plan.out):
            say(line)
    missing = Counter(
        name
        for run in plan.runs
        if run.tracking and found.states[run.id].status == Status.COMPLETED
        for name in sorted(set(run.tracking["names"]) - folder.trackers_of(run).keys())
    )
    for name, number in missing.items():
        say(
            f"{count(number, 'run')} completed without {name}, and will not appear there. The "
            "report has all curves; a new out= trains them again."
        )
