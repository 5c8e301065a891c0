"""What submitit runs in each Slurm job. Nothing watches from the login node."""

import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Iterator

import submitit

from megasweep.launchers.slurm import control, recovery
from megasweep.launchers.slurm.allocation import Allocation, wait_until
from megasweep.launchers.slurm.script import setup_failure
from megasweep.launchers.slurm.work import Server, Step, Work
from megasweep.launchers.supervising.supervisor import supervise
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.store.attempts import Record, Status, new_attempt, now
from megasweep.sweeps.store.batches import stop_notice
from megasweep.sweeps.store.disk import MOVED
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.sweeps.store.scheduler import STARTED, STOPPED, SlurmError, slurm


def run_batch(work: Work) -> None:
    """Exits with 1 unless all its steps completed, so that sacct shows a failure as one."""
    try:
        print(STARTED, flush=True)
        _run_batch(work)
    except OSError as error:  # the job's output is open already, and may still take the cause
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(STOPPED + (cause if work.folder.exists() else _moved(work.folder)))


def _moved(folder: SweepFolder) -> str:
    return f"{MOVED} before this run started; it was {folder.root}"


def _run_batch(work: Work) -> None:
    if not control.is_current(work.folder, work.batch):
        sys.exit("megasweep: the sweep folder has been replaced since this job was submitted")
    output = submitit.JobEnvironment().paths.stdout
    allocation = Allocation(work.batch.name, output, work.max_requeues)
    steps = [work.steps[allocation.task]] if work.batch.kind == "array" else work.steps
    with contextlib.ExitStack() as cleanup:
        for name in work.containers:
            cleanup.callback(_remove_container, name, allocation)
        if work.server:
            _start_server(work.server, cleanup)
        completed = [_run_step(work, step, allocation) for step in steps]
    if not all(completed):
        sys.exit(1)


def _remove_container(name: str, allocation: Allocation) -> None:
    """Unless the site says otherwise, Pyxis leaves a named container on the node for good."""
    with contextlib.suppress(SlurmError):  # it is not there, or the site will remove it
        remove = ["enroot", "remove", "--force", f"pyxis_{name}"]
        slurm(*allocation.on_each_node, "--export=ALL", *remove)


def _start_server(server: Server, cleanup: contextlib.ExitStack) -> None:
    """If the server does not come up, each run makes its own imports."""
    env, nowhere = server.task.environment(), subprocess.DEVNULL
    srun = subprocess.Popen(server.task.command, env=env, stdin=nowhere, stdout=nowhere)
    cleanup.callback(srun.wait)
    cleanup.callback(srun.terminate)
    wait_until(lambda: srun.poll() is not None or server.is_listening(), server.start_s)


def _run_step(work: Work, step: Step, allocation: Allocation) -> bool:
    folder, job = work.folder, step.job
    if not folder.exists():  # a new attempt would make a second folder at the old path
        sys.exit(STOPPED + _moved(folder))
    state = folder.state(job)
    record = state.record
    is_done = isinstance(job, Run) and record.status == Status.COMPLETED
    if is_done or control.was_submitted_again(folder, work.batch, job):
        return record.status == Status.COMPLETED
    if state.attempt and record.batch == work.batch.name:
        if record.status == Status.RUNNING:
            again, why = not allocation.is_past_requeue_limit, allocation.why_requeued()
            record = dataclasses.replace(
                record, status=why.status, cause=why.cause, will_retry=again
            )
            state.attempt.write(record)
        if not record.will_retry:
            return record.status == Status.COMPLETED
    lacks_start = isinstance(job, Run) and job.start and not folder.has_start(job.start)
    stopped = stop_notice(folder, work.batch.submission).exists()
    if lacks_start or stopped or allocation.is_past_requeue_limit or allocation.signalled:
        return False
    record = _attempt(work, step, allocation)
    while record.will_retry and record.status == Status.HUNG and work.batch.kind == "sequence":
        allocation.retries_in_place += 1  # a requeue would move the other runs to other nodes
        record = _attempt(work, step, allocation)
    allocation.retries_in_place = 0
    # A short run costs little, and the first few may fail only for their sizes.
    if not job.is_timed or step is work.steps[-1] or record.will_retry:
        with _best_effort():
            recovery.after_attempt(work, allocation.task, job, record)
    if record.will_retry and not control.was_submitted_again(folder, work.batch, job):
        _requeue(work, job, record, allocation)
    elif record.status == Status.TIMEOUT:
        allocation.signalled = True  # no time is left for later steps
    return record.status in (Status.COMPLETED, Status.PRUNED)


@contextlib.contextmanager
def _best_effort() -> Iterator[None]:
    """Where Slurm or the disk refuses, the other jobs still end by themselves."""
    try:
        yield
    except (UsageError, OSError) as error:
        print(f"megasweep: could not look after the other jobs: {error}", flush=True)


def _attempt(work: Work, step: Step, allocation: Allocation) -> Record:
    attempt = new_attempt(work.folder.home(step.job))
    allocation.hosts_in_use = allocation.hosts[: step.nodes]
    if cause := setup_failure():
        output = submitit.JobEnvironment().paths.stdout
        attempt.log.write_text(f"megasweep: not started, because {cause}\nSee {output}\n")
        record = dataclasses.replace(allocation.opening_record(), status=Status.FAILED, cause=cause)
        attempt.write(dataclasses.replace(record, started_at=now(), ended_at=now()))
        return attempt.read()
    srun, *rest = step.task.command
    on_first_nodes = [srun, f"--nodelist={','.join(allocation.hosts_in_use)}", *rest]
    return supervise(dataclasses.replace(step.task, command=on_first_nodes), attempt, allocation)


def _requeue(work: Work, job: Job, record: Record, allocation: Allocation) -> None:
    if allocation.requeue():
        wait_until(lambda: allocation.signalled, 30)
        sys.exit(1)
    if attempt := work.folder.state(job).attempt:
        attempt.write(dataclasses.replace(record, will_retry=False))


def write_report(folder: SweepFolder) -> None:
    """Record how the other jobs ended while Slurm still knows, and then write the report."""
    with _best_effort():
        control.settle(folder)
        recovery.before_report(folder)
    sys.exit(subprocess.call([sys.executable, "-P", "-m", "megasweep", "report", folder.root]))
