"""`workload=t5_encoder` with Hugging Face's own checkpoints."""

import json
import re
import shlex

import pytest

import megasweep as api
from tests.helpers import PROGRAMS, ROOT, megasweep

pytestmark = pytest.mark.training
BRIEF = ["hardware=cpu", "model.seq_length=16", "workload.warmup=0", "workload.calls=2", "out=out"]


def checks(folder, expect=0):
    return json.loads(megasweep("check", folder, "--json", expect=expect).stdout)["checks"]


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    text = (ROOT / "docs/t5.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"^megasweep (run .+)$", text, re.MULTILINE)[1])
    root = tmp_path_factory.mktemp("t5")
    megasweep(*command, "hardware=cpu", "workload.calls=6", cwd=root)
    return root / "t5"


def test_the_documented_sweep_times_each_layout_and_length(documented):
    results = api.load(documented)
    runs = results.runs
    lengths = [settings["model.seq_length"] for settings in runs.settings]
    assert sorted(zip(runs.tp, lengths, strict=True)) == [(1, 32), (1, 128), (2, 32), (2, 128)]
    figures = runs[["first_call_ms", "step_ms_min", "step_ms_p99", "peak_memory_mb"]]
    assert (figures > 0).all(axis=None)
    samples = results.steps.groupby("run_id").step_ms
    assert list(samples.size()) == [6] * 4
    assert list(samples.median()[runs.run_id]) == pytest.approx(list(runs.step_ms_median))


def test_the_report_shows_latency_and_parity(documented):
    assert all(check["largest_difference"] < 1e-5 for check in checks(documented))
    page = (documented / "report.html").read_text()
    plot = page.partition('aria-label="Latency against seq_length"')[2].partition("</figure>")[0]
    assert all(f"tp{tp} fp32</text>" in plot for tp in (1, 2))
    assert re.search(r"dp1 tp2 fp32</strong> is [\d.]+. as fast as dp1 tp1 fp32", page)
    assert len(re.findall(r"Its check of parity passed", page)) >= 4


def test_a_gated_feed_forward_on_dp2_x_tp2_matches_and_a_wrong_plan_is_caught():
    layout = ["model=flan_t5_small", "gpus=4", "parallel.tp=2"]
    wrong = ["--config-dir", PROGRAMS / "wrong_plan", "workload=wrong_plan"]
    megasweep("run", *wrong, *layout, *BRIEF, "workload.unsummed=null,wo")
    right, caught = checks("out", expect=1)
    assert (right["verdict"], caught["verdict"]) == ("pass", "fail")
    assert 0 < right["largest_difference"] < 1e-5
    assert caught["largest_difference"] > 0.1
    assert "differs from the unsharded model's" in caught["message"]


def test_weights_split_over_dp_match_and_a_model_that_cannot_be_used_says_why(tmp_path):
    (tmp_path / "empty").mkdir()
    sources = "model.source=google-t5/t5-small,google/flan-t5-small,./empty"
    rules = ["gpus=2", "parallel.tp=1", "+sharding.embed=dp"]
    megasweep("run", "workload=t5_encoder", *BRIEF, *rules, sources, expect=1)
    runs = api.load("out").runs
    assert list(runs.status) == ["completed", "failed", "failed"]
    assert runs.checks[0][0]["passed"]
    assert "does not have the planned sizes. Set model.num_layers=8" in runs.cause[1]
    assert "It has no config.json" in runs.cause[2]
