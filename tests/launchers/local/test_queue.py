"""The queue and the supervisor, through real submitit, with small programs as the jobs."""

import dataclasses
import itertools
import json
import os
import sys
from unittest.mock import Mock

import psutil
import pytest

from megasweep import UsageError
from megasweep.launchers.local.devices import Devices, check_machine
from megasweep.launchers.local.queue import LocalQueue
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.hardware import Gpu
from megasweep.sweeps.store.folder import SweepFolder
from tests.helpers import iteration_line

FINISH = f"print({iteration_line(4, 1.0)!r})"


@pytest.fixture
def gpus(tmp_path):
    name = "NVIDIA H100 80GB HBM3"
    return [
        Gpu(
            index=str(n),
            uuid=f"GPU-{tmp_path.name}-{n}",
            compute_capability=9.0,
            memory_gb=80,
            name=name,
        )
        for n in range(4)
    ]


@dataclasses.dataclass
class Program:
    code: str

    def command(self, job):
        return [sys.executable, "-c", self.code, job.name]

    def env(self, job):
        return job.env


def run(overrides, code, devices=None):
    planned = plan(["hardware=cpu", "parity=false", "out=sweep", *overrides])
    folder = SweepFolder(planned.out)
    LocalQueue(
        folder=folder,
        settings=planned.launcher,
        devices=devices or Devices([], cores=2),
        commands=Program(code),
        secrets=planned.secrets,
        observer=Mock(),
    ).run([*planned.starts, *planned.runs])
    return [folder.state(run) for run in planned.runs]


def overlap(one, other):
    return (
        one.record.started_at < other.record.ended_at
        and other.record.started_at < one.record.ended_at
    )


@pytest.mark.slow
def test_gpus_are_kept_busy_and_never_shared(gpus):
    code = f"""
import os, pathlib, time
print(os.environ['CUDA_VISIBLE_DEVICES'])
pathlib.Path(f'began-{{os.getpid()}}').touch()
deadline = time.time() + 30  # the first job waits for the second, which should start beside it
while len(list(pathlib.Path().glob('began-*'))) < 2 and time.time() < deadline:
    time.sleep(0.02)
time.sleep(0.5)
{FINISH}"""
    states = run(
        ["hardware=h100", "gpus=2,4,1", "parallel=dp_only", "train.seed=1,2"], code, Devices(gpus)
    )
    held = [set(state.log.read_text().splitlines()[0].split(",")) for state in states]
    assert [len(devices) for devices in held] == [2, 2, 4, 4, 1, 1]
    assert set().union(*held) == {gpu.uuid for gpu in gpus}
    together = [
        (a, b) for a, b in itertools.combinations(range(6), 2) if overlap(states[a], states[b])
    ]
    assert (0, 1) in together
    assert not any(held[a] & held[b] for a, b in together)


def test_two_sweeps_do_not_share_a_gpu(gpus):
    two, four = plan(["hardware=h100", "gpus=2,4", "parallel=dp_only"]).runs
    first, second = Devices(gpus), Devices(gpus)
    taken = first.lend(two)
    assert second.lend(four) is None
    assert set(second.lend(two)).isdisjoint(taken)
    first.take_back(two)
    second.take_back(two)
    assert len(second.lend(four)) == 4


def test_cpu_jobs_share_the_cores_and_a_large_one_runs_alone():
    one, other, third, large = plan(
        ["hardware=cpu", "gpus=1,4", "parallel=dp_only", "train.seed=1,2,3"]
    ).runs[:4]
    cores = Devices([], cores=2)
    assert [cores.lend(job) for job in (one, large, other, third)] == [[], None, [], None]
    cores.take_back(one)
    cores.take_back(other)
    assert [cores.lend(job) for job in (large, third)] == [[], None]


@pytest.mark.slow
def test_max_parallel():
    code = f"import time; time.sleep(1); {FINISH}"
    assert not overlap(*run(["train.seed=1,2", "launcher.max_parallel=1"], code))


@pytest.mark.parametrize(
    ("overrides", "count", "message"),
    [
        ("hardware=h100", 0, "nvidia-smi shows none"),
        ("hardware=h100 gpus=4", 2, "needs 4 GPUs, and 2 can be used"),
        ("hardware=h200", 4, "does not describe GPU 0"),
    ],
)
def test_a_sweep_that_this_machine_cannot_run_is_refused(gpus, overrides, count, message):
    planned = plan(overrides.split())
    with pytest.raises(UsageError, match=message):
        check_machine(gpus[:count], planned.hardware, planned.runs)


@pytest.mark.slow
def test_a_failed_start_fails_only_its_own_runs():
    code = f"import sys; assert 'seed 1' not in sys.argv[1], 'no room'; {FINISH}"
    failed, fine = run(["parity=true", "train.seed=1,2"], code)
    assert (failed.status, fine.status) == ("failed", "completed")
    assert (
        failed.record.cause == "its starting checkpoint could not be made: AssertionError: no room"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "statuses"),
    [("ImportError", "failed failed cancelled"), ("MemoryError", "oom oom oom")],
)
def test_a_repeated_setup_error_cancels_the_rest(error, statuses):
    limits = ["launcher.stop_after_failures=2", "launcher.max_parallel=1"]
    code = f"""print('megasweep: workload {{"device": "cpu"}}'); raise {error}('no')"""
    states = run(["train.seed=1,2,3", *limits], code)
    assert [state.status for state in states] == statuses.split()
    if "cancelled" in statuses:
        assert "first 2 jobs all failed before their first step with" in states[-1].record.cause


@pytest.mark.slow
def test_the_time_limit_ends_the_job_and_its_children():
    code = (
        "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid, flush=True); p.wait()"
    )
    (state,) = run(["launcher.timeout_min=0.1"], code)
    child = int(state.log.read_text())
    assert state.status == "timeout"
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_killed_supervisor_does_not_stall_the_queue():
    (state,) = run([], "import os; os.kill(os.getppid(), 9)")
    assert state.status == "truncated"


@pytest.mark.slow
def test_a_launch_never_changes_the_variables_that_other_threads_read(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(os, "putenv", changed := Mock(wraps=os.putenv))
        (state,) = run(["+env.MY_KEY=open sesame"], f"import os; os.environ['MY_KEY']; {FINISH}")
    assert (state.status, changed.call_args_list) == ("completed", [])


@pytest.mark.slow
def test_a_secret_reaches_the_job_and_no_file(tmp_path):
    code = f"import os; k = os.environ['MY_KEY']; os.write(1, b'\\xff'); print(k, len(k)); {FINISH}"
    (state,) = run(["+env.MY_KEY=open sesame"], code)
    assert state.log.read_bytes().startswith(b"\xff<hidden> 11\n")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(file.suffix == ".pkl" for file in files)
    assert not [file for file in files if b"open sesame" in file.read_bytes()]
    assert json.loads((state.attempt.folder / "attempt.json").read_text())["status"] == "completed"
