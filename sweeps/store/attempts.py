"""One attempt at a job, which is a folder with its log and a record of how it went."""

import dataclasses
import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

import psutil

from megasweep.sweeps.files import read_json, write_json

OUT_OF_HOST_MEMORY = "out of host memory"
SLURM_OOM_CAUSE = (
    f"{OUT_OF_HOST_MEMORY}: Slurm killed it at its job's limit (oom_kill). Ask for more with "
    "launcher.sbatch.mem, where 0 is a whole node's"
)
SLURM_OOM_LINE = re.compile(
    r"Detected \d+ oom.kill|tasks? [\d,-]+: Out Of Memory|Exceeded (job|step) memory limit"
)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_OUTCOME_BYTES = 4096


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    SKIPPED = "skipped"
    TRUNCATED = "truncated"
    OOM = "oom"
    NAN = "nan"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    NCCL = "nccl"
    BAD_ARGS = "bad_args"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    HUNG = "hung"
    CANCELLED = "cancelled"
    FAILED = "failed"

    @property
    def has_ended(self) -> bool:
        return self not in (Status.PENDING, Status.RUNNING)


# The trainer and its nodes worked, and the run gave its answer.
TRAINED = (Status.COMPLETED, Status.DIVERGED, Status.PRUNED)


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    started: float  # seconds after boot, which tells a reused pid apart whatever the clock does

    @classmethod
    def current(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid(), _seconds_after_boot(psutil.Process()))

    def has_ended(self) -> bool:
        """Return False for a process on another host, which cannot be checked from here."""
        if self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            reused = abs(_seconds_after_boot(process) - self.started) > 2
            return reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True


def _seconds_after_boot(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, kw_only=True)
class Record:
    status: Status
    cause: str | None = None
    exit_code: int | None = None
    started_at: str | None = None
    ended_at: str | None = None
    supervisor: Process | None = None
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    hosts: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    last_iteration: int | None = None
    batch: str | None = None  # the Slurm submission that it belongs to
    slurm_job: str | None = None
    will_retry: bool = False


@dataclass(frozen=True)
class Attempt:
    folder: Path

    @property
    def number(self) -> int:
        return int(self.folder.name.removeprefix("attempt-"))

    @property
    def log(self) -> Path:
        return self.folder / "train.log"

    @property
    def cancel_request(self) -> Path:
        """The supervisor ends the attempt when this file appears."""
        return self.folder / "cancel"

    def write(self, record: Record) -> None:
        file, content = self.folder / "attempt.json", dataclasses.asdict(record)
        try:
            write_json(file, content)
        except OSError:
            if not self._spare.exists():
                raise
            with self._spare.open("r+") as spare:  # in place, which needs no new block
                json.dump(content, spare)
            self._spare.replace(file)

    def note_shell(self, environment: dict[str, str]) -> None:
        """Keep what a rerun needs besides the record, whose fields older supervisors rely on."""
        paths = {name: environment[name] for name in _SEARCH_PATHS if name in environment}
        with suppress(OSError):
            write_json(self.folder / "shell.json", {"cwd": str(Path.cwd()), "paths": paths})

    def shell(self) -> tuple[str | None, dict[str, str]]:
        """Return its working folder and its search paths, if they were noted."""
        try:
            noted = read_json(self.folder / "shell.json")
            return noted["cwd"], noted["paths"]
        except (OSError, ValueError, KeyError, TypeError):
            return None, {}

    @property
    def _spare(self) -> Path:
        return self.folder / ".spare"

    @contextmanager
    def held(self) -> Iterator["Attempt"]:
        """Yield this attempt such that it can be written after a move, or on a full disk."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        by_descriptor = Path(f"/proc/self/fd/{descriptor}")
        held = Attempt(by_descriptor) if by_descriptor.exists() else self
        try:
            with suppress(OSError):
                size = (self.folder / "attempt.json").stat().st_size + _OUTCOME_BYTES
                held._spare.write_text(" " * size)
            yield held
        finally:
            with suppress(OSError):
                held._spare.unlink()
            os.close(descriptor)

    def read(self) -> Record:
        try:
            fields = read_json(self.folder / "attempt.json")
            supervisor = fields["supervisor"] and Process(**fields["supervisor"])
            status = Status(fields["status"])
            record = Record(**fields | {"status": status, "supervisor": supervisor})
        except FileNotFoundError:
            return Record(status=Status.PENDING)
        except (ValueError, KeyError, TypeError):
            return Record(status=Status.FAILED, cause="its attempt.json is damaged")
        if record.status == Status.RUNNING and supervisor and supervisor.has_ended():
            # It may have written its outcome between the two looks.
            if read_json(self.folder / "attempt.json") != fields:
                return self.read()
            cause = "its supervisor was killed before it could record an outcome"
            return dataclasses.replace(record, status=Status.TRUNCATED, cause=cause)
        return record


def attempts_in(home: Path) -> list[Attempt]:
    """Return a job's attempts, with the oldest first."""
    found = [Attempt(path) for path in home.glob("attempt-*") if path.name[8:].isdigit()]
    return sorted(found, key=lambda attempt: attempt.number)


def new_attempt(home: Path) -> Attempt:
    earlier = attempts_in(home)
    attempt = Attempt(home / f"attempt-{earlier[-1].number + 1 if earlier else 1}")
    attempt.folder.mkdir(parents=True)
    return attempt


def lacked_host_memory(status: str, cause: str | None) -> bool:
    """Slurm's own words count too, since an earlier release recorded them as the cause."""
    text = cause or ""
    return status == Status.OOM and bool(OUT_OF_HOST_MEMORY in text or SLURM_OOM_LINE.search(text))


def did_not_fit(status: str, cause: str | None) -> bool:
    """Whether a run ran out of the memory that is predicted, so that its layout is too large."""
    return status == Status.OOM and not lacked_host_memory(status, cause)
