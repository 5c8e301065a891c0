"""Carry out a plan: launch what is missing, then show the results and write the report."""

from collections.abc import Sequence

from megasweep.analysis.formats import count, number
from megasweep.launchers.devices import Devices, check_machine, usable_gpus
from megasweep.launchers.local import LocalQueue
from megasweep.launchers.trainer_command import TrainerCommand
from megasweep.launchers.warm import warmed
from megasweep.progress import SweepProgress
from megasweep.sweeps.attempts import Status
from megasweep.sweeps.folder import Manifest, SweepFolder
from megasweep.sweeps.plan import Plan
from megasweep.sweeps.records import Job, Run
from megasweep.terminal import print_table, say


def execute(plan: Plan) -> int:
    """Returns the exit code: 1 unless every run of the plan has completed."""
    plan.require_runs()
    folder = SweepFolder(plan.out)
    # Checked before the lock too, so that a refused sweep leaves no folder.
    if missing := _missing(folder, plan.runs, plan.starts):
        _prepare(plan, missing)
    with folder.locked(lambda: say(f"Waiting for another `megasweep run` in {folder.root}")):
        runs = folder.add(Manifest(runs=plan.runs, starts=plan.starts, rejected=plan.rejected))
        missing = _missing(folder, runs, plan.starts)
        to_run = sum(isinstance(job, Run) for job in missing)
        say(_intention(plan, to_run))
        if missing:
            devices, trainer = _prepare(plan, missing)
            with warmed(trainer, missing) as commands, SweepProgress(to_run) as progress:
                queue = LocalQueue(
                    folder=folder,
                    settings=plan.launcher,
                    devices=devices,
                    commands=commands,
                    secrets=plan.secrets,
                    observer=progress,
                )
                try:
                    queue.run(missing)
                except KeyboardInterrupt:
                    say("Every run has been stopped. The same command carries on from here.")
                    raise
        return _conclude(folder, runs)


def _missing(folder: SweepFolder, runs: Sequence[Run], starts: Sequence[Job]) -> list[Job]:
    unfinished = [run for run in runs if folder.state(run).status != Status.COMPLETED]
    needed = {run.start for run in unfinished}
    return [*(job for job in starts if job.id in needed and not folder.has_start(job)), *unfinished]


def _prepare(plan: Plan, jobs: list[Job]) -> tuple[Devices, TrainerCommand]:
    gpus = usable_gpus(plan.launcher.devices) if any(job.device != "cpu" for job in jobs) else []
    wanted = {job.hardware for job in jobs if isinstance(job, Run)}
    check_machine(gpus, [hardware for hardware in plan.hardware if hardware.name in wanted], jobs)
    return Devices(gpus), TrainerCommand.prepare(jobs, say)


def _intention(plan: Plan, to_run: int) -> str:
    hardware = ", ".join(dict.fromkeys(run.hardware for run in plan.runs))
    lines = [f"{count(len(plan.runs), 'run')} on {hardware}, in {plan.out}"]
    if plan.rejected:
        lines.append(f"{count(len(plan.rejected), 'point')} rejected; the report says why.")
    if done := len(plan.runs) - to_run:
        rest = f"running the other {to_run}" if to_run else "nothing is left to run"
        lines.append(f"{done} already completed and will not run again; {rest}.")
    return "\n".join(lines)


def _conclude(folder: SweepFolder, runs: list[Run]) -> int:
    from megasweep.analysis.comparison import compare  # pandas and matplotlib take a second
    from megasweep.analysis.frames import load
    from megasweep.analysis.report import write_report

    results = load(folder.root)
    by_id = {run.row["run_id"]: run for group in compare(results) for run in group.runs}
    ours = [by_id[run.id] for run in runs]
    on_cpu = any(run.device == "cpu" for run in runs)
    say("")
    print_table(
        [
            "run",
            "status",
            ">loss",
            ">val loss",
            ">CPU step ms" if on_cpu else ">step ms",
            ">loss gap",
        ],
        (
            [
                run.row["name"],
                run.row["status"],
                number(run.row["final_loss"], ".5f"),
                number(run.row["val_loss"], ".5f"),
                number(run.row["step_ms_median"], ",.1f"),
                "reference" if run.is_reference else number(run.largest_gap, ".1e"),
            ]
            for run in ours
        ),
    )
    failed = [run.row for run in ours if not run.completed]
    for row in failed:
        say(f"\n{row['name']}: {row['status']}: {row['cause'] or 'not started'}")
        if row["source"]:
            say(f"  log: {row['source']}")
    write_report(results, folder.report_path, folder.root.name)
    say(f"\nReport: {folder.report_path}")
    return 1 if failed else 0
