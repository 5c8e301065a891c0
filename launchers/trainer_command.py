"""The command and the environment that start a job's ranks."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megasweep.launchers.wheel import cache_folder, provide_wheel
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.records import Job, Run


def rank_arguments(job: Job, *extra: str) -> list[str]:
    """What follows `python` or `torchrun` to be one rank of the job."""
    options = [*extra, "--device", job.device]
    if job.checkout:
        options += ["--checkout", job.checkout]
    if isinstance(job, Run) and job.emulated_recipe:
        options += ["--emulate-fp8", json.dumps(job.emulated_recipe)]
    return ["-m", "megasweep.workloads.pretrain", *options, "--", *job.argv]


def threads_per_rank(job: Job) -> int:
    """One unless the config says so: an inherited count is meant for a single process."""
    given = job.env.get("OMP_NUM_THREADS", "")
    return max(int(given), 1) if given.isdecimal() else 1


@dataclass(frozen=True)
class TrainerCommand:
    wheel: Path | None

    @classmethod
    def prepare(cls, jobs: Sequence[Job], say: Callable[[str], None]) -> "TrainerCommand":
        """Check that this Python can train `jobs`, before anything is launched."""
        if importlib.util.find_spec("torch") is None:
            raise UsageError(
                "Training needs PyTorch. In megasweep's source folder, run "
                '`pip install ".[cpu]"`, or `pip install ".[te]"` for Transformer Engine.'
            )
        uses_te = any(isinstance(job, Run) and job.impl == "te" for job in jobs)
        if uses_te and importlib.util.find_spec("transformer_engine") is None:
            raise UsageError(
                "impl=te needs Transformer Engine. Set impl=local, or in megasweep's source "
                'folder run `pip install --no-build-isolation ".[te]"`.'
            )
        self_contained = all(j.checkout and Path(j.checkout, "megatron").is_dir() for j in jobs)
        return cls(None if self_contained else provide_wheel(say))

    def command(self, job: Job, *options: str) -> list[str]:
        # -P: files in the user's folder must not shadow what the ranks import.
        return [sys.executable, "-P", *rank_arguments(job, "--ranks", str(job.gpus), *options)]

    def env(self, job: Job) -> dict[str, str]:
        """What is added to the inherited environment."""
        env = {"OMP_NUM_THREADS": "1", "MEGASWEEP_CACHE": str(cache_folder()), **job.env}
        if self.wheel:
            given = job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.wheel), given]))
        return env
