"""Warm servers: processes that make the slow imports once, and fork a job for each client."""

import os
import socket
import subprocess
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.ranks import warm_start
from megasweep.sweeps.spec.launch_values import has_marks
from megasweep.sweeps.spec.records import Job

_MOST_SERVERS = 2  # one for each impl; each holds about 0.5 GB


def can_share_imports(job: Job) -> bool:
    """Megatron's import starts CUDA on a GPU, and CUDA does not survive a fork."""
    if has_marks(job.env):  # a library may read such a variable as it is imported
        return False
    return bool(job.program["imports"]) if job.program else job.device == "cpu"


def import_key(job: Job) -> tuple[object, ...]:
    """Return all that can change what the job imports. Jobs with equal keys can share a server."""
    return (
        job.device,
        job.program and (tuple(job.program["imports"]), tuple(job.program["path"])),
        job.uses_stand_in_kernels,
        job.checkout,
        job.script,
        job.image,
        "NullTokenizer" in job.argv,
        *sorted(job.env.items()),
    )


@dataclass(frozen=True)
class _WarmCommand(TrainerCommand):
    addresses: dict[tuple[object, ...], str] = field(kw_only=True)

    def command(self, job: Job, *options: str) -> list[str]:
        address = self.addresses.get(import_key(job))
        return super().command(job, *options, *(("--warm", address) if address else ()))


class WarmServers(ExitStack):
    """The servers on this machine, for validation and for local jobs. Closing it ends them."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: dict[tuple[object, ...], str] = {}  # by import key
        self._started_for_jobs = 0

    def start(
        self, command: Callable[[str], list[str]], env: dict[str, str], log: IO[str] | None = None
    ) -> str:
        """Start `command(descriptor of a listening socket)`, and return that socket's address."""
        address = f"@megasweep-{uuid.uuid4().hex}"
        with socket.create_server(warm_start.named(address), family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                command(str(listener.fileno())),
                env=os.environ | env,
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log or subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.callback(server.wait)
        self.callback(server.kill)
        self.callback(self._addresses.clear)
        return address

    def offer(self, job: Job, address: str) -> None:
        """Let the jobs that import what `job` does fork from the server at `address`."""
        self._addresses[import_key(job)] = address

    def serve(
        self, trainer: TrainerCommand, jobs: Sequence[Job], *, more_will_follow: bool
    ) -> TrainerCommand:
        """Start servers for the imports that most jobs share, and return commands that use them.

        A job whose server is missing or has failed makes its own imports.
        """
        sharing = [job for job in jobs if can_share_imports(job) and not job.image]
        for key, users in Counter(map(import_key, sharing)).most_common(_MOST_SERVERS):
            is_wanted = (users > 1 or more_will_follow) and key not in self._addresses
            if is_wanted and self._started_for_jobs < _MOST_SERVERS:
                job = next(job for job in sharing if import_key(job) == key)
                command = partial(trainer.command, job, "--serve")
                self.offer(job, self.start(command, trainer.env(job)))
                self._started_for_jobs += 1
        return _WarmCommand(**vars(trainer), addresses=self._addresses)
