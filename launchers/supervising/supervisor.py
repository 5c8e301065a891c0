"""What runs inside each job: it starts one attempt, keeps its log and records its outcome."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import time
from dataclasses import dataclass, replace
from typing import IO

import psutil

from megasweep.analysis.logs.launch import Launch
from megasweep.analysis.logs.outcomes import Outcome, judge
from megasweep.analysis.logs.reader import read_log, tail
from megasweep.launchers.command.containers import host_only
from megasweep.launchers.supervising.loss_watch import LossWatch, Stopping, stopping_for
from megasweep.launchers.supervising.watchdog import Patience, Watchdog, patience_for
from megasweep.sweeps.config.environment import ATTEMPT_VARIABLE
from megasweep.sweeps.secrets import HIDDEN, hide, looks_secret, secret_values
from megasweep.sweeps.spec.records import Job
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.attempts import Attempt, Process, Record, Status, now
from megasweep.sweeps.store.disk import MOVED, NO_ROOM, is_about_the_disk, is_full

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S = 0.1
_GRACE_S = 2  # for srun or torchrun to pass SIGTERM on to the ranks; well inside Slurm's KillWait
# Inherited variables that can change a result or its speed.
_RECORDED = re.compile(r"(CUBLAS|CUDA|CUDNN|FI|GLOO|NCCL|NVTE|PYTORCH|TORCH|UCX)_")
_LONGEST_LINE = 2**20
_LONGEST_FINISH_S = 5
_LAST_WORDS = 2000  # bytes


@dataclass(frozen=True)
class Task:
    """The command that a supervisor runs. It is pickled into the folder, so it holds no secret."""

    command: list[str]
    env: dict[str, str]
    secret_env: list[str]
    patience: Patience | None
    unset: tuple[str, ...] = ()  # inherited variables that the command must not see
    stopping: Stopping | None = None

    @classmethod
    def of(cls, job: Job, launcher: Launcher, command: list[str], env: dict[str, str]) -> "Task":
        patience, stopping = patience_for(job, launcher), stopping_for(job, launcher)
        return cls(command, env, job.secret_env, patience, host_only(job), stopping)

    def environment(self) -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if k not in self.unset} | self.env


class Surroundings:
    """Tells a supervisor on this machine when to stop. `Allocation` extends it for Slurm jobs."""

    def __init__(self, owner: Process | None = None, timeout_min: float | None = None) -> None:
        self._owner, self._timeout_min = owner, timeout_min
        self._started = time.monotonic()
        self.signalled = False
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _note_signal(self, *_: object) -> None:
        self.signalled = True

    def opening_record(self) -> Record:
        return Record(
            status=Status.RUNNING, supervisor=Process.current(), hosts=socket.gethostname()
        )

    def reason_to_stop(self) -> Outcome | None:
        if self.signalled:
            return Outcome(Status.CANCELLED, "interrupted")
        if self._owner and self._owner.has_ended():
            return Outcome(Status.CANCELLED, "the command that launched it was killed")
        if self._timeout_min and time.monotonic() - self._started > 60 * self._timeout_min:
            return Outcome(Status.TIMEOUT, f"it ran past timeout_min={self._timeout_min:g}")
        return None

    def review(self, outcome: Outcome) -> Outcome:
        return outcome

    def will_retry(self, status: Status) -> bool:
        return False


def supervise_locally(
    task: Task, attempt: Attempt, owner: Process, timeout_min: float | None
) -> None:
    supervise(task, attempt, Surroundings(owner, timeout_min))


def supervise(task: Task, attempt: Attempt, surroundings: Surroundings) -> Record:
    inherited = {
        name: HIDDEN if name in task.secret_env or looks_secret(name, value) else value
        for name, value in sorted(os.environ.items())
        if _RECORDED.match(name)
    }
    opening = surroundings.opening_record()
    record = replace(opening, started_at=now(), command=task.command, env=inherited | task.env)
    attempt.write(record)
    with attempt.held() as held:
        held.note_shell(task.environment())
        record = _concluded(record, task, attempt, held, surroundings)
        held.write(record)
    return record


def _concluded(
    record: Record, task: Task, attempt: Attempt, held: Attempt, surroundings: Surroundings
) -> Record:
    exit_code, launch = None, Launch()
    try:
        exit_code, stop = _run(task, attempt, held, surroundings)
        launch = read_log(held.log)[-1]
        outcome = surroundings.review(_first_cause(judge(launch, exit_code), stop))
    except OSError as error:  # a full disk, or a command that cannot start
        what = "its log could not be written" if NO_ROOM.search(str(error)) else None
        outcome = Outcome(Status.FAILED, f"{what or 'the supervisor failed'}: {error}")
        with contextlib.suppress(OSError):
            launch = read_log(held.log)[-1]
    outcome = _with_disks_part(outcome, attempt, held)
    return replace(
        record,
        status=outcome.status,
        cause=outcome.cause,
        exit_code=exit_code,
        ended_at=now(),
        versions=launch.versions,
        last_iteration=launch.last_iteration,
        will_retry=surroundings.will_retry(outcome.status),
    )


def _with_disks_part(outcome: Outcome, attempt: Attempt, held: Attempt) -> Outcome:
    """Say so if the folder failed a run, whose own error is often about something else."""
    is_error = outcome.status in (Status.FAILED, Status.NCCL, Status.HUNG, Status.TRUNCATED)
    if not is_error or is_about_the_disk(outcome.cause):
        return outcome
    if not attempt.folder.exists():
        return Outcome(Status.FAILED, f"{MOVED} while it ran, and then: {outcome.cause}")
    if logged := NO_ROOM.search(tail(held.log, _LAST_WORDS)):
        return Outcome(Status.FAILED, f"{logged[0]}, and then: {outcome.cause}")
    if is_full(attempt.folder):
        full = "No space left on device for the sweep folder"
        return Outcome(Status.FAILED, f"{full}, when it ended with: {outcome.cause}")
    return outcome


def _first_cause(logged: Outcome, stop: Outcome | None) -> Outcome:
    """Prefer the log's failure to the stop: a rank that fails often leaves the others hanging."""
    if stop and stop.status == Status.DIVERGED:  # whatever a fast run logged before it was ended
        return stop
    if stop is None or logged.status in (Status.COMPLETED, Status.PRUNED):
        return logged
    is_result = logged.status in (Status.OOM, Status.NAN, Status.BAD_ARGS)
    return logged if is_result and stop.status != Status.CANCELLED else stop


