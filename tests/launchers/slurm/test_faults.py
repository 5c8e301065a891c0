"""Faults injected into real runs. They mostly wait, so those that can share the cluster do."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from megasweep import load
from tests.cluster import (
    ON_SLURM,
    accounted,
    finish,
    freeze_at,
    power,
    queue,
    return_to_service,
    slurm,
)
from tests.helpers import losses, megasweep, statuses, wait_until

pytestmark = pytest.mark.training
SAVING = "+megatron.args.save_interval=4"
TWO_NODES = ["gpus=2", "parallel=dp_only", "launcher.gpus_per_node=1"]


class Sweep:
    """One run, with the start of the local sweep already in its folder."""

    def __init__(self, out, local):
        self.out = out
        shutil.copytree(local / "starts", out / "starts")

    def submit(self, nodes, *overrides):
        others = ",".join(sorted({"n1", "n2", "n3", "n4"} - set(nodes.split(","))))
        megasweep("run", *ON_SLURM, f"launcher.exclude={others}", f"out={self.out}", *overrides)

    def attempts(self):
        records = sorted(self.out.glob("runs/*/attempt-*/attempt.json"))
        return [json.loads(record.read_text())["status"] for record in records]


def preempted(sweep, partition="batch"):
    sweep.submit("n1", SAVING, f"launcher.partition={partition}", "launcher.timeout_min=10")
    freeze_at(sweep.out, 6)
    sweep.while_running = statuses(sweep.out)[0]
    slurm(
        "sbatch", "-p", "urgent", "-w", "n1", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1"
    )
    sweep.while_requeued = wait_until(
        lambda: [r for r in statuses(sweep.out) if r["status"] != "running"]
    )[0]
    finish(sweep.out, 0)


def preempted_with_grace(sweep):
    preempted(sweep, "short")


def out_of_time_twice(sweep):
    sweep.submit("n2", SAVING, "launcher.timeout_min=1", "launcher.max_requeues=1")
    freeze_at(sweep.out, 5)
    freeze_at(sweep.out, 9, attempt=2)
    finish(sweep.out, 1)


def hung(sweep):
    sweep.submit(
        "n3,n4",
        *TWO_NODES,
        SAVING,
        "launcher.hang_min=0.2",
        "launcher.startup_min=1.5",
        "launcher.hang_factor=3",
    )
    freeze_at(sweep.out, 5)
    finish(sweep.out, 0)


def crashed(sweep):
    sweep.submit("n3,n4", *TWO_NODES)
    freeze_at(sweep.out, 2)[1].send_signal(signal.SIGKILL)
    finish(sweep.out, 1)


def cancelled(sweep):
    sweep.submit("n2")
    freeze_at(sweep.out, 2)
    slurm("scancel", statuses(sweep.out)[0]["slurm_job"])
    finish(sweep.out, 1)


def lose_node(sweep, nodes, victim):
    sweep.submit(nodes, *TWO_NODES, SAVING)
    freeze_at(sweep.out, 5)
    power("kill", victim)
    try:  # sinfo has one word for a state, and `drained` would hide `down`
        wait_until(lambda: "State=DOWN" in slurm("scontrol", "show", "node", victim))
    finally:
        power("start", victim)
        return_to_service(victim)
    finish(sweep.out, 0)


def lost_first_node(sweep):
    lose_node(sweep, "n1,n2", "n1")


def lost_other_node(sweep):
    lose_node(sweep, "n3,n4", "n4")


@pytest.fixture(scope="module")
def after(sandbox, layouts_sweep, tmp_path_factory):
    done = {}
    for together in (
        [preempted, out_of_time_twice, hung],
        [preempted_with_grace, crashed, cancelled],
        [lost_first_node, lost_other_node],
    ):
        with ThreadPoolExecutor() as pool:
            for fault in together:
                sweep = Sweep(tmp_path_factory.mktemp(fault.__name__), layouts_sweep[0])
                done[fault] = sweep, pool.submit(fault, sweep)
        wait_until(lambda: not queue())

    def outcome(fault):
        sweep, future = done[fault]
        future.result()
        return sweep

    return outcome


@pytest.mark.parametrize(
    ("fault", "first_attempt"),
    [
        (preempted, "preempted"),
        (preempted_with_grace, "preempted"),
        (hung, "hung"),
        (lost_first_node, "node_failure"),
        (lost_other_node, "node_failure"),
    ],
)
def test_a_run_resumes_and_its_joined_curve_is_the_undisturbed_one(
    after, layouts_sweep, fault, first_attempt
):
    sweep = after(fault)
    assert sweep.attempts() == [first_attempt, "completed"]
    results = load(sweep.out)
    assert results.steps["iteration"].tolist() == list(range(1, 21))
    assert load(results.runs["source"][0]).steps["iteration"].min() > 4
    ours = losses(results)
    # The step after a resume is recovered from a mean of two, which costs a digit's rounding.
    assert ((ours - losses(load(layouts_sweep[0]))[ours.columns]).abs() < 2.5e-6).all(axis=None)


def test_status_follows_a_preempted_run(after):
    running, requeued = after(preempted).while_running, after(preempted).while_requeued
    assert (running["status"], running["train_iters"]) == ("running", 20)
    assert min(running["last_iteration"], running["loss"], running["seconds_left"]) > 0
    assert (requeued["status"], requeued["cause"]) == ("pending", "requeued after preempted")


def test_the_time_limit_requeues_up_to_the_limit(after):
    sweep = after(out_of_time_twice)
    (run,) = statuses(sweep.out)
    assert (sweep.attempts(), run["status"]) == (["timeout", "timeout"], "timeout")
    assert load(sweep.out).steps["iteration"].tolist() == list(range(1, run["last_iteration"] + 1))
    assert accounted(run["slurm_job"]) == "FAILED"


def test_a_crashed_rank_is_the_cause_and_is_not_retried(after):
    (run,) = statuses(after(crashed).out)
    assert (run["status"], run["attempts"]) == ("failed", 1)
    assert run["cause"] == "rank 1 was killed by SIGKILL"
    assert accounted(run["slurm_job"]) == "FAILED"


def test_scancel_is_final(after):
    assert after(cancelled).attempts() == ["cancelled"]
    assert statuses(after(cancelled).out)[0]["status"] == "cancelled"
