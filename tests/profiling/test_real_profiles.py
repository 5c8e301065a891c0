"""Megatron on two CPU ranks, under PyTorch's profiler."""

import json
import re
from urllib.parse import unquote

import pandas as pd
import pytest

from megasweep import load
from tests.helpers import megasweep

pytestmark = pytest.mark.training

SWEEP = (
    "hardware=cpu model.num_layers=2 gpus=2 parallel.tp=1 parallel.pp=1,2 parity=false out=out "
    "validate=false train.train_iters=10 train.eval_iters=0 train.micro_batch_size=8 "
    "+megatron.args.profile=true +megatron.args.use_pytorch_profiler=true "
    "+megatron.args.profile_step_start=5 +megatron.args.profile_step_end=7"
)
PARTS = ["compute_ms", "communication_ms", "bubble_ms", "rest_ms"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    here = tmp_path_factory.mktemp("profiled")
    megasweep("run", *SWEEP.split(), cwd=here)
    assert [path.name for path in here.iterdir()] == ["out"]
    return here / "out"


def linked(out):
    links = re.findall(r'href="([^"]+\.json\.gz)"', (out / "report.html").read_text())
    return {out / unquote(link) for link in links}


def test_each_runs_traces_are_in_its_folder_and_linked(out):
    traces = {
        out / "runs" / run_id / f"attempt-1/torch_profile/rank-{rank}.json.gz"
        for run_id in load(out).runs.run_id
        for rank in (0, 1)
    }
    assert len(traces) == 4
    assert traces == set(out.glob("runs/*/attempt-1/**/*.json.gz")) <= linked(out)


def test_the_steps_in_and_around_the_trace_are_not_timed(out):
    steps = load(out).steps
    assert list(steps.iteration[steps.timed]) == [3, 9, 10] * 2


def test_replicas_communicate_and_stages_wait(out):
    megasweep("report", out, "--table", "profiles", "-o", "parts.csv")
    rows = pd.read_csv("parts.csv").query("kind == 'traced'")
    assert len(rows) == 4
    assert list(rows[PARTS].sum(axis=1)) == pytest.approx(list(rows.step_ms))
    stages, replicas = (rows[rows.name.str.contains(f"_pp{pp}_")] for pp in (2, 1))
    assert (rows.compute_ms > 0).all()
    assert (replicas.communication_ms > 0).all()
    assert (replicas.bubble_ms == 0).all()
    assert (stages.bubble_ms > stages.communication_ms).all()


def test_the_winner_is_profiled_and_its_results_stay(out):
    def results():
        megasweep("report", out, "-o", "runs.csv")
        return pd.read_csv("runs.csv")

    before = results()
    result = json.loads(megasweep("profile", out, "--steps=1", "--ranks=1", "--json").stdout)
    (winner,) = before.run_id[before.recommended]
    (trace,) = out.glob(f"runs/{winner}/profile/**/*.json.gz")
    assert result["files"] == [str(trace)]
    assert trace in linked(out)
    traced, unprofiled = result["parts"]
    assert (traced["run_id"], traced["rank"], traced["device"]) == (winner, 1, "cpu")
    assert unprofiled["compute_ms"] is None
    pd.testing.assert_frame_equal(results(), before)
