"""Real searches under real Slurm."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.cluster import ON_SLURM, poll, queue, wait_for_jobs
from tests.helpers import MEGASWEEP, megasweep, real_text, statuses

TUNE = ["tune", *ON_SLURM, "gpus=2", "parity=false", "tune.steps=6", "out=o"]


@pytest.mark.training
def test_a_killed_search_finds_its_runs_in_the_queue(tmp_path):
    command = [*TUNE, "parallel=auto", "parallel.tp=1", "tune.repeats=1"]
    with subprocess.Popen([*MEGASWEEP, *command]) as first:
        poll(lambda: len(queue()) == 2)
        first.kill()
    result = json.loads(megasweep(*command, "--json", expect=3).stdout)  # they started apart
    assert [(run["status"], run["attempts"]) for run in statuses("o")] == [("completed", 1)] * 2
    assert len(list(tmp_path.glob("o/slurm/*/batch.json"))) == 1
    assert (len(result["ranking"]), result["stop"]["reason"]) == (2, "exhausted")
    assert "#SBATCH" in (tmp_path / "o/winner.sh").read_text()


@pytest.mark.training
def test_a_killed_search_for_loss_carries_on_and_its_jobs_prune_themselves():
    real_text()
    command = ["tune", *ON_SLURM, "parity=false", "out=o", "train.lr=tag(log,interval(1e-5,3))"]
    command += ["data.path=text", "model.vocab_size=256", "model.seq_length=16", "tune.parallel=1"]
    command += ["train.micro_batch_size=16", "train.train_iters=32", "tune.max_runs=3"]
    with subprocess.Popen([*MEGASWEEP, *command]) as first:
        poll(lambda: Path("o/sweep.json").exists() and len(statuses("o")) == 3)
        poll(lambda: statuses("o")[-1]["slurm_job"])
        first.kill()
    wait_for_jobs()
    assert statuses("o")[-1]["status"] == "pruned"
    result = json.loads(megasweep(*command, "--json").stdout)
    assert [run["attempts"] for run in statuses("o")] == [1] * 3
    assert (result["runs"][-1]["outcome"], result["stop"]["reason"]) == ("pruned", "max_runs")
    assert result["winner"]["run_ids"][0] in {run["id"] for run in result["runs"][:2]}
