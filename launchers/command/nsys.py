"""Start a node's ranks under Nsight Systems."""

import shutil
from collections.abc import Sequence

from megasweep.sweeps.config.environment import ATTEMPT_VARIABLE
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron.profiler_flags import uses_nsys
from megasweep.sweeps.spec.records import Job

_MISSING = (
    "nsys is not on the PATH. Install Nsight Systems where the job runs, or profile with PyTorch: "
    "--tool torch, or +megatron.args.use_pytorch_profiler=true in a sweep."
)


def nsys_line(folder: str) -> str:
    """Return the line that Megatron's --profile recommends, for a shell. %h is the host's name."""
    return (
        "nsys profile --sample=none --trace=nvtx,cuda --capture-range=cudaProfilerApi "
        f'--capture-range-end=stop --force-overwrite=true --output="{folder}/nsys-%h"'
    )


def under_nsys(job: Job, command: list[str]) -> list[str]:
    """Only a shell on the node, and in the image, knows the attempt's folder and what is there."""
    if not uses_nsys(job):
        return command
    check = f'command -v nsys >/dev/null || {{ echo "RuntimeError: {_MISSING}"; exit 127; }}'
    return ["sh", "-c", f'{check}; exec {nsys_line(f"${ATTEMPT_VARIABLE}")} "$@"', "sh", *command]


def require_nsys(jobs: Sequence[Job]) -> None:
    """Refuse jobs that would look for nsys on this machine, and not find it."""
    for job in jobs:
        if uses_nsys(job) and not (job.image or shutil.which("nsys", path=job.env.get("PATH"))):
            raise UsageError(_MISSING)
