"""A Slurm job as its supervisor sees it: the time left, why it was stopped, whether to retry."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from megasweep.analysis.logs.outcomes import Outcome, only_lost_contact
from megasweep.analysis.logs.reader import tail
from megasweep.launchers.supervising.supervisor import Surroundings
from megasweep.sweeps.store.attempts import TRAINED, Record, Status
from megasweep.sweeps.store.scheduler import SlurmError, host_names, seconds, slurm

RETRIED = (Status.PREEMPTED, Status.NODE_FAILURE, Status.TIMEOUT, Status.HUNG)
_NOTICE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ ?(DUE TO [A-Z ]+)?")
_NOTICES = {
    "TIME LIMIT": Outcome(Status.TIMEOUT, "the job reached its time limit"),
    "NODE FAILURE": Outcome(Status.NODE_FAILURE, "a node of the job failed"),
    "PREEMPTION": Outcome(Status.PREEMPTED, "Slurm preempted the job"),
    "JOB REQUEUE": Outcome(Status.PREEMPTED, "the job was requeued from outside"),
}
_REQUEUED_AFTER = {
    "NODE_FAIL": Outcome(Status.NODE_FAILURE, "its node died, and Slurm requeued the job"),
    "PREEMPTED": _NOTICES["PREEMPTION"],
}
_CANCELLED = Outcome(Status.CANCELLED, "the job was cancelled")
_ROLL_CALL_S = 20


def wait_until(condition: Callable[[], bool], most_s: float) -> None:
    deadline = time.monotonic() + most_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


class Allocation(Surroundings):
    def __init__(self, batch_name: str, output: Path, max_requeues: int) -> None:
        super().__init__()
        self.job_id = os.environ["SLURM_JOB_ID"]
        self.task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        nodes = os.environ["SLURM_JOB_NODELIST"]
        self.hosts = host_names(nodes)
        self.on_each_node = ["srun", "--overlap", f"-N{len(self.hosts)}", "--ntasks-per-node=1"]
        self.hosts_in_use = self.hosts
        self.retries_in_place = 0
        self._batch_name, self._output, self._max_requeues = batch_name, output, max_requeues
        self._output_start = len(tail(output, 2**30))  # requeued jobs append to it
        # Stopping a little early leaves time to record the outcome and to requeue.
        self._margin_s = min(60, 0.15 * (left := self._seconds_left()))
        self._stop_at = time.monotonic() + left - self._margin_s

    def _seconds_left(self) -> float:
        try:
            text = slurm("squeue", "--noheader", f"--jobs={self.job_id}", "--format=%A %L")
        except SlurmError:
            return float("inf")  # at the time limit, Slurm's own notice will give the cause
        # An array's last task has the array's id, under which squeue lists them all.
        found = re.search(rf"^{self.job_id} (.*)", text, re.M)
        return seconds(found[1]) if found else float("inf")

    def opening_record(self) -> Record:
        hosts = ",".join(self.hosts_in_use)
        return Record(
            status=Status.RUNNING, hosts=hosts, batch=self._batch_name, slurm_job=self.job_id
        )

    def reason_to_stop(self) -> Outcome | None:
        if self.signalled:
            return _CANCELLED
        if time.monotonic() < self._stop_at:
            return None
        left = self._seconds_left()
        if self._margin_s + 5 < left < float("inf"):  # it was extended, or suspended for a while
            self._stop_at = time.monotonic() + left - self._margin_s
            return None
        return _NOTICES["TIME LIMIT"]

    def review(self, outcome: Outcome) -> Outcome:
        """Correct an outcome with Slurm's reason, which the job's output has and a signal lacks."""
        if outcome.status in (*TRAINED, Status.OOM, Status.NAN, Status.BAD_ARGS):
            return outcome
        suspect = only_lost_contact(outcome) or outcome.status == Status.HUNG
        if suspect and len(self.hosts_in_use) > 1 and not self._all_nodes_answer():
            outcome = _NOTICES["NODE FAILURE"]
        if notice := _NOTICE.search(tail(self._output, 2**30)[self._output_start :]):
            known = (found for words, found in _NOTICES.items() if words in (notice[1] or ""))
            return next(known, _CANCELLED)
        return _NOTICES["PREEMPTION"] if self._is_being_preempted() else outcome

    def _is_being_preempted(self) -> bool:
        """With a GraceTime, Slurm ends the ranks at once, and tells the job only afterwards."""
        sortable_times = os.environ | {"SLURM_TIME_FORMAT": "standard"}
        try:
            text = slurm("scontrol", "show", "job", self._own_task(), env=sortable_times)
        except SlurmError:
            return False
        times = dict(re.findall(r"\b(Start|Preempt)Time=(\d\S+)", text))
        return len(times) == 2 and times["Preempt"] >= times["Start"]

    def _all_nodes_answer(self) -> bool:
        """Ask each node, since the ranks notice a dead one minutes before Slurm does."""
        with subprocess.Popen([*self.on_each_node, "true"], stdin=subprocess.DEVNULL) as srun:
            wait_until(lambda: srun.poll() is not None or self.signalled, _ROLL_CALL_S)
            srun.kill()
        return srun.returncode == 0

    def why_requeued(self) -> Outcome:
        """Ask sacct about an attempt that recorded no outcome, as on a full disk or a dead node."""
        with contextlib.suppress(SlurmError):
            options = ["--noheader", "--allocations", "--duplicates", "--format=State%20"]
            states = slurm("sacct", *options, f"--jobs={self._own_task()}").split()
            last = next((s for s in reversed(states) if s not in ("RUNNING", "PENDING")), "")
            if known := _REQUEUED_AFTER.get(last):
                return known
        cause = "Slurm requeued the job, and no outcome was recorded, so the cause is unknown"
        return Outcome(Status.TRUNCATED, cause)

    def will_retry(self, status: Status) -> bool:
        return status in RETRIED and self.restarts + self.retries_in_place < self._max_requeues

    @property
    def is_past_requeue_limit(self) -> bool:
        """Slurm requeues after preemption and node failure without asking."""
        return self.restarts > self._max_requeues

    def requeue(self) -> bool:
        """Return whether the job will run again. If so, Slurm is about to end this process."""
        if not self.signalled:
            try:
                slurm("scontrol", "requeue", self._own_task())
            except SlurmError as refusal:
                print(f"megasweep: could not requeue: {refusal}", flush=True)
                return self.signalled
        return True

    def _own_task(self) -> str:
        """Return this task's id. The plain id of an array's last task means the whole array."""
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        return self.job_id
