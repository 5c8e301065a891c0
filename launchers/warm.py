"""Keep one process with the slow imports ready for a local sweep's jobs to fork from."""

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


def can_share(job: Job) -> bool:
    return bool(job.program["imports"]) if job.program else job.device == "cpu"


def import_of(job: Job) -> tuple[object, ...]:
    """Whatever can change what the imports do."""
    return (
        job.device,
        job.program and (tuple(job.program["imports"]), tuple(job.program["path"])),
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
        warm = ("--warm", self.address) if import_of(job) == self.imported else ()
        return super().command(job, *options, *warm)


@contextmanager
def warmed(trainer: TrainerCommand, jobs: Sequence[Job]) -> Iterator[TrainerCommand]:
    """Serve the import that most jobs share. The others, and all if it fails, import their own."""
    shares = Counter(import_of(job) for job in jobs if can_share(job) and not job.image)
    imported, users = shares.most_common(1)[0] if shares else ((), 0)
    with tempfile.TemporaryDirectory(prefix="megasweep-") as private:
        address = f"{private}/warm"
        if users < 2 or len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
            yield trainer
            return
        job = next(job for job in jobs if import_of(job) == imported)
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
