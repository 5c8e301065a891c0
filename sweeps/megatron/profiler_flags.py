"""What Megatron's profiler flags ask of a job."""

import re
from collections.abc import Iterable

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.launch_values import ATTEMPT_DIR, differs_by_run
from megasweep.sweeps.spec.records import Job, Run

FIRST_STEP, LAST_STEP = 10, 12  # Megatron's profile_step_start and profile_step_end
RECORD_MEMORY, SNAPSHOT_PATH = "--record-memory-history", "--memory-snapshot-path"
TOOL_SETTING = "profile.tool"  # only the short runs of `megasweep profile` have it
PROFILER_FLAG = re.compile(
    r"profile(_ranks|_step_\w+)?|use_pytorch_profiler|pytorch_profiler_\w+|nvtx_ranges"
    r"|record_(shapes|memory_history)|memory_snapshot_path"
)


def is_profiled(job: Job) -> bool:
    return "--profile" in job.argv or RECORD_MEMORY in job.argv


def is_only_a_profile(job: Job) -> bool:
    return isinstance(job, Run) and TOOL_SETTING in job.settings


def uses_nsys(job: Job) -> bool:
    """With --profile alone, Megatron only tells an nsys around it when to start and to stop."""
    return "--profile" in job.argv and "--use-pytorch-profiler" not in job.argv


def last_profiled_step(job: Job) -> int | None:
    given = job.flag("--profile-step-end") or ""
    return (int(given) if given.isdecimal() else LAST_STEP) if "--profile" in job.argv else None


def stage_stride(run: Run) -> int:
    """Return the distance from a rank to its peer in the next pipeline stage."""
    return run.tp * run.cp if "--use-tp-pp-dp-mapping" in run.argv else run.gpus // run.pp


def with_own_snapshot(run: Run) -> Run:
    """Megatron's default is one file in the working folder, which all runs would share."""
    if RECORD_MEMORY not in run.argv or SNAPSHOT_PATH in run.argv:
        return run
    return run.updated(argv=[*run.argv, SNAPSHOT_PATH, f"{ATTEMPT_DIR}/memory_snapshot.pickle"])


def refuse_shared_snapshots(runs: Iterable[Run]) -> None:
    given = (run.flag(SNAPSHOT_PATH) for run in runs if RECORD_MEMORY in run.argv)
    paths = [path for path in given if path and not differs_by_run(path)]
    if len(set(paths)) < len(paths):
        raise UsageError(
            "Several runs would overwrite each other's snapshot in "
            "megatron.args.memory_snapshot_path. Leave it out, and each writes in its own folder."
        )
