"""Queue jobs for this machine, since submitit's local executor would start them all at once."""

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.launchers.local.devices import Devices
from megasweep.launchers.local.supervisors import Forked, Supervisor, start_supervisor
from megasweep.launchers.supervising.setup_errors import reason_to_cancel
from megasweep.launchers.supervising.supervisor import STOP_SIGNALS, Task
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.attempts import Attempt, Process, Record, Status, new_attempt, now
from megasweep.sweeps.store.folder import State, SweepFolder
from megasweep.sweeps.store.states import start_failure

_POLL_S = 0.05


class Observer(Protocol):
    def started(self, job: Job, attempt: Attempt) -> None: ...
    def ended(self, job: Job, state: State) -> None: ...
    def waiting_for_gpus(self) -> None: ...
    def tick(self) -> None: ...


class _Active(NamedTuple):
    job: Job
    attempt: Attempt
    handle: Supervisor


@dataclass(kw_only=True)
class LocalQueue:
    folder: SweepFolder
    settings: Launcher
    devices: Devices
    commands: TrainerCommand
    secrets: Mapping[str, str]
    observer: Observer

    def run(self, jobs: Sequence[Job]) -> None:
        """Run `jobs`, each run after its start. Raises KeyboardInterrupt if stopped."""
        self._waiting = list(jobs)
        self._active: list[_Active] = []
        self._before = {job.id: self.folder.state(job).attempt for job in jobs}
        self._ended: list[tuple[Job, State]] = []
        self._unfinished = {job.id for job in jobs}
        with _stop_requests() as requests, self._submitit_folder() as submitit_folder:
            try:
                changed = True
                while (self._waiting or self._active) and not requests:
                    if changed or not self._active:
                        self._launch_what_fits(submitit_folder)
                    time.sleep(_POLL_S if self._active else 10 * _POLL_S * bool(self._waiting))
                    changed = self._collect()
                    self.observer.tick()
            finally:
                self._cancel_active()
        if requests:
            raise KeyboardInterrupt

    @contextmanager
    def _submitit_folder(self) -> Iterator[Path]:
        if "%" not in str(self.folder.root):
            yield self.folder.root / "submitit"
        else:  # submitit would put the job's id in place of %j, and cannot escape it
            with tempfile.TemporaryDirectory(prefix="megasweep-") as elsewhere:
                yield Path(elsewhere)

    def _launch_what_fits(self, submitit_folder: Path) -> None:
        still_waiting = []
        for job in self._waiting:
            full = len(self._active) == self.settings.max_parallel
            blocked = isinstance(job, Run) and job.start in self._unfinished
            if full or blocked or (gpus := self.devices.lend(job)) is None:
                still_waiting.append(job)
            elif (state := self.folder.state(job)).attempt != self._before[job.id]:
                self.devices.take_back(job)  # `megasweep cancel` has recorded an attempt for it
                self._unfinished.discard(job.id)
                self.observer.ended(job, state)
            else:
                self._launch(job, gpus, submitit_folder)
        self._waiting = still_waiting
        if self._waiting and not self._active:
            self.observer.waiting_for_gpus()

    def _launch(self, job: Job, gpus: list[str], submitit_folder: Path) -> None:
        if not isinstance(job, Run):
            shutil.rmtree(self.folder.start_checkpoint(job.id), ignore_errors=True)
        attempt = new_attempt(self.folder.home(job))
        env = self.commands.env(job) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        task = Task.of(job, self.settings, self.commands.command(job), env)
        secrets = {name: self.secrets[name] for name in job.secret_env}
        arguments = task, attempt, Process.current(), self.settings.timeout_min
        handle = start_supervisor(arguments, secrets, submitit_folder, may_fork=job.is_timed)
        self._active.append(_Active(job, attempt, handle))
        self.observer.started(job, attempt)

    def _collect(self) -> bool:
        """Record the jobs that have ended, and return whether there were any."""
        ended = [active for active in self._active if active.handle.done()]
        for active in ended:
            self._active.remove(active)
            job, attempt, handle = active
            self.devices.take_back(job)
            if not attempt.read().status.has_ended:
                output = "the terminal" if isinstance(handle, Forked) else handle.paths.stdout
                cause = f"its supervisor did not start; see {output}"
                attempt.write(Record(status=Status.FAILED, cause=cause, ended_at=now()))
            self._ended.append((job, State(attempt, attempt.read())))
            self._finish(*self._ended[-1])
        if ended and self._waiting:
            self._stop_after_failures(ended[-1].job)
        return bool(ended)

    def _stop_after_failures(self, last: Job) -> None:
        """A timed run costs little, and the first few may fail only for their sizes."""
        if not (first := self.settings.stop_after_failures) or last.is_timed:
            return
        running = [(a.job, State(a.attempt, a.attempt.read())) for a in self._active]
        begun = [state for job, state in (*self._ended, *running) if type(job) is type(last)]
        if reason := reason_to_cancel(begun, first):
            cancelled, self._waiting = self._waiting, []
            for job in cancelled:
                attempt = new_attempt(self.folder.home(job))
                attempt.write(Record(status=Status.CANCELLED, cause=reason, ended_at=now()))
                self._finish(job, State(attempt, attempt.read()))

    def _finish(self, job: Job, state: State) -> None:
        self._unfinished.discard(job.id)
        self.observer.ended(job, state)
        if state.status != Status.COMPLETED:
            for run in [r for r in self._waiting if isinstance(r, Run) and r.start == job.id]:
                self._waiting.remove(run)
                if state.status != Status.CANCELLED:
                    self._finish(run, _fail_with_start(self.folder, run, state))

    def _cancel_active(self) -> None:
        for active in self._active:
            try:
                active.attempt.cancel_request.touch()
            except OSError:  # a full disk; submitit's controller passes this signal on
                os.kill(int(active.handle.job_id), signal.SIGTERM)
        while not all(active.handle.done() for active in self._active):
            time.sleep(_POLL_S)
        self._collect()


def _fail_with_start(folder: SweepFolder, run: Run, start: State) -> State:
    attempt = new_attempt(folder.home(run))
    cause = start_failure(start.record)
    attempt.log.write_text(f"megasweep: not started, because {cause}\nSee {start.log}\n")
    record = Record(status=start.status, cause=cause, ended_at=now())
    attempt.write(record)
    return State(attempt, record)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collect stop signals in a list, so that none falls between launching a job and noting it."""
    requests: list[int] = []
    with ExitStack() as restore:
        # Only the main thread can handle signals. If one ends the process, its supervisors stop.
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda received, _: requests.append(received))
                restore.callback(signal.signal, number, before)
        yield requests