def _run(
    task: Task, attempt: Attempt, held: Attempt, surroundings: Surroundings
) -> tuple[int, Outcome | None]:
    """Run the command. Returns its exit code, and the reason if the supervisor ended it."""
    watchdog = Watchdog(task.patience) if task.patience else None
    loss = LossWatch(task.stopping, attempt) if task.stopping else None

    def see(output: str) -> None:
        if watchdog:
            watchdog.see(output)
        if loss:
            loss.see(output)

    def reason_to_stop() -> Outcome | None:
        if loss and loss.lost:
            return loss.lost
        if held.cancel_request.exists():
            return Outcome(Status.CANCELLED, "interrupted")
        if watchdog and (complaint := watchdog.complaint()):
            return Outcome(Status.HUNG, complaint)
        return surroundings.reason_to_stop()

    with (
        held.log.open("ab") as log,
        subprocess.Popen(
            task.command,
            env=task.environment() | {ATTEMPT_VARIABLE: str(attempt.folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdout is not None
        copier = LogCopier(process.stdout, log, secret_values(os.environ, task.secret_env))
        stop = None
        try:
            while process.poll() is None and not (stop := reason_to_stop()):
                if output := copier.copy(wait_s=_POLL_S):
                    see(output)
        finally:
            _end_group(process)
            _end_strays(attempt)
        if (rest := copier.finish()) and not stop:
            see(rest)
        has_reason = process.returncode or (loss and loss.lost)
        return process.returncode, stop or (reason_to_stop() if has_reason else None)


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    """End the whole process group, since ranks leave data loaders and checkpoint helpers behind."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _end_strays(attempt: Attempt) -> None:
    """Kill the processes that left the group, such as torchrun's workers, to free their GPUs."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(ATTEMPT_VARIABLE) == str(attempt.folder):
                process.kill()


class LogCopier:
    def __init__(self, source: IO[bytes], log: IO[bytes], secrets: list[str]) -> None:
        self._source, self._log, self._secrets = source.fileno(), log, secrets
        self._unfinished = b""
        self._open = True

    def copy(self, wait_s: float) -> str:
        """Copy and return the lines that are completed within `wait_s`."""
        if not self._open:
            time.sleep(wait_s / 10)
        if not self._open or not select.select([self._source], [], [], wait_s)[0]:
            return ""
        chunk = os.read(self._source, 2**16)
        self._open = bool(chunk)
        text = self._unfinished + chunk
        end = len(text) if len(text) > _LONGEST_LINE else text.rfind(b"\n") + 1
        self._unfinished = text[end:]
        return self._write(text[:end])

    def finish(self) -> str:
        """Copy and return the rest, which ends only when all that held the pipe are gone."""
        deadline, rest = time.monotonic() + _LONGEST_FINISH_S, []
        while self._open and time.monotonic() < deadline:
            rest.append(self.copy(wait_s=0.1))
        return "".join(rest) + self._write(self._unfinished)

    def _write(self, output: bytes) -> str:
        text = hide(os.fsdecode(output), self._secrets)
        self._log.write(os.fsencode(text))
        self._log.flush()  # an unbuffered write would drop what does not fit, and not raise
        return text
