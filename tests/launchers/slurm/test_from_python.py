"""`megasweep.run` on the cluster."""

import pytest

import megasweep
from tests.cluster import ON_SLURM, queue, slurm
from tests.helpers import ECHOED_LOSS

SWEEP = [*ON_SLURM, *ECHOED_LOSS, "+workload.params.loss=2,3", "out=o"]


def test_run_returns_at_once_with_something_to_wait_on():
    sweep = megasweep.run(*SWEEP, "+launcher.sbatch.hold=true", wait=False)
    assert (sweep.exit_code, sweep.done()) == (None, False)
    assert sweep.status()["status"].tolist() == ["pending"] * 2
    with pytest.raises(TimeoutError):
        sweep.wait(timeout=0.01)
    sweep.cancel(sweep.runs.set_index("workload.params.loss")["name"][3])
    for job, task in map(str.split, queue("%i %K")):
        if task != "N/A":  # which is the report's job
            slurm("scontrol", "release", job)
    runs = sweep.wait(timeout=300).runs.set_index("workload.params.loss")
    assert runs["status"].to_dict() == {2: "completed", 3: "cancelled"}
    assert sweep.done()
    assert (sweep.out / "report.html").exists()

    finished = megasweep.run(*SWEEP)  # by default it waits
    assert (finished.exit_code, finished.runs["final_loss"].tolist()) == (0, [2.0, 3.0])


def test_a_dry_run_returns_its_runs_and_submits_nothing(tmp_path):
    sweep = megasweep.run(*SWEEP, "launcher.dry_run=true")
    assert sweep.runs["workload.params.loss"].tolist() == [2, 3]
    assert not (tmp_path / "o").exists()
