import shutil

import pytest

import megasweep
from megasweep.analysis.summary.findings import examine
from megasweep.analysis.summary.tables import run_rows
from tests.analysis.report.test_report import page
from tests.analysis.sweeps import sweep
from tests.helpers import ROOT

MODEL = ["model=gpt_126m", "gpus=4"]


@pytest.mark.slow
def test_the_report_shows_predicted_beside_measured(tmp_path):
    results = sweep(
        tmp_path,
        *MODEL,
        ms=lambda run, _: 800 * run.pred_step_time_s,
        fails=lambda run: run.pp == 4,
    )
    rows = run_rows(examine(results))
    (crashed,) = [row for row in rows if row["status"] == "oom"]
    assert (crashed["pred_step_time_error"], crashed["pred_peak_mem_error"]) == (None, None)
    rows.remove(crashed)
    for row in rows:
        assert row["pred_step_time_error"] == pytest.approx(0.25, abs=0.004)
        predicted_mib = 1024 * row["pred_peak_mem_gb"]
        assert row["pred_peak_mem_error"] == pytest.approx(predicted_mib * row["tp"] / 1200 - 1)
    text = page(results, tmp_path).text
    assert f"{1000 * row['pred_step_time_s']:,.1f} · Step error: +25%" in text
    assert f"{1200 / row['tp']:,.0f} · Predicted memory (MiB): {predicted_mib:,.0f}" in text
    assert f"Step time, in {len(rows)} runs: the median error is 25%" in text
    assert f"Predicted to fit, but out of memory: {crashed['name']}" in text
    assert "predicted (GiB)" in text
    assert "Predicted memory on one rank of each stage" in text


@pytest.mark.slow
def test_a_report_without_predictions_has_no_columns_for_them(tmp_path):
    results = megasweep.load(shutil.copytree(ROOT / "tests/data/sweep-v1", tmp_path / "old"))
    assert results.runs.filter(like="pred_").isna().all().tolist() == [True] * 11
    assert "Predicted" not in page(results, tmp_path).text
