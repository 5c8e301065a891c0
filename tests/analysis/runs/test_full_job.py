"""The days and the cost of the full job, at a measured step time."""

import csv
from pathlib import Path

import pytest

import megasweep
from megasweep.cli import main
from megasweep.sweeps.errors import UsageError
from tests.analysis.report.test_report import page
from tests.analysis.sweeps import sweep
from tests.helpers import arguments_dump, iteration_line, write

FIGURES = ["job_days", "job_gpu_hours", "job_cost"]
# 8 x 1,000 tokens in 400 ms are 20,000 a second, so 8.64B take 5 days.
DUMP = {"world_size": 4, "seq_length": 1000, "global_batch_size": 8}
STEPS = "".join(iteration_line(n, 5.0, 400.0, of=1_080_000) for n in range(1, 21))
# Its steps have 16 x 32 tokens, so this is 1,728,000 of them: a day for each 50 ms.
JOB = ["job_tokens=884_736_000", "hardware.gpu_hour_price=2.5", "parallel.pp=1"]


def by_tp(run, _):
    return 400 * run.tp / run.gpus


def test_a_log_gives_the_job_that_it_was_started_for(load):
    (run,) = load(arguments_dump(**DUMP) + STEPS).runs.itertuples()
    assert (run.job_tokens, run.job_days, run.job_gpu_hours) == pytest.approx((8.64e9, 5, 480))


@pytest.mark.parametrize("tokens", [1.728e10, 17_280_000_000, "17.28B"])
def test_a_log_gives_another_job_at_a_price(load, tokens):
    runs = load(arguments_dump(**DUMP) + STEPS, tokens=tokens, gpu_hour_price=2).runs
    assert runs[FIGURES].iloc[0].tolist() == pytest.approx([10, 960, 1920])


def test_what_a_log_does_not_say_is_empty(load, capsys):
    assert load(arguments_dump(**DUMP) + STEPS).runs["job_cost"].isna().all()
    assert load(STEPS, tokens="1T", gpu_hour_price=2).runs[FIGURES].isna().all(axis=None)
    assert main(["report", "train.log", "--tokens", "1T", "-o", "runs.csv"]) == 0
    assert "so the full job is unknown" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"tokens": 0}, {"tokens": "lots"}, {"gpu_hour_price": -1}, {"gpu_hour_price": 1e999}],
)
def test_an_impossible_job_is_refused(load, options):
    with pytest.raises(UsageError, match=r"is not (valid|possible)"):
        load(STEPS, **options)


def test_the_command_prints_and_exports_the_job(capsys):
    write(Path("train.log"), arguments_dump(**DUMP) + STEPS)
    options = ["--tokens", "17.28B", "--gpu-hour-price", "2"]
    assert main(["report", "train.log", *options, "-o", "runs.csv"]) == 0
    out = capsys.readouterr().out
    assert "at the measured step time" in out
    assert ["17.3B", "4", "10.0", "960", "1,920"] in [row.split()[:5] for row in out.splitlines()]
    (row,) = csv.DictReader(Path("runs.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [float(row[name]) for name in FIGURES] == pytest.approx([10, 960, 1920])


def test_measured_and_predicted_figures_are_of_the_same_job(tmp_path):
    sweep(tmp_path, *JOB, "gpus=4", "parallel.tp=1", ms=by_tp)
    for options, times, price in (
        ({}, 1, 2.5),
        ({"tokens": 3 * 884_736_000, "gpu_hour_price": 1}, 3, 1),
    ):
        (run,) = megasweep.load(tmp_path, **options).runs.itertuples()
        expected = [2 * times, 192 * times, 192 * times * price]
        assert [run.job_days, run.job_gpu_hours, run.job_cost] == pytest.approx(expected)
        predicted = [figure * run.pred_step_time_s / 0.1 for figure in expected]
        assert [run.pred_days, run.pred_job_gpu_hours, run.pred_cost] == pytest.approx(predicted)


@pytest.mark.slow
def test_the_report_gives_the_job_for_each_number_of_gpus(tmp_path):
    results = sweep(tmp_path / "job", *JOB, "gpus=4,8", "parallel.tp=1,2", ms=by_tp)
    text = page(results, tmp_path).text
    assert (
        "The full job of 885M tokens would take 1.00 days and 192 GPU-hours, and cost 480." in text
    )
    assert "4 885M 2.00 192 480 gpt_tiny_dp4_tp1_pp1_bf16_te" in text
    assert "8 885M 1.00 192 480 gpt_tiny_dp8_tp1_pp1_bf16_te" in text
    assert "At the measured median step time" in text
    assert "full job" not in page(sweep(tmp_path / "short", "gpus=2"), tmp_path).text.lower()
