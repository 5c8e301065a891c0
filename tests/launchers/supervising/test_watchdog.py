import pytest

from megasweep.launchers.supervising.watchdog import Watchdog, patience_for
from megasweep.sweeps.planning.plan import plan
from tests.helpers import iteration_line

WRITES_A_TRACE = "+megatron.args.profile=true +megatron.args.use_pytorch_profiler=true"


def allowance(steps, step_s, *overrides):
    """The seconds of warnings after `steps` that it takes for the run to count as hung."""
    planned = plan(["launcher=slurm", "hardware=cpu", "train.eval_iters=50", *overrides])
    clock = [0]
    watchdog = Watchdog(patience_for(planned.runs[0], planned.launcher), lambda: clock[0])
    for step in steps:
        clock[0] += step_s
        watchdog.see(iteration_line(step, 1.0))
    began = clock[0]
    while not watchdog.complaint():
        clock[0] += 1
        watchdog.see("NCCL WARN still waiting\n")
    return clock[0] - began - 1


@pytest.mark.parametrize(
    ("steps", "step_s", "overrides", "seconds"),
    [
        ([], 0, "", 1800),
        ([1], 1, "", 1800),
        ([1, 2, 3], 1, "", 300),
        ([1, 2, 3], 100, "", 1000),
        ([5, 10], 500, "train.log_interval=5", 5000),
        ([1, 2, 3], 1, "+megatron.args.save_interval=3", 1800 + 100),
        ([1, 2, 3], 100, "train.eval_interval=3", 1800 + 10000),
        ([5, 10], 5, "train.log_interval=5 train.eval_interval=12", 1800 + 100),
        ([19, 20], 1, "", 1800 + 100),
        ([1, 11], 10, WRITES_A_TRACE, 1800),
        ([1, 13], 12, WRITES_A_TRACE, 300),
    ],
)
def test_how_long_a_run_may_be_silent(steps, step_s, overrides, seconds):
    assert allowance(steps, step_s, *overrides.split()) == seconds


def test_time_spent_suspended_is_not_silence():
    planned, clock = plan(["launcher=slurm", "hardware=cpu"]), [0]
    watchdog = Watchdog(patience_for(planned.runs[0], planned.launcher), lambda: clock[0])
    for clock[0] in [*range(1001), *range(9000, 9801)]:
        assert not watchdog.complaint()
    clock[0] += 1
    assert watchdog.complaint() == "no progress for 1801 s after start-up"


def test_any_output_of_another_workload_is_progress():
    planned = plan(["launcher=slurm", "hardware=cpu", "workload=command", "workload.command=x"])
    clock = [0]
    watchdog = Watchdog(patience_for(planned.runs[0], planned.launcher), lambda: clock[0])
    for clock[0] in range(3801):
        if clock[0] in (1000, 2000):
            watchdog.see("in a format of its own\n")
        assert not watchdog.complaint()
    clock[0] += 1
    assert watchdog.complaint() == "no output for 1801 s"


def test_the_last_step_is_a_pause_in_a_run_that_is_given_samples():
    planned = plan(["launcher=slurm", "hardware=cpu", "+megatron.args.train_samples=112"])
    assert 7 in patience_for(planned.runs[0], planned.launcher).pause_intervals
