"""Keep one import of Megatron ready for a local sweep's CPU jobs to fork from."""

import os
import socket
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from megasweep.launchers.trainer_command import TrainerCommand
from megasweep.sweeps.records import Job

_LONGEST_SOCKET_PATH = 100


def _import_of(job: Job) -> tuple[object, ...]:
    """Whatever can change what importing Megatron does."""
    return (
        job.device,
        job.checkout,
        job.image,
        "NullTokenizer" in job.argv,
        *sorted(job.env.items()),
    )


@dataclass(frozen=True)
class _WarmCommand(TrainerCommand):
    address: str
    imported: tuple[object, ...]

    def command(self, job: Job, *options: str) -> list[str]:
        warm = ("--warm", self.address) if _import_of(job) == self.imported else ()
        return super().command(job, *options, *warm)


@contextmanager
def warmed(trainer: TrainerCommand, jobs: Sequence[Job]) -> Iterator[TrainerCommand]:
    """Serve the import that most jobs share. The others, and all if it fails, import their own."""
    shares = Counter(_import_of(job) for job in jobs if job.device == "cpu" and not job.image)
    imported, users = shares.most_common(1)[0] if shares else ((), 0)
    with tempfile.TemporaryDirectory(prefix="megasweep-") as private:
        address = f"{private}/warm"
        if users < 2 or len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
            yield trainer
            return
        job = next(job for job in jobs if _import_of(job) == imported)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                trainer.command(job, "--serve", str(listener.fileno())),
                env=os.environ | trainer.env(job),
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            yield _WarmCommand(trainer.folder, trainer.launcher, trainer.wheel, address, imported)
        finally:
            server.kill()
            server.wait()
