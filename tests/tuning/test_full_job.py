"""`tune` times a few steps, and gives the days and the cost of the whole job."""

import pytest

from megasweep.tuning.text import print_summary
from tests.tuning.test_tuner import tuned

# 864,000 steps of 16 x 2,048 tokens take a day for each 100 ms.
JOB = ["train.tokens=28_311_552_000", "parallel.pp=1"]


def test_the_ranking_has_each_layouts_days_and_cost(capsys):
    summary, launched = tuned(lambda run: 900 - 300 * run.tp, *JOB, "hardware.gpu_hour_price=2.5")
    assert {run.settings["train.train_iters"] for run in launched} == {12}
    figures = [summary["winner"][key] for key in ("job_days", "job_gpu_hours", "job_cost")]
    assert figures == pytest.approx([3, 144, 360])
    assert summary["ranking"][-1]["job_days"] == pytest.approx(6)
    print_summary(summary | {"report": None, "script": None})
    said = " ".join(capsys.readouterr().out.split())
    assert "28.3B tokens: 3.00 days and 144 GPU-hours, costing 360, at the measured" in said


def test_another_budget_launches_nothing_again():
    tuned(lambda run: 900 - 300 * run.tp, *JOB)
    summary, launched = tuned(lambda run: 1, *JOB, "train.tokens=56_623_104_000")
    winner = summary["winner"]
    assert (launched, winner["job_days"], winner["job_cost"]) == ([], pytest.approx(6), None)
