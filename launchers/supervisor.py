"""What submitit runs: it starts one attempt's command, keeps its log and records its outcome."""

import contextlib
import dataclasses
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import IO

from megasweep.analysis.outcomes import Outcome, judge_log
from megasweep.sweeps.attempts import Attempt, Process, Record, Status, now
from megasweep.sweeps.secrets import hide, secret_values

_POLL_S = 0.1
_LONGEST_LINE = 2**20
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, kw_only=True)
class Task:
    """This is pickled into the sweep folder, so it holds no secret."""

    attempt: Attempt
    command: list[str]
    env: dict[str, str]
    secret_env: list[str]
    timeout_s: float | None
    owner: Process | None  # the attempt is cancelled when this process ends


def supervise(task: Task) -> None:
    record = Record(
        status=Status.RUNNING,
        started_at=now(),
        supervisor=Process.current(),
        command=task.command,
        env=task.env,
    )
    task.attempt.write(record)
    try:
        exit_code, stop = _Supervisor(task).run()
        outcome = stop or judge_log(task.attempt.log, exit_code)
    except OSError as error:  # a full disk, or a command that cannot start
        exit_code, outcome = None, Outcome(Status.FAILED, f"the supervisor failed: {error}")
    task.attempt.write(
        dataclasses.replace(
            record, status=outcome.status, cause=outcome.cause, exit_code=exit_code, ended_at=now()
        )
    )


class _Supervisor:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._started = time.monotonic()
        self._signalled = False
        self._secrets = secret_values(os.environ, task.secret_env)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup means what it says
                signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def run(self) -> tuple[int, Outcome | None]:
        """The command's exit code, and the outcome if it was the supervisor that ended it."""
        with (
            self._task.attempt.log.open("ab", buffering=0) as log,
            subprocess.Popen(
                self._task.command,
                env=os.environ | self._task.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as process,
        ):
            assert process.stdout is not None
            copier = _Copier(process.stdout, log, self._secrets)
            stop = None
            try:
                while process.poll() is None and not (stop := self._reason_to_stop()):
                    copier.copy(wait_s=_POLL_S)
            finally:  # the whole group: ranks leave data loaders and checkpoint helpers behind
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            copier.finish()
            exit_code = process.wait()
            return exit_code, stop or (self._reason_to_stop() if exit_code else None)

    def _reason_to_stop(self) -> Outcome | None:
        task = self._task
        if self._signalled or task.attempt.cancel_request.exists():
            return Outcome(Status.CANCELLED, "interrupted")
        if task.owner and task.owner.has_ended():
            return Outcome(Status.CANCELLED, "the command that launched it was killed")
        if task.timeout_s and time.monotonic() - self._started > task.timeout_s:
            return Outcome(Status.TIMEOUT, f"it ran past timeout_min={task.timeout_s / 60:g}")
        return None


class _Copier:
    """Copies output to the log in whole lines, so that a secret is never split and missed."""

    def __init__(self, source: IO[bytes], log: IO[bytes], secrets: list[str]) -> None:
        self._source, self._log, self._secrets = source.fileno(), log, secrets
        self._unfinished = b""
        self._open = True

    def copy(self, wait_s: float) -> bool:
        """Whether there was output within `wait_s`."""
        if not self._open:
            time.sleep(wait_s / 10)
            return False
        if not select.select([self._source], [], [], wait_s)[0]:
            return False
        chunk = os.read(self._source, 2**16)
        self._open = bool(chunk)
        text = self._unfinished + chunk
        end = len(text) if len(text) > _LONGEST_LINE else text.rfind(b"\n") + 1
        self._write(text[:end])
        self._unfinished = text[end:]
        return self._open

    def finish(self) -> None:
        """The end of the output also means that every process which held the pipe is gone."""
        deadline = time.monotonic() + 30
        while self.copy(wait_s=5) and time.monotonic() < deadline:
            pass
        self._write(self._unfinished)

    def _write(self, output: bytes) -> None:
        self._log.write(os.fsencode(hide(os.fsdecode(output), self._secrets)))
