"""Start a job's supervisor on this machine, through submitit or by a fork."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from megasweep.launchers.supervising.supervisor import supervise_locally

# The supervisor keeps the time limit, and submitit's controller needs one too.
_NO_TIME_LIMIT_S = 6 * 10**8


class Forked:
    """A forked supervisor, for timed runs, which take less time than submitit needs to start."""

    def __init__(self, arguments: Sequence[Any], variables: Mapping[str, str]) -> None:
        def supervise() -> None:
            os.environ.update(variables)
            supervise_locally(*arguments)

        self._process = multiprocessing.get_context("fork").Process(target=supervise)
        self._process.start()
        self.job_id = str(self._process.pid)

    def done(self) -> bool:
        return not self._process.is_alive()


class _Executor(submitit.LocalExecutor):
    """Gives a job its own variables. submitit only passes on `os.environ`, which threads share."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        super().__init__(folder)
        self._variables = variables

    def _submit_command(self, command: str) -> submitit.LocalJob[Any]:
        for_controller = {
            "EXECUTOR": "local",
            "STDERR_TO_STDOUT": "1",
            "LOCAL_COMMAND": command,
            "LOCAL_WITH_SHELL": "",
            "LOCAL_TIMEOUT_S": _NO_TIME_LIMIT_S,
            "LOCAL_SIGNAL_DELAY_S": 30,
            "LOCAL_NTASKS": 1,
            "LOCAL_NODEID": 0,
            "LOCAL_JOB_NUM_NODES": 1,
        }
        env = {f"SUBMITIT_{name}": str(value) for name, value in for_controller.items()}
        controller = subprocess.Popen(
            [sys.executable, "-m", "submitit.local._local", str(self.folder)],
            env={**os.environ, **self._variables, **env},
        )
        return submitit.LocalJob(self.folder, str(controller.pid), process=controller)


Supervisor = submitit.Job[None] | Forked


def start_supervisor(
    arguments: Sequence[Any], secrets: Mapping[str, str], folder: Path, *, may_fork: bool
) -> Supervisor:
    """Call `supervise_locally` in a new process. `folder` is for submitit's files."""
    # Without a safe path, submitit's processes would import from the user's folder.
    variables = {**secrets, "PYTHONSAFEPATH": "1"}
    # On Ctrl-C, submitit's controller would print a traceback and kill the supervisor.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP))
    try:
        if may_fork and _can_fork():
            return Forked(arguments, variables)
        return _Executor(folder, variables).submit(supervise_locally, *arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _can_fork() -> bool:
    """Another thread, as in a notebook, may hold a lock that the child would wait on for ever."""
    return threading.active_count() == 1 and not multiprocessing.current_process().daemon
