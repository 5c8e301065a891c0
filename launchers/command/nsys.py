"""Start a node's ranks under Nsight Systems."""

import shutil
from collections.abc import Callable, Sequence

from megasweep.sweeps.config.environment import ATTEMPT_VARIABLE
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron.profiler_flags import is_only_a_profile, uses_nsys
from megasweep.sweeps.spec.records import Job

_MISSING = "nsys is not on the PATH"
_REFUSAL = f"{_MISSING}. Install Nsight Systems where the job runs, or use --tool torch."
_WARNING = f"{_MISSING}, so --profile traces nothing. Add --use-pytorch-profiler, or install it."
# Megatron recommends all but the last. Without it, nsys would wait for any helper process that a
# failed rank leaves behind.
_NSYS = (
    "nsys profile --sample=none --trace=nvtx,cuda --capture-range=cudaProfilerApi "
    "--capture-range-end=stop --force-overwrite=true --wait=primary"
)


def nsys_script(job: Job, folder: str) -> str:
    """Return a script for `sh -c` that runs its arguments under nsys, which writes in `folder`.

    Only a shell on the node, and in the image, knows whether nsys is there. Many launch scripts
    have --profile and no nsys, so a run that is there to train goes on without it.
    """
    without = (
        f'echo "RuntimeError: {_REFUSAL}"; exit 127'
        if is_only_a_profile(job)
        else f'echo "megasweep: {_WARNING}"; exec "$@"'
    )
    output = f'$(printf %s "{folder}" | sed s/%/%%/g)/nsys-%h'  # for nsys, % starts a pattern
    return f'command -v nsys >/dev/null || {{ {without}; }}; exec {_NSYS} --output="{output}" "$@"'


def under_nsys(job: Job, command: list[str]) -> list[str]:
    if not uses_nsys(job):
        return command
    return ["sh", "-c", nsys_script(job, f"${ATTEMPT_VARIABLE}"), "sh", *command]


def check_nsys(jobs: Sequence[Job], say: Callable[[str], None]) -> None:
    """Speak up if jobs would look for nsys on this machine, and not find it."""
    here = (job for job in jobs if uses_nsys(job) and not job.image)
    if lacking := [job for job in here if not shutil.which("nsys", path=job.env.get("PATH"))]:
        if any(map(is_only_a_profile, lacking)):
            raise UsageError(_REFUSAL)
        say(f"Warning: {_WARNING}")
