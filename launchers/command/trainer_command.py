"""The command and the environment that start a job's ranks on one node."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megasweep.launchers.command import containers
from megasweep.launchers.command.frozen_code import frozen_code
from megasweep.launchers.command.nsys import check_nsys, under_nsys
from megasweep.launchers.command.tracking import require_libraries, tracking_options
from megasweep.launchers.command.wheel import (
    Say,
    cache_folder,
    needs_wheel,
    provide_te_python,
    provide_wheel,
)
from megasweep.ranks import affinity
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.records import Job, Run, digest
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.folder import SweepFolder


def threads_per_rank(job: Job) -> int:
    """Return 1 unless the config sets OMP_NUM_THREADS. An inherited value is ignored."""
    given = job.env.get("OMP_NUM_THREADS", "")
    return max(int(given), 1) if given.isdecimal() else 1


def uses_our_python(job: Job, launcher: Launcher) -> bool:
    return not (job.image or launcher.python or launcher.supervisor_python)


def default_env(job: Job, launcher: Launcher, user: str) -> dict[str, str]:
    """Return the variables that a job gets unless the user sets them. Its id leaves them out."""
    variables = containers.image_env(job, launcher)
    if job.device == "cuda" and (job.image or launcher.name == "slurm"):
        # Triton's own choice is in the home folder: read-only in an image, or shared by all nodes.
        variables["TRITON_CACHE_DIR"] = f"/tmp/megasweep-triton-{user}-{digest(job.image)}"
    setup = "\n".join(launcher.setup) if launcher.name == "slurm" else ""
    given = {*job.env, *job.secret_env, *re.findall(r"(\w+)=", setup)}
    given |= set(() if job.image else os.environ)  # in an image, a host's paths mean nothing
    return {name: value for name, value in variables.items() if name not in given}


@dataclass(frozen=True)
class TrainerCommand:
    folder: SweepFolder
    launcher: Launcher
    wheel: Path | None
    te_python: Path | None = None  # for jobs on stand-in kernels

    @classmethod
    def prepare(
        cls, folder: SweepFolder, launcher: Launcher, jobs: Sequence[Job], say: Say
    ) -> "TrainerCommand":
        """Check that the trainer's packages are here, and fetch the wheels that the jobs need."""
        with_our_python = [job for job in jobs if uses_our_python(job, launcher)]
        if launcher.name == "local" or not launcher.setup:  # which may add packages
            require_libraries(job for job in with_our_python if "PYTHONPATH" not in job.env)
        if launcher.name == "local":
            _check_this_python(with_our_python)
            check_nsys(jobs, say)
            if any(job.image for job in jobs) and not shutil.which("apptainer"):
                raise UsageError("launcher.container=apptainer, but apptainer is not on the PATH.")
        else:
            for image in dict.fromkeys(job.image for job in jobs):
                if image and (warning := containers.pull_warning(image, launcher)):
                    say(warning)
        if has_other_python := len(with_our_python) < len(jobs):
            cache_folder().mkdir(parents=True, exist_ok=True)  # a container mounts it
        te_python = provide_te_python(say) if any(j.uses_stand_in_kernels for j in jobs) else None
        uses_wheel = any(map(needs_wheel, {job.checkout for job in jobs if not job.program}))
        wheel = provide_wheel(say, portable=has_other_python) if uses_wheel else None
        return cls(folder, launcher, wheel, te_python)

    def rank_arguments(self, job: Job, *extra: str) -> list[str]:
        """Return the arguments with which `python` becomes one rank of the job."""
        job = self.folder.as_launched(job)
        options = [*extra, "--device", job.device]
        if job.snapshot:
            options += ["--snapshot", job.snapshot]
        if isinstance(job, Run) and job.program:
            program = ["--workload", job.workload, json.dumps(job.program)]
            return [str(frozen_code(self.folder)), "program", *options, *program]
        if self.wheel:
            options += ["--wheel", str(self.wheel)]
        if job.uses_stand_in_kernels:
            options += ["--te-python", str(self.te_python)]
        if job.checkout:
            options += ["--checkout", job.checkout]
        if job.script:
            options += ["--script", job.script]
        if isinstance(job, Run) and job.emulated_recipe:
            options += ["--emulate-fp8", json.dumps(job.emulated_recipe)]
        options += tracking_options(job, str(self.folder.home(job)), str(self.folder.root))
        return [str(frozen_code(self.folder)), *options, "--", *job.argv]

    def command(self, job: Job, *options: str) -> list[str]:
        on_host = self.launcher.supervisor_python or sys.executable
        python = self.launcher.python or ("python3" if job.image else on_host)
        command = [python, *self.rank_arguments(job, "--ranks", str(job.gpus), *options)]
        if "--probe" not in options:  # a probe takes no step
            command = under_nsys(job, command)
        if not job.image:
            return command
        # An image's own variables would win over inherited ones.
        command = ["env", *(f"{name}={value}" for name, value in self.env(job).items()), *command]
        if self.launcher.container == "apptainer":
            binds = containers.apptainer_options(job, self._mounts(job))
            in_folder = ["--pwd", str(self.folder.root)]
            return ["apptainer", "exec", *binds, *in_folder, job.image, *command]
        return command

    def srun_options(self, job: Job) -> list[str]:
        if job.image and self.launcher.container == "pyxis":
            return containers.pyxis_options(job, self.launcher, self._mounts(job), self.folder.root)
        return []

    def _mounts(self, job: Job) -> list[str]:
        ours = [self.folder.root, cache_folder()]
        if (
            job.snapshot
            and re.fullmatch(r"/[^:,]+", job.image or "")
            and Path(str(job.image)).is_file()
        ):
            ours.append(Path(str(job.image)))  # so that the job can tell if it has been replaced
        return containers.mounts_for(self.folder.as_launched(job), self.launcher, ours)

    def env(self, job: Job) -> dict[str, str]:
        """Return the variables that are added to the inherited environment."""
        return {
            "OMP_NUM_THREADS": "1",
            "MEGASWEEP_CACHE": str(cache_folder()),
            **({affinity.SWITCH: "1"} if job.device == "cuda" else {}),
            **default_env(job, self.launcher, str(os.getuid())),
            **self.folder.as_launched(job).env,
        }


def _check_this_python(jobs: Sequence[Job]) -> None:
    needs = {name: fix for job in jobs if job.program for name, fix in job.program["needs"].items()}
    for package, fix in needs.items():
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"This workload needs {package}, which is not installed. {fix}")
    jobs = [job for job in jobs if not job.program]
    if jobs and importlib.util.find_spec("torch") is None:
        raise UsageError(
            "Training needs PyTorch. In megasweep's source folder, run "
            '`pip install ".[cpu]"`, or `pip install ".[te]"` for Transformer Engine.'
        )
    uses_te = any(isinstance(j, Run) and j.impl == "te" and j.device != "cpu" for j in jobs)
    if uses_te and importlib.util.find_spec("transformer_engine") is None:
        raise UsageError(
            "impl=te needs Transformer Engine. Set impl=local, or in megasweep's source "
            'folder run `pip install --no-build-isolation ".[te]"`.'
        )
