"""Which runs are pruned, and what becomes of them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from megasweep import load
from megasweep.launchers.supervising.pruning import Entrant, how_far_behind, publish, rungs_of
from megasweep.sweeps.planning.plan import plan
from tests.helpers import megasweep, real_text, statuses

OWN = Entrant(name="own", task="task", training="own", samples=1000, lr=1e-3, batch=10)


def falling(speed=1.0, floor=2.0, until=1000):
    """A curve that needs 1/speed as many samples for the same loss."""
    return [(n, floor + 60 / (speed * n + 10) ** 0.5) for n in range(10, until + 1, 10)]


def rival(name, points, **differences):
    Path(name).mkdir()
    publish(Path(name), replace(OWN, name=name, training=name, **differences), points)


def behind(points):
    return how_far_behind(Path("own"), OWN, points)


def entrant(*overrides):
    return Entrant.of(plan(["hardware=cpu", "train.train_iters=40", *overrides]).runs[0])


@pytest.mark.parametrize(
    ("speed", "differences", "is_pruned"),
    [
        (1.9, {}, False),
        (2.6, {}, True),
        (3.8, {"lr": 1e-4}, False),
        (3.8, {"batch": 5}, False),
        (5.5, {"batch": 5}, True),
        (9, {"samples": 2000}, False),
        (9, {"task": "another"}, False),
    ],
)
def test_a_rival_has_to_be_far_ahead_at_the_same_task(speed, differences, is_pruned):
    rival("fast", falling(speed), **differences)
    assert bool(behind(falling(until=250))) == is_pruned


def test_an_early_lead_that_came_to_nothing_prunes_no_run():
    rival("sprinter", [(n, 4.5) for n, _ in falling(until=500)])
    assert "sprinter was at 4.5" in behind(falling(until=250))
    rival("steady", falling(1.5))
    assert behind(falling(until=250)) is None


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"entrant": {"later": 1}, "points": []}'])
def test_a_damaged_curve_is_passed_over(text):
    rival("fast", falling(9))
    rival("damaged", falling(20))
    Path("damaged/curve.json").write_text(text)
    assert "and fast was at" in behind(falling(until=250))


@pytest.mark.parametrize(
    ("overrides", "is_rival"),
    [
        ("train.lr=0.5", True),
        ("train.global_batch_size=32 train.train_iters=20", True),
        ("+megatron.args.adam_beta2=0.9", True),
        ("train.seed=7", False),
        ("gpus=2 train.global_batch_size=16", False),
        ("dtype=bf16", False),
        ("train.lr=0.5 train.train_iters=80", False),
        ("train.lr=0.5 model.hidden_size=128", False),
    ],
)
def test_rivals_share_their_model_and_budget_and_differ_in_training(overrides, is_rival):
    first = entrant("train.global_batch_size=16")
    assert entrant("train.global_batch_size=16", *overrides.split()).is_rival_of(first) == is_rival


@pytest.mark.parametrize(
    ("overrides", "rungs"),
    [
        ("train.train_iters=100", (25, 50, 75)),
        ("train.train_iters=100 train.log_interval=20", (40, 60, 80)),
        ("train.train_iters=100 +megatron.args.lr_warmup_fraction=0.3", (50, 75)),
        ("train.train_iters=4", ()),
    ],
)
def test_a_run_is_judged_at_logged_steps_after_its_warm_up(overrides, rungs):
    assert rungs_of(plan(["hardware=cpu", *overrides.split()]).runs[0]) == rungs


@pytest.mark.training
def test_a_pruned_run_is_no_result_and_goes_on_as_if_it_had_never_stopped():
    real_text()
    job = ["hardware=cpu", "data.path=text", "model.vocab_size=256", "model.seq_length=16"]
    job += ["gpus=2", "parallel.pp=2", "train.micro_batch_size=8", "train.train_iters=24"]
    job += ["train.hidden_dropout=0.1", "validate=false", "parity=false"]
    both = [*job, "train.lr=1e-2,1e-4", "launcher.max_parallel=1", "out=o"]
    megasweep("run", *job, "train.lr=1e-2", "out=o")
    megasweep("run", *both, "launcher.prune=true")
    runs = load("o").runs.set_index("train.lr")
    assert (runs.status[1e-4], runs.last_iteration[1e-4]) == ("pruned", 6)
    assert f"run {runs.run_id[1e-2]} (lr=0.01," in runs.cause[1e-4]
    assert runs["rank"].isna()[1e-4]
    (best,) = json.loads(megasweep("study", "o", "--json").stdout)["best"]
    assert best["run_ids"] == [runs.run_id[1e-2]]

    megasweep("run", *both, "launcher.prune=true")
    assert [run["attempts"] for run in statuses("o")] == [1, 1]
    megasweep("run", *both)
    assert sorted((run["status"], run["attempts"]) for run in statuses("o")) == [
        ("completed", 1),
        ("completed", 2),
    ]
    again = Path("o/runs", runs.run_id[1e-4], "attempt-2/train.log").read_text()
    assert re.search(r"iteration +(\d+)/", again)[1] == "7"
    megasweep("run", *job, "train.lr=1e-4", "out=whole")
    steps = load("o").steps
    continued = steps[steps.run_id == runs.run_id[1e-4]].set_index("iteration").loss.to_dict()
    whole = load("whole").steps.set_index("iteration").loss.to_dict()
    # After a resume, Megatron prints the second step as a mean with the first. Undoing that from
    # seven digits leaves three roundings of 5e-7, and the other run has one.
    assert continued.pop(8) == pytest.approx(whole.pop(8), abs=2e-6)
    assert continued == whole
