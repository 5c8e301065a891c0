"""The ready ladders, and a user's own."""

import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import megasweep
from megasweep.cli import main
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.datasets import write_dataset
from tests import helpers
from tests.helpers import ROOT, flag, write

# Layers, width, and Megatron's SwiGLU width: 8/3 of that, down to a multiple of 64.
SIZES = {
    "44m": (6, 512, 1344),
    "124m": (12, 768, 2048),
    "251m": (16, 1024, 2688),
    "534m": (24, 1280, 3392),
}


def parameters(name):
    layers, width, ffn = SIZES[name]
    return layers * (4 * width**2 + 3 * width * ffn + 2 * width) + width + 50257 * width


def samples(run, name):
    return int(flag(run, name)) * int(flag(run, "--global-batch-size"))


def rungs_of(runs):
    rungs = defaultdict(list)
    for run in runs:
        rungs[run.model, run.settings["train.tokens_per_parameter"]].append(run)
    return rungs


@pytest.fixture(scope="module")
def ladder():
    return plan(["sweep=ladder", "hardware=h100"])


@pytest.mark.slow
def test_a_rung_ends_at_its_budget_and_is_validated_on_the_same_samples(ladder):
    rungs = rungs_of(ladder.runs)
    assert set(rungs) == {(name, each) for name in SIZES for each in (10, 40)}
    for (name, each), runs in rungs.items():
        assert name == f"{round(parameters(name) / 1e6)}m"
        assert len({(flag(run, "--lr"), flag(run, "--global-batch-size")) for run in runs}) == 15
        ((trained, between),) = {
            (samples(run, "--train-iters"), samples(run, "--eval-interval")) for run in runs
        }
        assert abs(trained * 2048 - each * parameters(name)) <= 4 * 1024 * 2048 / 2
        assert trained == 4 * between
    assert {samples(run, "--eval-iters") for run in ladder.runs} == {5 * 1024}


@pytest.mark.slow
def test_each_training_has_one_layout_that_fits_and_a_name_that_says_it(ladder):
    assert (len(ladder.runs), ladder.rejected, ladder.starts) == (120, [], [])
    assert {run.pred_fits for run in ladder.runs} == {"yes"}
    assert len({run.gpus for run in ladder.runs}) > 2
    for run in ladder.runs:
        batch, lr = flag(run, "--global-batch-size"), flag(run, "--lr")
        each = int(run.settings["train.tokens_per_parameter"])
        assert run.name.endswith(
            f"_te_global_batch_size-{batch}_lr-{lr}_tokens_per_parameter-{each}"
        )


@pytest.mark.slow
def test_the_ladder_determines_a_law_for_another_size_and_budget(ladder, capsys):
    def law(params, tokens):
        return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37

    places = {(parameters(run.model), 2048 * samples(run, "--train-iters")) for run in ladder.runs}
    with Path("losses.csv").open("w", newline="") as file:
        rows = ([*place, law(*place)] for place in sorted(places))
        csv.writer(file).writerows([["params", "tokens", "loss"], *rows])
    assert main(["study", "losses.csv", "--at", "params=2e9,tokens=2e11", "--json"]) == 0
    (forecast,) = json.loads(capsys.readouterr().out)["forecasts"]
    assert forecast["loss"] == pytest.approx(law(2e9, 2e11), rel=0.003)


def test_a_smaller_gpu_gets_a_layout_that_fits_it():
    one = ["sweep=ladder", "train.lr=1e-3", "train.global_batch_size=512", "gpus=1"]
    runs = plan(
        [*one, "train.tokens_per_parameter=20", "hardware=h100", "hardware.memory_gb=24"]
    ).runs
    assert [run.model for run in runs] == list(SIZES)
    assert all(run.pred_fits == "yes" and run.pred_peak_mem_gb < 24 for run in runs)


def test_the_ladder_in_the_docs_is_a_whole_file():
    section = (ROOT / "docs/loss.md").read_text().split("## A ladder")[1]
    write(Path("conf/sweep/mine.yaml"), re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    write_dataset(Path("data"), [[1, 2]] * 100, 10)
    own = plan(
        ["sweep=mine", "hardware=h100", "data.path=data", "train.lr=1e-3"], config_dir="conf"
    )
    rungs = rungs_of(own.runs)
    assert (len(rungs), len(own.runs), own.rejected) == (6, 18, [])
    assert all(len({samples(run, "--train-iters") for run in runs}) == 1 for runs in rungs.values())
    assert [warning for warning in own.warnings if "so they repeat" not in warning] == []


def test_a_larger_grid_keeps_the_runs_of_a_smaller_one():
    tiny = ["sweep=ladder_tiny", "train.lr=1e-2"]
    first = {run.id for run in plan([*tiny, "train.global_batch_size=8"]).runs}
    assert first < {run.id for run in plan([*tiny, "train.global_batch_size=4,8,16"]).runs}


@pytest.mark.training
def test_megatron_trains_and_validates_each_batch_size_on_the_same_tokens():
    """The weights hardly move, so two losses agree only if their samples do."""
    write(Path("text.txt"), "\n\n".join(topics.values())[:60_000])
    helpers.megasweep("data", "text.txt", "--tokenizer", "bytes")
    size = "model={name:7k,num_layers:1,hidden_size:16,num_attention_heads:2}"
    grid = [size, "train.lr=1e-12", "train.global_batch_size=8,16", "train.eval_tokens=1000"]
    helpers.megasweep("run", "sweep=ladder_tiny", "data.path=text", *grid, "out=o")
    results = megasweep.load("o")
    runs = results.runs.sort_values("train.global_batch_size")
    params = 12 * 16**2 + 13 * 16 + 2 * 16 + 256 * 16
    assert (runs["params"].tolist(), runs["last_iteration"].tolist()) == ([params] * 2, [56, 28])
    assert runs["tokens"].tolist() == [28 * 16 * 32] * 2  # 2 x 7,408 are 28.9 steps of 16
    logs = [next(Path("o/runs").glob(f"*{one}*/*/train.log")).read_text() for one in runs["run_id"]]
    small, large = ([*map(float, re.findall(r"lm loss value: (\S+)", log))] for log in logs)
    assert (len(small), small) == (3, pytest.approx(large, abs=1e-5))
    assert min(abs(np.diff(small))) > 1e-3
    for _, steps in results.steps.groupby("run_id"):
        rates = steps["lr"].to_numpy()
        assert (rates[-1], round(rates.argmax() / len(rates), 1)) == (0, 0.1)
